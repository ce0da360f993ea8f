"""`nccl_ub`, on a stand-in for NCCL's memory pools."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from fp8_distopt import comm
from fp8_distopt.integrations.apex import DistributedFusedAdam
from tests.comm.user_buffers import registered_memory
from tests.models import build, mlp, train
from tests.oracle import assert_same_snapshots, snapshot
from tests.tiers import slow


def use_native_collectives():
    """For front ends that have no `transport` argument."""
    connect = comm.connect
    return mock.patch.object(comm, "connect", lambda group, device, _: connect(group, device, "native"))


def trained(**options):
    model, optimizer = build(**options)
    train(model, optimizer, 2)
    model[0].register_parameter("late", late := torch.nn.Parameter(torch.ones(3)))
    optimizer.add_param_group({"params": [late]})  # which moves every bucket
    train(model, optimizer, 1, first=2)
    return snapshot(model, optimizer)


def train_in_registered_memory(**options):
    """Return the places in symmetric memory that the collectives used, and the sizes of its segments."""
    expected = trained(transport="native", **options)
    with registered_memory() as seen:
        assert_same_snapshots(trained(transport="native", nccl_ub=True, **options), expected)
    assert len(seen.pools) == 4 and not any(pool.symmetric_in for pool in seen.pools)
    assert len({name for name, _ in seen.collectives}) > 1
    return [place for _, place in seen.collectives if place], [s.nbytes for s in seen.pools[0].segments]


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"recipe": "mxfp8"}),
        (2, {"precision": "compact", "shard_grads": True}),
        (2, {"precision": "balanced", "disable_symmetric_registration": True}),
        *slow((4, {"shard_size": 2, "shard_grads": True})),
    ],
    ids=["mxfp8", "pools", "local", "replicas"],
)
def test_buckets_and_pools_are_registered_and_change_no_bit(ranks, size, options):
    first, *others = ranks.run(size, train_in_registered_memory, **options)
    assert all(other == first for other in others)
    assert bool(first[0]) != options.get("disable_symmetric_registration", False)


def train_with_apex():
    options = {"param_sync_dtype": torch.bfloat16, "kernels": "torch"}
    with registered_memory() as seen, use_native_collectives():
        train(model := mlp(), DistributedFusedAdam(model.parameters(), nccl_ub=True, **options), 1)
        assert [name for name, _ in seen.collectives] == ["reduce_scatter", "all_gather"]
        with pytest.raises(AssertionError, match="not registered"):
            train(model := mlp(), DistributedFusedAdam(model.parameters(), **options), 1)


def test_apex_registers_its_narrow_gather_only_if_asked(ranks):
    ranks.run(2, train_with_apex)
    ranks.stop()  # a step has failed halfway


def train_without_nccl():
    for transport in ("auto", "native") if dist.is_initialized() else ("auto",):
        assert_same_snapshots(trained(transport=transport, nccl_ub=True), trained(transport=transport))
    if dist.is_initialized():
        with pytest.raises(fd.RankMismatchError, match="nccl_ub"):
            build(nccl_ub=dist.get_rank() == 0)


def test_it_has_no_effect_on_gloo_or_alone(ranks):
    train_without_nccl()
    ranks.run(2, train_without_nccl)
    with pytest.raises(fd.ConfigError, match="nccl_ub='yes'"):
        build(nccl_ub="yes")


def build_where_one_rank_lacks_multicast():
    with registered_memory(has_multicast=dist.get_rank() == 0) as seen:
        with pytest.warns(UserWarning, match="nccl_ub has no effect.*multicast"):
            model, optimizer = build(transport="native", nccl_ub=True)
        assert not seen.pools
    plain = build(transport="native")
    for job in ((model, optimizer), plain):
        train(*job, 2)
    assert_same_snapshots(snapshot(model, optimizer), snapshot(*plain))


def test_all_ranks_warn_and_use_ordinary_memory_if_one_lacks_nccls_allocator(ranks):
    ranks.run(2, build_where_one_rank_lacks_multicast)


def train_under_megatron(symmetric):
    from tests.integrations.megatron import jobs

    with jobs.parallel(), use_native_collectives():
        job = partial(jobs.Job, "ours", fp8={"recipe": "current"})
        expected = job().train(3)
        with registered_memory() as seen:
            ddp = {"nccl_ub": True, "disable_symmetric_registration": not symmetric}
            assert job(ddp=ddp).train(3) == expected
    assert seen.collectives
    assert all(bool(place) == symmetric for _, place in seen.collectives)


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize("symmetric", [True, False])
def test_megatrons_flags_register_the_buckets(forks, symmetric):
    forks.run(2, train_under_megatron, symmetric=symmetric)
