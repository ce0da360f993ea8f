"""Floating-point buffers follow rank 0, as under DDP."""

from unittest import mock

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.comm.sends import SendTransport
from tests.models import batch, build, loss_of, mlp, train
from tests.optim.grads.twins import assert_close, compare
from tests.oracle import rank
from tests.replay import capture


class Stateful(nn.Module):
    """Buffers that are constant, written through `.data`, assigned anew, and filled late."""

    def __init__(self, seed=0):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(32), *mlp(depth=1))
        self.register_buffer("mask", torch.ones(300, 300).tril())
        self.register_buffer("table", torch.ones(300, 300), persistent=False)
        self.register_buffer("written", torch.zeros(32, 2, dtype=torch.bfloat16).t())
        self.register_buffer("assigned", torch.zeros(()), persistent=False)
        self.register_buffer("late", None)

    def forward(self, x):
        if self.training:
            self.written.data.add_(x[:2])
            self.assigned = self.assigned + x.mean()
            self.late = x[0].clone()
        return self.layers(x + self.assigned + self.written[0] + self.late)


def sent_bytes(run):
    with mock.patch.object(
        SendTransport, "broadcast", autospec=True, side_effect=SendTransport.broadcast
    ) as spy:
        run()
    return [call.args[1].nbytes for call in spy.call_args_list]


def follow_ddp():
    def script(side, step):
        side.backward(step)
        side.optimizer.step()
        side.optimizer.zero_grad()

    ours, theirs = compare(script, Stateful, steps=3)
    with torch.no_grad():
        assert_close(*(side.run.eval()(batch(9)) for side in (ours, theirs)))
    assert_close(*([buffer.float() for buffer in side.model.buffers()] for side in (ours, theirs)))
    ours.model.train()
    assert sent_bytes(lambda: ours.backward(4)) == []
    assert sorted(sent_bytes(ours.optimizer.step)) == [64 * 2, (1 + 3 * 32) * 4]


def test_buffers_follow_ddps_in_one_message_per_dtype_without_the_constant_ones(ranks):
    ranks.run(2, follow_ddp)


def keep_own_buffers():
    model = Stateful()
    model.mask += rank()
    optimizer = fd.DistributedAdam(model.parameters(), model=model, kernels="torch", broadcast_buffers=False)
    assert sent_bytes(lambda: train(model, optimizer, 1)) == []
    assert model.mask[0, 0] == 1 + rank()

    model, optimizer = build(Stateful, recipe=None)
    with torch.inference_mode():
        model.mask = torch.full((3,), float(rank()))
    model.table = torch.ones(5 + rank())
    train(model, optimizer, 1)
    assert len(model.table) == 5 + rank() and not model.mask.any()
    with pytest.raises(fd.RankMismatchError, match="broadcast_buffers="):
        build(broadcast_buffers=bool(rank()))
    return model.layers[0].running_mean.tolist()


def test_buffers_stay_on_each_rank_if_asked_or_if_their_shapes_differ(ranks):
    first, second = ranks.run(2, keep_own_buffers)
    assert first == second


def replay_a_step():
    """A capture reads no buffer on the host, as on an accelerator."""
    model, optimizer = build(Stateful, recipe=None, transport="native")
    train(model, optimizer, 1)
    model.table += rank()
    model.layers[0].running_mean += rank()
    optimizer.wait_for_params()
    loss_of(model, 1).backward()
    replay, _ = capture(optimizer.step)
    model.mask.data += rank()
    replay()
    return [buffer.double().sum().item() for buffer in model.buffers()]


def test_a_captured_step_sends_the_buffers(ranks):
    first, second = ranks.run(2, replay_a_step)
    assert first == second
