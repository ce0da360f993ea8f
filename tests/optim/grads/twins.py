"""One model trained twice: under real DDP with AdamW, and with `DistributedAdam`."""

import contextlib
import copy

import torch
from torch import nn

import fp8_distopt as fd
from tests.models import TINY_BUCKETS, batch, mlp
from tests.oracle import rank_count


class Side:
    """What a training script holds. `run` is the model as the script calls it."""

    def __init__(self, model, optimizer, run, no_sync):
        self.model, self.optimizer, self.run, self.no_sync = model, optimizer, run, no_sync
        self.params = list(model.parameters())

    def loss(self, step, **options):
        return (
            (self.run(batch(step).to(self.params[0].device, self.params[0].dtype), **options).float() - 0.5)
            .square()
            .mean()
        )

    def backward(self, step, **options):
        self.loss(step, **options).backward()


def twins(make=mlp, ddp=None, **options):
    """Returns ours, then theirs. A large `eps` makes the update follow the size of the gradient."""
    model = make()
    reference = copy.deepcopy(model)
    settings = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
    options = {"model": model, "bucket_cap_mb": TINY_BUCKETS, "kernels": "torch"} | options
    optimizer = fd.DistributedAdam(model.parameters(), **settings, **options)
    run = nn.parallel.DistributedDataParallel(reference, **ddp or {}) if rank_count() > 1 else reference
    adamw = torch.optim.AdamW(reference.parameters(), **settings)
    no_sync = getattr(run, "no_sync", contextlib.nullcontext)
    return Side(model, optimizer, model, optimizer.no_sync), Side(reference, adamw, run, no_sync)


def assert_close(actual, expected, tolerance=1e-4, name=""):
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance, name)
    elif isinstance(expected, torch.Tensor) and expected.is_floating_point() and expected.numel():
        size = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
        message = f"{name}: {{}}".format
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=tolerance * size, equal_nan=True, msg=message
        )
    elif isinstance(expected, torch.Tensor):
        assert torch.equal(actual, expected), name
    else:
        assert actual == expected, name


def assert_same_state(ours, theirs, tolerance=1e-4, name=""):
    for param, expected in zip(ours.params, theirs.params, strict=True):
        state = ours.optimizer.full_state(param)
        for key, value in ({"step": torch.zeros(())} | theirs.optimizer.state[expected]).items():
            assert_close(state[key].to(value), value, tolerance, f"{name} {key}")
        assert_close(param.detach(), expected.detach(), tolerance, f"{name} weight")


def compare(script, make=mlp, ddp=None, steps=2, **options):
    """Runs `script(side, step)` on both sides. What it returns must agree, and so must the state."""
    ours, theirs = twins(make, ddp, **options)
    for step in range(steps):
        results = [script(side, step) for side in (ours, theirs)]
        assert_close(*results, name=script.__name__)
    assert_same_state(ours, theirs, name=script.__name__)
    ours.optimizer.check_replicas()
    return ours, theirs
