"""Gradients that come late, twice, on some ranks only, or not at all."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_distopt as fd
from tests.models import BACK_ENDS, TINY_BUCKETS, batch, loss_of, mlp, train
from tests.oracle import Oracle, assert_same_snapshots, rank, rank_count, snapshot

on_1_and_3_ranks = pytest.mark.parametrize("size", [1, 3])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x, path=(0, 1, 2, 3), reentrant=None):
        x = x.requires_grad_()
        for number in path:
            layer = self.layers[number]
            x = (layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)).tanh()
        return x


def build(**options):
    model = Branches()
    oracle = Oracle(model, weight_decay=0.1, eps=1e-4)
    fd.convert_to_fp8(model, filter=lambda _, name: name != "layers.2")
    options = {"weight_decay": 0.1, "eps": 1e-4, "bucket_cap_mb": TINY_BUCKETS} | options
    return model, oracle, fd.DistributedAdam(model.parameters(), model=model, **options)


def finish_step(oracle, optimizer):
    optimizer.step()
    oracle.step()
    oracle.check(optimizer)


def share_a_layer(reentrant):
    results = []
    for overlap in (True, False):
        model, oracle, optimizer = build(overlap_grad_sync=overlap)
        for step in range(3):
            path = (0, 1, 3, 2, 3, 3) if rank() != 1 or step else (0, 1, 2, 3)
            for micro in range(1 + step):
                oracle.observe(loss_of(model, step + micro, path=path))
                loss_of(model, step + micro, path=path, reentrant=reentrant).backward()
            finish_step(oracle, optimizer)
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)


@pytest.mark.parametrize("reentrant", [None, False, True])
@on_1_and_3_ranks
def test_a_layer_applied_three_times_under_checkpointing(ranks, size, reentrant):
    ranks.run(size, share_a_layer, reentrant=reentrant)


def take_different_paths():
    model, oracle, optimizer = build()
    last = rank() == rank_count() - 1
    for step, path in enumerate(
        [(0, 2), (0, 3), (0, 1, 2) if last else (0,), (3, 1, 0) if last else (0, 1, 3)]
    ):
        oracle.observe(loss_of(model, step, path=path)).backward()
        finish_step(oracle, optimizer)


@on_1_and_3_ranks
def test_unused_parameters_count_as_zero_or_stay_untouched(ranks, size):
    ranks.run(size, take_different_paths)


def accumulate():
    model, oracle, optimizer = build()
    # s: a backward that syncs; n: one under no_sync. In the last steps the ranks differ.
    for patterns in ["s", "sss", "ss", "nns", "nn", "sns", "sn", "", "s|sss|", "n|s|ssn", "|n|"]:
        choices = patterns.split("|")
        for micro, kind in enumerate(choices[rank() % len(choices)]):
            with optimizer.no_sync() if kind == "n" else contextlib.nullcontext():
                oracle.observe(loss_of(model, micro, path=(micro, 3))).backward()
        finish_step(oracle, optimizer)


@on_1_and_3_ranks
def test_every_backward_counts_once(ranks, size):
    ranks.run(size, accumulate)


def fail(_grad):
    raise ZeroDivisionError


def discard():
    model, oracle, optimizer = build()
    for step, clear in enumerate([optimizer.zero_grad, model.zero_grad]):
        loss_of(model, 50, path=(0, 1, 2, 3) if rank() else (0,)).backward()
        clear()
        oracle.observe(loss_of(model, step, path=(0, 3))).backward()
        finish_step(oracle, optimizer)

        halfway = model(batch(51), path=range(3 - rank()))
        halfway.register_hook(fail)
        with pytest.raises(ZeroDivisionError):
            model(halfway, path=range(3 - rank(), 4)).sum().backward()
        clear()
        oracle.observe(loss_of(model, step, path=(0, 2))).backward()
        finish_step(oracle, optimizer)

        loss_of(model, 52).backward()
        clear()
        finish_step(oracle, optimizer)

    loss = loss_of(model, 54, path=(0, 1, 2) if rank() else (0,))
    oracle.observe(loss * 0)
    loss.backward()
    model.zero_grad(set_to_none=False)
    oracle.observe(loss_of(model, 55, path=(0, 3))).backward()
    finish_step(oracle, optimizer)

    oracle.observe(loss_of(model, 53)).backward()
    model.layers[1].weight.grad = None
    del oracle.local["layers.1.weight"]
    finish_step(oracle, optimizer)


@on_1_and_3_ranks
def test_cleared_gradients_do_not_count(ranks, size):
    ranks.run(size, discard)


def discard_on_one_rank():
    model, oracle, optimizer = build()
    if rank() == 0:
        loss_of(model, 9).backward()
        optimizer.zero_grad()
    loss_of(model, 0).backward()
    with pytest.raises(fd.RankMismatchError, match="no_sync"):
        optimizer.step()
    oracle.observe(loss_of(model, 1)).backward()
    finish_step(oracle, optimizer)


def test_ranks_that_clear_differently_all_get_an_error_and_can_go_on(ranks):
    ranks.run(3, discard_on_one_rank)


def run_ahead():
    model, oracle, optimizer = build()
    with mock.patch("fp8_distopt.optim.grads.collective_calls.TIMEOUT_SECONDS", 0.2):
        for counts in [(4, 1), (0, 3), (1, 1)]:
            for micro in range(counts[rank()]):
                oracle.observe(loss_of(model, micro)).backward()
            torch.distributed.barrier()
            finish_step(oracle, optimizer)


def test_a_rank_that_is_backwards_ahead_of_a_blocked_peer_does_not_hang(ranks):
    ranks.run(2, run_ahead)


def clear_twice_or_once():
    model, _, optimizer = build()
    for micro in range(4):
        loss_of(model, micro).backward()
        if micro in [(0, 1), (2,)][rank()]:
            optimizer.zero_grad()
    with pytest.raises(fd.RankMismatchError):
        optimizer.step()


def test_different_patterns_of_clearing_are_told_apart(ranks):
    ranks.run(2, clear_twice_or_once)


def interleave_two_optimizers(transport):
    params = [nn.Parameter(torch.ones(4)) for _ in range(2)]
    group = torch.distributed.new_group()
    optimizers = [fd.DistributedAdam([p], process_group=group, transport=transport) for p in params]
    for number in (rank(), 1 - rank()):
        (params[number].sum() * (number + 1)).backward()
    if transport == "native":
        with pytest.raises(fd.RankMismatchError, match="Two optimizers"):
            optimizers[0].step()
        return
    for number, optimizer in enumerate(optimizers):
        optimizer.step()
        assert optimizer.grad_norm == 2 * (number + 1)


@pytest.mark.parametrize("transport", ["auto", "native"])
def test_two_optimizers_in_different_orders_are_right_or_refused(ranks, transport):
    ranks.run(2, interleave_two_optimizers, transport=transport)


def poison(kernels):
    model = fd.convert_to_fp8(mlp())
    optimizer = fd.DistributedAdam(
        model.parameters(), model=model, bucket_cap_mb=TINY_BUCKETS, kernels=kernels
    )
    train(model, optimizer, 1)
    before = snapshot(model, optimizer)
    cases = [
        (r, bad, at)
        for r in range(rank_count())
        for bad, at in [(math.nan, 0), (math.inf, 500), (-math.inf, -1)]
    ]
    for count, (culprit, bad, element) in enumerate(cases, start=1):
        factors = torch.ones(32 * 32)
        factors[element] = bad if rank() == culprit else 1
        (loss_of(model, count) + (model[2].weight.flatten() * factors).sum()).backward()
        optimizer.step()
        assert optimizer.skipped_steps == count
        assert not optimizer.grad_norm.isfinite()
    assert_same_snapshots(snapshot(model, optimizer), before)
    train(model, optimizer, 1)
    assert optimizer.full_state(model[2].weight)["step"] == 2
    assert optimizer.grad_norm.isfinite()


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_one_non_finite_value_on_any_rank_and_shard_changes_nothing(ranks, kernels):
    ranks.run(3, poison, kernels=kernels)


def test_an_infinite_activation_gradient_survives_the_fp8_cast():
    model, _, optimizer = build()
    model(batch(0), path=(0,)).backward(torch.full((8, 32), math.inf))
    optimizer.step()
    assert optimizer.skipped_steps == 1


def test_zero_gradients_make_a_valid_clipped_step():
    model, oracle, optimizer = build(max_grad_norm=1.0)
    oracle.observe(loss_of(model, 0) * 0).backward()
    finish_step(oracle, optimizer)
    assert optimizer.skipped_steps == 0


def test_gradients_asked_for_by_name_stay_out_of_the_buckets():
    model, oracle, optimizer = build()
    x = batch(0)
    torch.autograd.grad(model(x).sum(), x)
    model(x).sum().backward(inputs=[x])
    oracle.observe(loss_of(model, 1)).backward(inputs=[model.layers[0].weight])
    oracle.local = {"layers.0.weight": oracle.local["layers.0.weight"]}
    finish_step(oracle, optimizer)


def test_the_users_hooks_see_and_change_gradients():
    model, oracle, optimizer = build()
    accumulated = []
    for layer in model.layers[1:3]:
        layer.weight.register_hook(lambda grad: grad * 3)
    for layer in model.layers:
        layer.weight.register_post_accumulate_grad_hook(accumulated.append)
    oracle.observe(loss_of(model, 0)).backward()
    finish_step(oracle, optimizer)
    assert len(accumulated) == 4


def test_a_retained_graph_can_be_run_twice():
    model, oracle, optimizer = build()
    loss = loss_of(model, 0)
    for _ in range(2):
        oracle.observe(loss).backward(retain_graph=True)
    finish_step(oracle, optimizer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
