"""`shard_grads` and `shard_size` change where gradients and state lie, and nothing else."""

import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import fp8_distopt as fd
from tests import internals
from tests.models import TINY_BUCKETS, batch, loss_of, mlp, train
from tests.optim.rules.test_parity import follow_adamw
from tests.oracle import Oracle, rank


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {"shard_grads": True}),
        (1, {"shard_grads": True, "transport": "native"}),
        (3, {"shard_grads": True}),
        (3, {"shard_size": 1}),
        (4, {"shard_size": 2}),
        (4, {"shard_size": 2, "shard_grads": True, "transport": "native"}),
    ],
    ids=str,
)
def test_every_kind_of_parameter_follows_adamw(ranks, size, options):
    ranks.run(size, follow_adamw, kernels="auto", **options)


def build(model, **options):
    options = {"bucket_cap_mb": TINY_BUCKETS, "shard_grads": True} | options
    return Oracle(model), fd.DistributedAdam(model.parameters(), model=model, **options)


def arrive_in_every_way(**options):
    model = mlp(depth=6)
    oracle, optimizer = build(model, **options)

    def accumulate():
        with optimizer.no_sync():
            oracle.observe(loss_of(model, 1)).backward()
        oracle.observe(loss_of(model, 2)).backward()

    def discard_all():
        (loss_of(model, 3) * torch.nan).backward()
        optimizer.zero_grad()
        oracle.observe(loss_of(model, 4)).backward()

    def discard_one():
        oracle.observe(loss_of(model, 5)).backward()
        model[2].bias.grad = None
        del oracle.local["2.bias"]
        oracle.observe(model[4:](batch(6)).sum()).backward()

    def uneven():
        for micro in range(1 + rank()):
            oracle.observe(model[2 * rank() :](batch(micro)).sum()).backward()

    def late():
        x = batch(7).requires_grad_()
        oracle.observe(model(x).sum() + model(2 * x).sum())
        sum(checkpoint(model, y, use_reentrant=True).sum() for y in (x, 2 * x)).backward()

    def assigned():
        oracle.observe(loss_of(model, 8))
        for name, param in model.named_parameters():
            param.grad = oracle.local[name]

    for scenario in (accumulate, discard_all, discard_one, uneven, late, assigned, accumulate):
        scenario()
        optimizer.step()
        oracle.step()
        oracle.check(optimizer)


@pytest.mark.parametrize(("size", "options"), [(3, {}), (4, {"shard_size": 2})])
def test_gradients_count_once_however_they_arrive(ranks, size, options):
    ranks.run(size, arrive_in_every_way, **options)


def block_the_pool(blocked):
    model = mlp(depth=8)
    if blocked:
        model[-1].register_parameter("unused", torch.nn.Parameter(torch.ones(3)))
    oracle, optimizer = build(model)
    sizes = [optimizer.memory_report()["held"]["gradient_pool"]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(3):
            oracle.observe(loss_of(model, step)).backward()
            optimizer.step()
            oracle.step()
            sizes.append(optimizer.memory_report()["held"]["gradient_pool"])
    oracle.check(optimizer)
    assert any("pool of gradient buffers has grown" in str(warning.message) for warning in caught) == blocked
    assert (sizes[0] < sizes[1]) == blocked and sizes[1] == sizes[-1]


@pytest.mark.parametrize("blocked", [False, True])
def test_the_pool_grows_with_a_warning_only_if_the_order_blocks_it(ranks, blocked):
    ranks.run(2, block_the_pool, blocked=blocked)


def meet_between_backward_and_step(**options):
    model = mlp(depth=8)
    oracle, optimizer = build(model, **options)
    with mock.patch("fp8_distopt.optim.grads.collective_calls.TIMEOUT_SECONDS", 0.2):
        for micro in range(1 + 2 * rank()):
            oracle.observe(loss_of(model, micro)).backward()
        dist.barrier()
    optimizer.step()
    oracle.step()
    oracle.check(optimizer)


def test_a_full_pool_does_not_wait_for_a_rank_that_waits_for_it(ranks):
    ranks.run(2, meet_between_backward_and_step)


def split_a_subgroup():
    pair, _ = dist.new_subgroups(2)
    held = []
    for shard_size in (2, 1, 1):
        model = mlp(seed=rank())
        options = {"process_group": pair, "shard_size": shard_size, "transport": "native"}
        optimizer = fd.DistributedAdam(model.parameters(), **options)
        train(model, optimizer, 2)
        held.append((optimizer.memory_report()["held"]["moments"], model[0].weight.detach().clone()))
    assert held[1][0] == 2 * held[0][0]
    assert torch.equal(held[0][1], held[2][1])


def test_replicas_inside_a_subgroup_hold_more_and_learn_the_same(ranks):
    ranks.run(4, split_a_subgroup)


def disagree(**first_ranks):
    with pytest.raises(fd.RankMismatchError, match="(?i)" + next(iter(first_ranks))):
        fd.DistributedAdam(mlp().parameters(), **first_ranks if rank() == 0 else {})


@pytest.mark.parametrize("setting", [{"shard_size": 1}, {"shard_grads": True}, {"precision": "compact"}])
def test_ranks_with_different_settings_all_get_an_error(ranks, setting):
    ranks.run(2, disagree, **setting)


def meet_inside_backward(**options):
    model = mlp(depth=8)
    _, optimizer = build(model, kernels="torch", **options)
    x = batch(0).requires_grad_()
    x.register_hook(lambda _: dist.barrier())
    with mock.patch("fp8_distopt.optim.grads.collective_calls.TIMEOUT_SECONDS", 0.2):
        (model[:-1] if rank() else model)(x).square().sum().backward()  # one rank's first bucket waits
    optimizer.step()
    return optimizer.grad_norm.item()


@pytest.mark.parametrize("options", [{}, {"shard_grads": False, "precision": "balanced"}], ids=str)
def test_a_full_pool_does_not_wait_for_a_bucket_that_waits_for_it(ranks, options):
    expected = ranks.run(2, meet_inside_backward, shard_grads=False)
    assert ranks.run(2, meet_inside_backward, **options) == pytest.approx(expected, rel=0.01)


def drop_with_gradients_in_flight():
    model = mlp()
    _, optimizer = build(model, precision="compact", kernels="torch")
    loss_of(model, 0).backward()
    states = [weakref.ref(bucket.shard.state[0]) for bucket in internals.buckets(optimizer)]
    gc.collect()  # a first call, which compiles or imports, can leave its arguments in a cycle
    gc.disable()
    try:
        del optimizer
        assert not any(state() is not None for state in states)
    finally:
        gc.enable()


def test_a_dropped_optimizer_frees_its_state_without_the_garbage_collector(ranks):
    ranks.run(2, drop_with_gradients_in_flight)
