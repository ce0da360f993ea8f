"""What Muon holds and sends: counted from outside, in its report, and in its plan."""

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.cli import main
from fp8_distopt.optim.memory import format_memory_report, sum_reports
from fp8_distopt.plan import models
from fp8_distopt.plan.buffers import Nodes, allocate_model, allocate_stage, rank_report
from fp8_distopt.plan.megatron_gpt import build_chunk, chunk_specs
from fp8_distopt.plan.traffic import bucket_traffic
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.gpt.trainer import build_model, build_optimizer
from fp8_distopt.pretrain.nemo.config import read_config
from tests import internals
from tests.live_memory import LiveBytes
from tests.optim.buffers.test_memory import bytes_since, live_storages
from tests.optim.grads.test_owned_buckets import bytes_to_peers, muon_of
from tests.oracle import rank_count
from tests.plan.test_many_ranks import GPU, allocated, model_of
from tests.plan.test_plan import launched_on_nodes_of
from tests.plan.test_step_time import about, times
from tests.pretrain.nemo.samples import TINY, layout, model_keys
from tests.test_owners import flops_of
from tests.tiers import slow

CPU = torch.device("cpu")
COMPACT = {"precision": "compact", "shard_grads": True}


def count_from_outside(node_size):
    def layers():
        return fd.convert_to_fp8(nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(9))))

    def iterate():
        model(torch.ones(256)).sum().backward()
        optimizer.step()
        optimizer.wait_for_params()

    before, model, count = live_storages(), layers(), 9 * 256 * 256
    settings = {"bucket_cap_mb": 0.125, **COMPACT}
    optimizer = muon_of(list(model.parameters()), model=model, ns_steps=0, node_size=node_size, **settings)
    sent, report = bytes_to_peers(iterate).total(), optimizer.memory_report()
    live, pools = bytes_since(before), report["held"]["gradient_pool"] + report["held"]["wire_pool"]
    assert live == pytest.approx(report["held_total"], abs=1000)
    delivery = (2 - 260 / 256) / rank_count() * (rank_count() > 3)
    assert report["sent_total"] / count == pytest.approx(260 / 256 + delivery + 1, abs=0.001)

    with torch.device("meta"):
        plan = allocate_model(
            layers(), TrainConfig(optimizer="muon", **settings), rank_count(), CPU, Nodes(node_size)
        )
    traffic = [each for b in plan.buffer.buckets for kind in bucket_traffic(plan, b) for each in kind]
    planned = sum(each.between_nodes + each.within_node for each in traffic)
    return (sent + report["sent"]["scalars"]) / count, planned / count, (live - pools) / count


@pytest.mark.parametrize(("size", "node_size"), [(2, 1), (4, 1), *slow((4, 2), (8, 1))])
def test_compact_with_sharded_gradients_holds_and_sends_what_it_promises(ranks, size, node_size):
    by_rank = ranks.run(size, count_from_outside, node_size=node_size)
    sent, planned, held = (sum(column) / size for column in zip(*by_rank, strict=True))
    assert sent <= 2.05 and sent == pytest.approx(planned, rel=0.005)
    assert 2 + 5 / size < held <= 2 + 5.2 / size


def report_and_plan(node_size=1, **settings):
    config = TrainConfig(
        optimizer="muon", width=48, seq_len=8, bucket_cap_mb=0.02, kernels="torch", **settings
    )
    shapes = fd.convert_to_fp8(models.builtin_gpt(config), config.recipe, None, config.transpose_cache)
    engine = allocate_model(shapes, config, rank_count(), CPU, Nodes(node_size))
    with launched_on_nodes_of(node_size):
        optimizer = build_optimizer(config, build_model(config, CPU))
    is_planned = internals.components(optimizer).buffer.sharding.rank == engine.buffer.sharding.rank
    return optimizer.memory_report(), is_planned, rank_report([engine]), engine.surplus


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (3, {"precision": "balanced", "recipe": "mxfp8"}),
        (4, {"node_size": 2, **COMPACT}),
        *slow((3, {"precision": "compact", "recipe": "mxfp8", "shard_params": True})),
        *slow((1, {}), (4, {"shard_size": 2, **COMPACT})),
    ],
    ids=str,
)
def test_the_plan_is_the_report_of_the_fullest_rank(ranks, size, settings):
    reports, is_planned, (plan, *_), (surplus, *_) = zip(
        *ranks.run(size, report_and_plan, **settings), strict=True
    )
    report, held = reports[is_planned.index(True)], [each["held_total"] for each in reports]
    assert report["held_total"] == max(held) == pytest.approx(sum(held) / size + surplus)

    layers, copies = TrainConfig().layers, size // settings.get("shard_size", size)
    flops = [each["muon"]["flops"] for each in reports]
    assert sum(flops) == copies * layers * (4 * flops_of(48, 48) + 2 * flops_of(48, 192))
    assert sum(each["muon"]["matrices"] for each in reports) == copies * layers * 4
    assert (plan["muon"]["slowest_flops"], plan["muon"]["mean_flops"]) == (max(flops), sum(flops) / size)
    for summary in (plan, report):
        del summary["held"]["staging"], summary["held"]["tables"], summary["held_total"]
    assert plan == report


def padding_of_one_matrix():
    optimizer = muon_of([nn.Parameter(torch.zeros(70, 75))], precision="balanced")
    return optimizer.memory_report()


def test_the_report_counts_padding(ranks):
    owner, other, *_ = ranks.run(4, padding_of_one_matrix)
    in_bucket, in_relay = 21 * 256 - 70 * 75, 24 * 256 - 70 * 75
    assert other["muon"]["padding_held"] == (4 + 2) * in_bucket
    assert owner["muon"]["padding_held"] == pytest.approx((4 + 2 + 2) * in_bucket, rel=0.01)
    assert owner["muon"]["padding_sent"] == 4 * in_bucket + 2 * in_relay
    assert owner["sent"]["gradients"] == 2 * 24 * 256
    assert "0.00 here, and 4.00 on the slowest rank" in format_memory_report(other)
    adam = fd.DistributedAdam(nn.Linear(2, 2).parameters(), kernels="torch").memory_report()
    assert "muon" not in adam and sum_reports([adam, owner])["muon"] == owner["muon"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shapes", [[(64, 256)] * 3, [(96, 96), (8, 8)]], ids=["oblong", "square"])
def test_the_workspace_bounds_what_a_step_allocates(shapes, dtype):
    params = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    optimizer = muon_of(params, kernels="numba", ns_dtype=dtype)
    sum(param.sum() for param in params).backward()
    with LiveBytes() as live:
        optimizer.step()
    assert 0.4 < live.peak / optimizer.memory_report()["muon"]["workspace"] <= 1


@pytest.mark.parametrize(("ranks", "node_size"), [(8, 8), (64, 8), *slow((64, 1))])
def test_llamas_fullest_rank_holds_no_more_than_under_adam_and_the_work_is_even(ranks, node_size):
    config = TrainConfig(optimizer="muon", **COMPACT)
    engine = allocate_model(model_of("Llama-3-8B"), config, ranks, GPU, Nodes(node_size))
    muon, adam = rank_report([engine]), rank_report([allocated("Llama-3-8B", ranks, node_size=node_size)])
    assert muon["held_total"] <= adam["held_total"]
    assert all(muon["held"][pool] <= adam["held"][pool] for pool in ("gradient_pool", "wire_pool"))

    work, numel = [0] * ranks, [0] * ranks
    for bucket in engine.buffer.buckets:
        for info, placement in bucket.members.values():
            for rank in range(ranks) if info.matrices else ():
                if bucket.plan.fragment(placement, rank).numel:
                    work[rank] += flops_of(*info.param.shape)
                    numel[rank] += info.param.numel()
    assert sum(numel) == 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert numel[engine.buffer.sharding.rank] == max(numel)
    assert muon["muon"]["slowest_flops"] == max(work) <= 1.15 * sum(work) / ranks


def test_the_command_shows_mean_and_fullest_beside_megatron(capsys):
    assert main(["plan", "--params", "50M", "--ranks", "16384", "optimizer=muon"]) == 0
    memory, _, muon = capsys.readouterr().out.partition("\nMuon:")
    assert "fullest rank" in memory
    megatron, ours = (
        list(map(float, text.partition(row)[2].splitlines()[0].split()))
        for text, row in ((memory, "Megatron, layer-wise"), (muon, "\nfull "))
    )
    assert megatron[2::2] == [6, 6]
    assert ours[0] == 6 and ours[1] == pytest.approx(6 + 8 * 4 * 768**2 / 50e6, abs=0.01)


@pytest.mark.slow
def test_the_step_time_has_the_relay_and_the_slowest_ranks_arithmetic(capsys):
    adam, muon = (
        times(capsys, "--ranks", "64", "--bandwidth", "1GB", f"optimizer={name}")
        for name in ("adamw", "muon")
    )
    # A bucket has about one matrix. On the busiest link, its delivery adds 2 bytes to 1 + 1.
    assert 1.6 < muon["compact"]["communication"] / adam["compact"]["communication"] <= 2
    assert muon["full"]["communication"] == about(adam["full"]["communication"])
    largest = max(flops_of(*param.shape) for param in models.linear_layers(10**9).parameters())
    assert 1 <= muon["full"]["update"] / (5 * largest / 1e12) < 1.2  # 64 ranks share about 80 matrices


def test_the_chunks_of_a_stage_balance_their_matrices_together():
    overrides = [*layout(pp=2, vp=4), *model_keys(num_layers=8), "model.optim.name=muon"]
    config = read_config(TINY, overrides, planning=True)
    chunks = [build_chunk(config, 288, spec) for spec in chunk_specs(config, 0)]
    muon = rank_report(allocate_stage(chunks, config, 8, CPU, Nodes()))["muon"]
    assert 1 <= muon["slowest_flops"] / muon["mean_flops"] < 1.35
