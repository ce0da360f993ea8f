"""The scratch pools: their sizes, and engines that share them."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from fp8_distopt.optim.buffers.attributes import ParamAttributes
from fp8_distopt.optim.buffers.pool import SharedPools, buffer_sizes
from fp8_distopt.optim.chain import ChainedOptimizer
from fp8_distopt.optim.chunk import ModelChunkOptimizer, ModelChunkParam
from fp8_distopt.optim.options import Options
from fp8_distopt.optim.rules.adamw import AdamW
from fp8_distopt.precision import resolve_precision
from tests.comm.user_buffers import registered_memory
from tests.gpu.test_nccl import own_gpu
from tests.optim.buffers.test_memory import bytes_since, live_storages
from tests.optim.test_chain import SETTINGS, step
from tests.oracle import Oracle, rank

WIDTH, LAYERS = 32, 6


@pytest.mark.parametrize(
    ("requests", "sizes"),
    [
        ([], []),
        ([0, 90, 100], [90, 100]),
        ([100] * 50, [100] * 4),
        ([900] * 50, [900] * 4),  # every matrix is above the cap
        ([1000, *[100] * 50, 900], [100] * 4 + [1000]),
        ([5000, 100, 100, 100, 5000], [100] * 3 + [5000]),  # a small model with a large vocabulary
        ([1000] * 6 + [100] * 90, [100] * 4 + [1000]),
        ([1, 2, *[100] * 50], [2, 2] + [100] * 4),
    ],
)
def test_a_pool_has_four_ordinary_buffers_and_one_for_all_huge_buckets(requests, sizes):
    assert buffer_sizes(requests, cap_bytes=100) == sizes


def train_with_a_large_vocabulary():
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(12)]
    model = nn.Sequential(nn.Embedding(1024, WIDTH), *layers, nn.Linear(WIDTH, 1024, bias=False))
    oracle = Oracle(model)
    optimizer = fd.DistributedAdam(
        model.parameters(), model=model, shard_grads=True, bucket_cap_mb=0.006, kernels="torch"
    )
    for number in range(2):
        oracle.observe(model(torch.arange(8) * (1 + rank() + number)).square().mean()).backward()
        optimizer.step()
        oracle.step()
    oracle.check(optimizer)
    return optimizer.memory_report()["held"]["gradient_pool"] / model[0].weight.nbytes


def test_an_embedding_and_a_head_take_turns_in_one_buffer(ranks):
    assert all(1 < embeddings < 1.25 for embeddings in ranks.run(2, train_with_a_large_vocabulary))


def build_job(groups, shared=True, precision="compact", device="cpu", **options):
    """Return a model with one chunk for each process group, and its chain."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))) for _ in groups))
    model.to(device)
    pools, param_groups = SharedPools() if shared else None, [dict(SETTINGS)]
    settings = Options(0.003, shard_grads=True, kernels="torch", pools=pools, **options)
    chunks = [
        ModelChunkOptimizer(
            [
                ModelChunkParam(p, 0, resolve_precision(precision), ParamAttributes())
                for p in part.parameters()
            ],
            *(param_groups, AdamW(), part, group, settings),
        )
        for part, group in zip(model, groups, strict=True)
    ]
    if pools is not None:
        pools.allocate()
    return model, ChainedOptimizer(chunks, param_groups, [dist.group.WORLD], torch.device(device))


def inputs(number):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(10 * number + rank()))


def train(model, chain):
    for number in range(4):
        model(inputs(number).to(chain.device)).square().mean().backward()
        if number % 2:
            step(chain)
    return [param.tolist() for param in model.parameters()]


def pool_bytes(report):
    return report["held"]["gradient_pool"] + report["held"]["wire_pool"]


def share_between_groups():
    pair, _ = dist.new_subgroups(2)
    groups = [None, pair, None, pair]
    model, apart = build_job(groups, shared=False)
    expected, before = train(model, apart), live_storages()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The pool")
        model, chain = build_job(groups)
        assert train(model, chain) == expected
    report = chain.memory_report()
    assert pool_bytes(report) < 0.3 * pool_bytes(apart.memory_report())
    assert bytes_since(before) == pytest.approx(report["held_total"], abs=2000)
    dist.destroy_process_group(pair)


def test_chunks_on_different_groups_share_pools_that_count_once_and_change_no_bit(ranks):
    ranks.run(4, share_between_groups)


def launch_in_opposite_orders(transport):
    model, chain = build_job([None, other := dist.new_group()], precision="full", transport=transport)
    oracle = Oracle(model, **SETTINGS)
    losses = [part(inputs(0)).square().mean() for part in model]
    oracle.observe(sum(losses))
    with (
        mock.patch("fp8_distopt.optim.grads.collective_calls.TIMEOUT_SECONDS", 0.2),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The pool")
        for loss in losses[:: -1 if rank() else 1]:
            loss.backward()
    chain.grad_norm = step(chain)
    oracle.step()
    oracle.check(chain)
    dist.destroy_process_group(other)


@pytest.mark.parametrize("transport", ["auto", "native"])
def test_ranks_that_fill_a_shared_pool_from_different_groups_do_not_deadlock(ranks, transport):
    ranks.run(2, launch_in_opposite_orders, transport=transport)


def close_one_engine():
    _model, chain = build_job([None, None])
    first, second = (chunk.engine for chunk in chain.chunks)
    size, buffer = pool_bytes(chain.memory_report()), second.state.buffer
    waits = mock.Mock(side_effect=AssertionError)
    in_flight, being_filled = (first.state.buffer.grad_pool.acquire(2048, waits) for _ in range(2))
    in_flight.in_flight = mock.Mock(), waits
    first.release("the test is done with it")
    assert pool_bytes(second.memory_report()) == size
    leases = [buffer.grad_pool.acquire(2048, waits) for _ in range(3)]
    assert being_filled in leases and in_flight not in leases


def test_an_engine_that_closes_leaves_the_pools_to_the_others_but_for_buffers_in_flight(ranks):
    ranks.run(2, close_one_engine)


def share_registered_memory():
    groups = [None, other := dist.new_group()]
    expected = train(*build_job(groups, transport="native"))
    with registered_memory() as seen:  # which fails a collective on memory that its group has not registered
        model, chain = build_job(groups, transport="native", nccl_ub=True)
        assert train(model, chain) == expected
        assert [len(pool.symmetric_in) for pool in seen.pools] == [1, 2, 1]
        chain.chunks[0].engine.release("the test is done with it")
        assert [len(pool.symmetric_in) for pool in seen.pools] == [0, 2, 1]
        chain.chunks[1].engine.release("the test is done with it")
        assert not any(pool.symmetric_in for pool in seen.pools)
    dist.destroy_process_group(other)


def test_shared_pools_stay_registered_with_every_group_until_the_last_engine_closes(ranks):
    ranks.run(2, share_registered_memory)


def share_over_nccl(nccl_ub):
    groups, options = [None, dist.new_group(), None], {"device": own_gpu(), "transport": "native"}
    expected = train(*build_job(groups, shared=False, **options))
    assert train(*build_job(groups, nccl_ub=nccl_ub, **options)) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("nccl_ub", [False, True])
def test_chunks_share_pools_over_nccl(ranks, nccl_ub):
    ranks.run(2, share_over_nccl, backend="nccl", nccl_ub=nccl_ub)
