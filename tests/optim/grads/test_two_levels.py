"""Collectives within the nodes and then across them give what one level gives."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.comm.two_level import TwoLevels
from fp8_distopt.optim.buffers import wire
from tests import internals
from tests.models import BACK_ENDS, build, loss_of, train
from tests.optim.grads.test_sharding import arrive_in_every_way, meet_between_backward_and_step
from tests.optim.rules.test_parity import follow_adamw
from tests.oracle import assert_same_snapshots, rank, rank_count, rounded_to_fp8, snapshot

CHUNK = 256


def mesh_of(optimizer):
    return internals.components(optimizer).state.mesh


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (8, {"node_size": 4}),
        (8, {"node_size": 2, "shard_size": 4, "shard_grads": True}),
        (6, {"node_size": 2, "shard_grads": True, "recipe": "mxfp8"}),
        (6, {"node_size": 2, "transport": "native"}),
        (4, {"node_size": 2, "shard_size": 1}),  # the replicas are in two levels
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_kind_of_parameter_follows_adamw(ranks, size, options):
    ranks.run(size, follow_adamw, kernels="torch", max_grad_norm=0.1, **options)


@pytest.mark.parametrize("options", [{}, {"shard_grads": False}], ids=str)
@pytest.mark.slow
def test_gradients_count_once_however_they_arrive(ranks, options):
    ranks.run(4, arrive_in_every_way, node_size=2, **options)


def test_the_second_level_does_not_wait_for_a_rank_that_waits_for_it(ranks):
    ranks.run(4, meet_between_backward_and_step, node_size=2)


def gradient_of(some_rank, numel):
    generator = torch.Generator().manual_seed(some_rank)
    sizes = 10 ** torch.linspace(-3, 3, numel // CHUNK).repeat_interleave(CHUNK)
    return (torch.randn(numel, generator=generator) * sizes).bfloat16().float()


def summed(numel, **options):
    param = torch.nn.Parameter(torch.zeros(numel))
    _optimizer = fd.DistributedAdam([param], **{"kernels": "torch"} | options)
    (param * gradient_of(rank(), numel)).sum().backward()
    return param.grad.clone().double() * rank_count()


def on_the_wire(values, precision):
    if precision == "balanced":
        return values.bfloat16().double()
    return rounded_to_fp8(values.view(1, -1), torch.float8_e4m3fn, (1, CHUNK)).view(-1)


def compare_with_one_level(node_size, precision, kernels="torch"):
    """The oracle rounds with torch's own casts: each gradient once, and each other node's sum once."""
    size = rank_count()
    nodes, numel = size // node_size, 4 * CHUNK * size
    flat, ours = (summed(numel, node_size=n, precision=precision, kernels=kernels) for n in (1, node_size))
    grads = [gradient_of(other, numel).view(size, -1) for other in range(size)]
    exact, magnitude = (sum(map(f, grads)).view(-1) for f in (torch.Tensor.double, torch.abs))
    if precision == "full":
        assert ((ours - flat).abs() <= size * 2**-24 * magnitude).all()
        return
    expected = torch.zeros(size, numel // size, dtype=torch.float64)
    for shard in range(size):
        place, home = divmod(shard, nodes)
        for node in range(nodes):
            parts = [grads[node * node_size + p][shard] for p in range(node_size)]
            of_node = sum(g if p == place else on_the_wire(g, precision).float() for p, g in enumerate(parts))
            expected[shard] += of_node if node == home else on_the_wire(of_node, precision)
    # What is left is the rounding of the sum to BF16, and of its average.
    assert ((ours - expected.view(-1)).abs() <= 2**-6.9 * ours.abs() + 2**-20 * magnitude).all()
    errors = [((each - exact) / magnitude).square().mean().sqrt() for each in (flat, ours)]
    assert errors[0] < errors[1] < 2**0.5 * errors[0]


@pytest.mark.parametrize(("size", "node_size"), [(8, 4), (6, 2)])
@pytest.mark.parametrize("precision", ["full", "balanced", "compact"])
def test_sums_are_those_of_one_level_within_one_more_rounding(ranks, size, node_size, precision):
    ranks.run(size, compare_with_one_level, node_size=node_size, precision=precision)


@pytest.mark.parametrize("kernels", BACK_ENDS[1:])
def test_the_fast_kernels_sum_in_two_levels(ranks, kernels):
    ranks.run(4, compare_with_one_level, node_size=2, precision="compact", kernels=kernels)


def trained(recipe="current", **options):
    model, optimizer = build(recipe=recipe, **{"bucket_cap_mb": 0.01} | options)
    for step in range(3):
        with optimizer.no_sync():
            loss_of(model, 10 + step).backward()
        train(model, optimizer, 1, step)
    return snapshot(model, optimizer), optimizer.memory_report()["held"]["wire_pool"]


def compare_overlaps(**options):
    off = {"overlap_grad_sync": False, "overlap_param_sync": False}
    assert_same_snapshots(trained(**options)[0], trained(**options | off)[0])


@pytest.mark.parametrize("options", [{}, {"shard_size": 1}, {"shard_size": 2}], ids=str)
def test_overlap_changes_no_bit(ranks, options):
    ranks.run(4, compare_overlaps, node_size=2, precision="compact", **options)


def compare_slices(**options):
    def run():
        torch.manual_seed(0)
        model = torch.nn.Embedding(1000, 32)
        optimizer = fd.DistributedAdam(model.parameters(), bucket_cap_mb=0.01, kernels="torch", **options)
        for step in range(3):
            (model.weight.view(-1) * gradient_of(rank() + step, 32_000)).sum().backward()
            if step:
                optimizer.step()
        return snapshot(model, optimizer), optimizer.memory_report()["held"]["wire_pool"]

    whole, whole_bytes = run()
    with mock.patch.object(wire, "SMALLEST_SLICE_BYTES", 0):
        sliced, sliced_bytes = run()
    assert_same_snapshots(sliced, whole)
    assert sliced_bytes <= 4 * 1.3 * 0.01 * 2**20 < whole_bytes


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "compact", "shard_grads": True, "node_size": 2},
        {"precision": "balanced"},
        {"precision": "compact", "shard_size": 2},
    ],
    ids=str,
)
def test_a_huge_parameter_is_reduced_in_slices_with_the_same_bits(ranks, options):
    ranks.run(4, compare_slices, **options)


def count_bytes_between_nodes(node_size, precision):
    """Count what each transport is asked to send to ranks of the other node, by the transport's kind."""
    model, optimizer = build(precision=precision, node_size=node_size, bucket_cap_mb=1)
    shards, sent, send = mesh_of(optimizer).shards, [], SendTransport._send
    remote = [peer for peer in range(4) if peer // 2 != rank() // 2]
    link, peers = (shards.across, [1 - rank() // 2]) if node_size > 1 else (shards, remote)

    def counted(transport, outgoing, tag):
        sent.extend(outgoing[peer].nbytes for peer in peers if transport is link)
        return send(transport, outgoing, tag)

    with mock.patch.object(SendTransport, "_send", counted):
        loss_of(model, 0).backward()
        optimizer._engine.wait_for_grads()
    optimizer.step()
    return sum(sent)


@pytest.mark.parametrize("precision", ["full", "compact"])
def test_half_as_many_bytes_cross_between_two_nodes_of_two(ranks, precision):
    flat, two = (
        sum(ranks.run(4, count_bytes_between_nodes, node_size=n, precision=precision)) for n in (1, 2)
    )
    assert two == flat / 2 > 0


def owner_under(environment, **options):
    names = {
        key: value.format(rank=rank(), place=rank() % 2, node=rank() // 2)
        for key, value in environment.items()
    }
    with mock.patch.dict(os.environ, names):
        shards = mesh_of(build(**options)[1]).shards
    return shards.rank, isinstance(shards, TwoLevels)


TWO_LEVELS, FLAT = [(r, True) for r in (0, 2, 1, 3)], [(r, False) for r in range(4)]
TORCHRUN = {"LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "{place}"}


@pytest.mark.parametrize(
    ("environment", "options", "expected"),
    [
        ({}, {}, FLAT),
        (TORCHRUN, {}, TWO_LEVELS),
        (TORCHRUN, {"node_size": 1}, FLAT),
        (TORCHRUN, {"transport": "staged"}, FLAT),
        ({"LOCAL_WORLD_SIZE": "4", "LOCAL_RANK": "{rank}"}, {}, FLAT),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "SLURM_LOCALID": "{place}"}, {}, TWO_LEVELS),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "SLURM_LOCALID": "{node}"}, {}, FLAT),  # dealt out in turn
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "{place}"}, {}, TWO_LEVELS),
        ({"LOCAL_WORLD_SIZE": "{rank}", "LOCAL_RANK": "0"}, {}, FLAT),
        ({}, {"node_size": 3}, FLAT),
    ],
    ids=str,
)
def test_the_nodes_come_from_the_launcher_or_the_keyword(ranks, environment, options, expected):
    assert ranks.run(4, owner_under, environment=environment, **options) == expected


def owner_in_a_strided_group():
    groups = [dist.new_group(range(first, 8, 2)) for first in range(2)]  # as beside tensor parallelism
    return owner_under({}, process_group=groups[rank() % 2], node_size=4)


def test_node_size_counts_the_ranks_of_the_job_and_not_of_the_group(ranks):
    assert ranks.run(8, owner_in_a_strided_group)[1::2] == TWO_LEVELS


def follow_adamw_with_one_queue():
    with mock.patch("fp8_distopt.runtime.devices.has_one_queue", return_value=True):
        assert mesh_of(build(node_size=2)[1]).shards.gathers_flat
        follow_adamw("torch", node_size=2, transport="native")


def test_a_device_with_one_queue_gathers_in_one_collective(ranks):
    ranks.run(4, follow_adamw_with_one_queue)


def move_state(folder):
    model, optimizer = build(node_size=2, precision="compact")
    train(model, optimizer, 2)
    fd.save_checkpoint(folder, model, optimizer)
    expected = snapshot(model, optimizer)
    other, flat = build(node_size=1, precision="compact", seed=1)
    fd.load_checkpoint(folder, other, flat)
    assert_same_snapshots(snapshot(other, flat), expected)
    # Each rank's own state dict, as one level or the first release saved it, now has another rank's shard.
    last, two = build(node_size=2, precision="compact", seed=2)
    last.load_state_dict(other.state_dict())
    two.load_state_dict(flat.state_dict())
    assert_same_snapshots(snapshot(last, two), expected)


def test_saved_state_moves_between_one_level_and_two(ranks, tmp_path):
    ranks.run(4, move_state, folder=tmp_path / "checkpoint")


@pytest.mark.parametrize("value", [0, -8, 2.0, True, "8"])
def test_a_bad_node_size_is_named(value):
    with pytest.raises(fd.ConfigError, match="node_size"):
        build(node_size=value)
