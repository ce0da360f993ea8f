"""A new optimizer needs only an update rule: SGD with momentum, against torch's."""

import copy

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from fp8_distopt.optim.buffers.param_table import StateSlot
from fp8_distopt.optim.optimizer import DistributedOptimizer
from fp8_distopt.optim.rules.rule import UpdateRule
from tests.models import TINY_BUCKETS, batch, mlp

SETTINGS = {"lr": 0.05, "momentum": 0.9}


class Sgd(UpdateRule):
    name = "sgd"
    slots = (StateSlot("momentum_buffer"),)
    hyperparameters = ("lr", "momentum")

    def read_group(self, group):
        return [group["momentum"]]

    def formula(self, master, grad, state, c):
        lr, momentum = c
        velocity = state[0] * momentum + grad
        return master - lr * velocity, velocity


def train(folder, steps, fp8, precision):
    """Resumes if it can. Returns the state before and after, and torch's from the same start."""
    model = fd.convert_to_fp8(mlp()) if fp8 else mlp()
    options = {"model": model, "precision": precision, "bucket_cap_mb": TINY_BUCKETS}
    optimizer = DistributedOptimizer(model.parameters(), Sgd(), SETTINGS, **options)
    if folder.exists():
        fd.load_checkpoint(folder, model, optimizer)
    before = [optimizer.full_state(param) for param in model.parameters()]
    masters = [state["master"].clone() for state in before]
    reference = torch.optim.SGD(masters, **SETTINGS)
    for master, state in zip(masters, before, strict=True):
        reference.state[master]["momentum_buffer"] = state["momentum_buffer"].clone()
    for step in steps:
        twin = copy.deepcopy(model)
        for each in (model, twin):
            each(batch(step)).square().mean().backward()
        for master, param in zip(masters, twin.parameters(), strict=True):
            master.grad = param.grad / dist.get_world_size()
            dist.all_reduce(master.grad)
        optimizer.step()
        reference.step()
    fd.save_checkpoint(folder, model, optimizer)
    return before, [optimizer.full_state(param) for param in model.parameters()], masters


@pytest.mark.parametrize(("fp8", "precision"), [(False, "full"), (True, "full"), (True, "compact")])
def test_it_trains_saves_and_reshards(ranks, tmp_path, fp8, precision):
    saved = None
    for size, steps in ((2, range(4)), (3, range(4, 8))):
        settings = {"folder": tmp_path / "saved", "steps": steps, "fp8": fp8, "precision": precision}
        before, after, expected = ranks.run(size, train, **settings)[0]
        if saved is not None:
            torch.testing.assert_close(before, saved, rtol=0, atol=0)
        for start, end, master in zip(before, after, expected, strict=True):
            assert end.keys() == {"master", "momentum_buffer", "step"}
            error = (end["master"] - master).norm() / (master - start["master"]).norm()
            assert error < (1e-3 if precision == "full" else 0.1)
        saved = after
