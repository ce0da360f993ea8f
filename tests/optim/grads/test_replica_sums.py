"""Under `shard_size`, the sum across the replicas overlaps backward."""

import contextlib
from unittest import mock

import pytest
import torch

from tests import internals
from tests.models import batch, loss_of, mlp
from tests.optim.grads.test_sharding import arrive_in_every_way, build
from tests.oracle import rank


@contextlib.contextmanager
def replica_gathers(optimizer):
    """List the gathers that end each bucket's sum across the replicas."""
    replicas = internals.components(optimizer).state.mesh.replicas
    with mock.patch.object(replicas, "all_gather", wraps=replicas.all_gather) as gather:
        yield gather.call_args_list


def count_sums(**options):
    model = mlp(depth=6)
    oracle, optimizer = build(model, kernels="torch", transport="native", **options)
    buckets, midway = len(internals.buckets(optimizer)), []
    with replica_gathers(optimizer) as sums:
        with optimizer.no_sync():
            oracle.observe(loss_of(model, 0)).backward()
        assert not sums
        hidden = model[:2](batch(1))
        loss = oracle.observe(model[2:](hidden).sum())
        hidden.register_hook(lambda _: midway.append(len(sums)))
        loss.backward()
        assert 0.6 * buckets <= midway[0] < len(sums) == buckets
        optimizer.step()
        assert len(sums) == buckets
    oracle.step()
    oracle.check(optimizer)


@pytest.mark.parametrize(("shard_size", "shard_grads"), [(2, False), (2, True), (1, False)])
def test_each_bucket_is_summed_once_and_during_the_last_backward(ranks, shard_size, shard_grads):
    ranks.run(4, count_sums, shard_size=shard_size, shard_grads=shard_grads)


def accumulate_unevenly(**options):
    """A round is one rank's last, and not another's. In the second step, no rank leaves `no_sync`."""
    model = mlp(depth=6)
    oracle, optimizer = build(model, kernels="torch", shard_size=2, **options)
    for step in range(3):
        count = 1 + (rank() + step) % 3
        for micro in range(count):
            with optimizer.no_sync() if step == 1 or micro < count - 1 else contextlib.nullcontext():
                oracle.observe(loss_of(model, micro)).backward()
        optimizer.step()
        oracle.step()
        oracle.check(optimizer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"transport": "native"}, {"transport": "staged"}, {"shard_grads": False}], ids=str
)
def test_ranks_may_disagree_on_which_backward_is_the_last(ranks, options):
    ranks.run(4, accumulate_unevenly, **options)


@pytest.mark.parametrize(
    "options", [{"shard_size": 1}, {"shard_size": 1, "transport": "staged"}, {"shard_size": 2}], ids=str
)
def test_gradients_count_once_however_they_arrive(ranks, options):
    ranks.run(4, arrive_in_every_way, shard_grads=False, **options)


def discard_a_lone_backward():
    model = mlp()
    oracle, optimizer = build(model, shard_size=1, shard_grads=False)
    loss_of(model, 0).backward()
    with optimizer.no_sync():
        if rank():
            loss_of(model, 1).backward()
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.grad_norm == 0
    oracle.observe(loss_of(model, 2)).backward()
    optimizer.step()
    oracle.step()
    oracle.check(optimizer)


def test_ranks_that_differ_on_what_is_summed_still_launch_the_same_sums(ranks):
    ranks.run(2, discard_a_lone_backward)


def add_zeros_to_a_sum():
    model = mlp()
    _, _optimizer = build(model, shard_size=1, precision="compact", kernels="torch")
    loss_of(model, 0).backward()
    before = [param.grad.clone() for param in model.parameters()]
    (0 * loss_of(model, 1)).backward()
    assert all(map(torch.equal, before, (param.grad.clone() for param in model.parameters())))


def test_an_earlier_sum_is_never_rounded_to_the_wire_format_again(ranks):
    ranks.run(2, add_zeros_to_a_sum)
