"""Real NCCL calls. `transport="native"` makes a one-rank group take them too.

Where there are fewer GPUs than ranks, they share.
"""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from fp8_distopt.comm.subgroups import subgroup
from tests.checkpoint.test_background import replay_across_a_load
from tests.models import batch
from tests.optim.grads.test_owned_buckets import compare_replay, sum_exactly
from tests.optim.rules.test_parity import follow_adamw
from tests.optim.rules.test_precision import stay_near_adamw
from tests.optim.sharded import test_building, test_parity, twins
from tests.optim.test_graphs import CHAINED, FORMATS, SCOPES, compare_with_eager
from tests.oracle import assert_same_snapshots, snapshot

pytestmark = pytest.mark.gpu


def own_gpu():
    return torch.device("cuda", torch.cuda.current_device())


def follow_adamw_over_nccl():
    follow_adamw("auto", device=own_gpu(), transport="native")


def replay_collectives():
    for scope in SCOPES:
        compare_with_eager(scope, own_gpu(), "auto", transport="native")


def send_low_precision():
    stay_near_adamw("balanced", device=own_gpu(), transport="native")
    stay_near_adamw("compact", "mxfp8", device=own_gpu(), transport="native", shard_grads=True)
    compare_with_eager("iteration", own_gpu(), "auto", transport="native", **FORMATS[0])


def replicate():
    follow_adamw("auto", device=own_gpu(), shard_size=2)
    stay_near_adamw("compact", device=own_gpu(), shard_size=2)


def use_slow_side_streams():
    results = []
    for parallel in (False, True):
        torch.manual_seed(0)
        model = fd.convert_to_fp8(nn.ModuleList(nn.Linear(32, 32) for _ in range(3)).to(own_gpu()))
        optimizer = fd.DistributedAdam(model.parameters(), 0.1, model=model, transport="native")
        main = torch.cuda.current_stream()
        streams = [torch.cuda.Stream() if parallel else main for _ in model]
        inputs = [batch(step).to(own_gpu()) for step in range(4)]
        for x in inputs:
            losses = []
            for number, (layer, stream) in enumerate(zip(model, streams, strict=True)):
                stream.wait_stream(main)
                with torch.cuda.stream(stream):
                    if number == 0:  # delays the end of the gather
                        torch.cuda._sleep(20_000_000)
                    y = layer(x)
                    if number == 2:  # delays the bucket's first gradient
                        y.register_hook(lambda _: torch.cuda._sleep(20_000_000))
                    losses.append(y.square().sum())
            for stream in streams:
                main.wait_stream(stream)
            sum(losses).backward()
            optimizer.step()
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)


@pytest.mark.parametrize(
    "scenario", [follow_adamw_over_nccl, use_slow_side_streams, replay_collectives, send_low_precision]
)
@pytest.mark.parametrize("size", [1, 2])
def test_over_nccl(ranks, size, scenario):
    ranks.run(size, scenario, backend="nccl")


def load_between_replays(folder):
    replay_across_a_load(folder, own_gpu(), kernels="auto")


@pytest.mark.parametrize("size", [1, 2])
def test_a_checkpoint_saves_and_loads_between_replays(ranks, tmp_path, size):
    ranks.run(size, load_between_replays, backend="nccl", folder=tmp_path)


def test_two_replicas_of_two_shards(ranks):
    ranks.run(4, replicate, backend="nccl")


def chain_collectives(one_queue):
    with mock.patch("fp8_distopt.runtime.devices.has_one_queue", return_value=one_queue):
        follow_adamw("auto", device=own_gpu(), node_size=2)
        stay_near_adamw("compact", device=own_gpu(), node_size=2, shard_grads=True, nccl_ub=True)
        for options in CHAINED:
            compare_with_eager("iteration", own_gpu(), "auto", **options)
        for precision in ("full", "compact"):
            sum_exactly(own_gpu(), precision=precision, kernels="auto", node_size=2, shard_grads=True)


@pytest.mark.parametrize("one_queue", [False, True])
def test_two_nodes_of_two_ranks(ranks, one_queue):
    ranks.run(4, chain_collectives, backend="nccl", one_queue=one_queue)


def reduce_to_owners():
    for precision in ("full", "balanced", "compact"):
        sum_exactly(own_gpu(), precision=precision, kernels="auto")
    compare_replay(own_gpu(), kernels="auto", shard_grads=True)


@pytest.mark.parametrize("size", [2, 4])
def test_buckets_with_owners(ranks, size):
    ranks.run(size, reduce_to_owners, backend="nccl")


def shard_the_weights():
    with torch.device(own_gpu()):
        for recipe in (None, "current", "mxfp8"):
            twins.assert_twins_agree(recipe=recipe, precision="compact", kernels="auto", transport="native")
        test_parity.different_paths(kernels="auto", transport="native")


@pytest.mark.parametrize("size", [1, 2])
def test_shard_params(ranks, size):
    ranks.run(size, shard_the_weights, backend="nccl")


def build_from_meta():
    options = {"kernels": "auto", "transport": "native"}
    with torch.device(own_gpu()):
        test_building.matches_whole([case | options for case in test_building.CASES], device=own_gpu())


@pytest.mark.parametrize("size", [1, 2])
def test_building_from_the_meta_device(ranks, size):
    ranks.run(size, build_from_meta, backend="nccl")


def inherit_options():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    part = subgroup(dist.new_group(pg_options=options), [0])
    copied = part._get_backend(own_gpu()).options
    assert copied.is_high_priority_stream and copied.config.max_ctas == 4


def test_our_groups_get_the_options_of_the_callers(ranks):
    ranks.run(1, inherit_options, backend="nccl")


def use_registered_buffers(symmetric):
    options = {"transport": "native", "nccl_ub": True, "disable_symmetric_registration": not symmetric}
    model = nn.Linear(32, 32).to(own_gpu())
    if dist.group.WORLD._get_backend(own_gpu()).supports_tensor_alloc(own_gpu()):
        with mock.patch.object(torch.cuda, "use_mem_pool", wraps=torch.cuda.use_mem_pool) as used:
            optimizer = fd.DistributedAdam(model.parameters(), model=model, **options)
        segments = used.call_args.args[0].snapshot()
        assert any(0 <= model.weight.data_ptr() - each["address"] < each["total_size"] for each in segments)
    else:
        with pytest.warns(UserWarning, match="nccl_ub has no effect"):
            optimizer = fd.DistributedAdam(model.parameters(), model=model, **options)
    del optimizer
    follow_adamw("auto", device=own_gpu(), **options)
    stay_near_adamw("compact", "mxfp8", device=own_gpu(), shard_grads=True, **options)
    compare_with_eager("iteration", own_gpu(), "auto", **options)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("size", [1, 2])
def test_nccl_ub(ranks, size, symmetric):
    ranks.run(size, use_registered_buffers, backend="nccl", symmetric=symmetric)
