"""With `same_program`, a step sends nothing on the control group, and computes what it did before."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms.join import Join
from torch.utils.checkpoint import checkpoint

import fp8_distopt as fd
from tests import internals
from tests.models import batch, build, loss_of, mlp, train
from tests.optim.grads.test_sharding import disagree
from tests.oracle import assert_same_snapshots, rank, snapshot


def with_statistics(seed):
    model = mlp(seed=seed)
    model.insert(1, torch.nn.BatchNorm1d(32))
    model[0].register_parameter("unused", torch.nn.Parameter(torch.ones(2000)))
    return model


def run(same_program, **options):
    model, optimizer = build(with_statistics, same_program=same_program, **options)
    train(model, optimizer, 1)  # which compares the buffers
    control = internals.components(optimizer).state.control
    with contextlib.ExitStack() as stack:
        calls = [
            stack.enter_context(mock.patch.object(control, name, wraps=getattr(control, name)))
            for name in ("all_reduce_max", "all_reduce_max_within", "start_all_reduce_max")
        ]
        for step in range(4):
            with optimizer.no_sync():
                loss_of(model, 10 + step).backward()
            with optimizer.no_sync() if step == 1 else contextlib.nullcontext():
                (loss_of(model, step) * (torch.nan if (step, rank()) == (2, 1) else 1)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    assert optimizer.skipped_steps == 1
    return snapshot(model, optimizer), sum(call.call_count for call in calls)


def compare(**options):
    (expected, before), (actual, after) = (run(flag, **options) for flag in (False, True))
    assert before >= 8 and after == 0
    assert_same_snapshots(actual, expected)


@pytest.mark.parametrize(
    ("size", "options"),
    [(2, {}), (4, {"node_size": 2, "precision": "compact"}), (4, {"shard_size": 2, "shard_grads": True})],
    ids=str,
)
def test_steps_send_no_control_message_and_change_no_bit(ranks, size, options):
    ranks.run(size, compare, **options)


class Routed(torch.nn.Module):
    """The data decides which expert a rank uses, and when its cache grows. No rank uses the last expert."""

    def __init__(self, seed):
        super().__init__()
        self.experts = torch.nn.ModuleList(mlp(depth=1, seed=seed + number) for number in range(4))
        self.register_buffer("cache", torch.ones(4), persistent=False)

    def forward(self, step):
        if (step, rank()) == (2, 1):
            self.cache = torch.ones(8)
        return self.experts[(rank() + step) % 3](batch(step)).square().sum()


def clip_by_value(model, optimizer, step):
    model(step).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 100)
    torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)


def assign(model, optimizer, step):
    model(step).backward()
    for param in model.parameters():
        param.grad = param.grad.tanh()


def end_under_no_sync(model, optimizer, step):
    model(step).backward()
    if step % 2:
        torch.nn.utils.get_total_norm([param.grad for param in model.parameters()])
    with optimizer.no_sync():
        model(step + 1).backward()


def compare_routed(**options):
    for habit in (clip_by_value, assign, end_under_no_sync):
        results = []
        for flag in (False, True):
            model, optimizer = build(Routed, None, same_program=flag, **options)
            for step in range(4):
                habit(model, optimizer, step)
                optimizer.step()
                optimizer.zero_grad()
            results.append(snapshot(model, optimizer))
        assert_same_snapshots(*results)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"shard_size": 1}, {"shard_size": 1, "transport": "staged"}], ids=str
)
def test_ranks_may_reach_different_parameters(ranks, options):
    ranks.run(2, compare_routed, **options)


def do_what_needs_a_message():
    model, optimizer = build(with_statistics, same_program=True)
    train(model, optimizer, 1)
    model[1].running_mean = torch.zeros(3)
    with pytest.raises(fd.UsageError, match=r"'1\.running_mean'.*same_program"):
        optimizer.step()
    model, optimizer = build(same_program=True)
    x = batch(0).requires_grad_()
    with pytest.raises(fd.UsageError, match=r"same_program.*use_reentrant=False"):
        sum(checkpoint(model, y, use_reentrant=True).sum() for y in (x, 2 * x)).backward()
    optimizer.zero_grad()
    optimizer.step()


def test_what_would_need_a_message_is_refused(ranks):
    ranks.run(2, do_what_needs_a_message)


def make_different_calls():
    model, optimizer = build(same_program=True)
    with pytest.raises(fd.RankMismatchError, match="check_replicas"):
        optimizer.check_replicas() if rank() else optimizer.full_state(model[0].weight)
    with pytest.raises(fd.ConfigError, match="same_program"):
        Join([optimizer])


def test_calls_outside_the_step_are_still_compared_and_join_is_refused(ranks):
    ranks.run(2, make_different_calls)


@pytest.mark.parametrize("setting", [{"same_program": True}, {"node_size": 2}], ids=str)
def test_all_ranks_must_pass_the_same(ranks, setting):
    ranks.run(2, disagree, **setting)
