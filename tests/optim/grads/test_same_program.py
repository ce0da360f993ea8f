"""With `same_program`, a step sends nothing on the control group, and computes what it did before."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms.join import Join

import fp8_distopt as fd
from tests import internals
from tests.models import build, loss_of, mlp
from tests.optim.grads.test_sharding import disagree
from tests.oracle import assert_same_snapshots, rank, snapshot


def with_statistics(seed):
    model = mlp(seed=seed)
    model.insert(1, torch.nn.BatchNorm1d(32))
    model[0].register_parameter("unused", torch.nn.Parameter(torch.ones(2000)))
    return model


def run(same_program, **options):
    model, optimizer = build(with_statistics, same_program=same_program, **options)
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
