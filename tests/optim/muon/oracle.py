"""The judge of `DistributedMuon`: `torch.optim.Muon` and `AdamW` on copies, with the averaged gradients."""

import contextlib
import itertools
import math
from unittest import mock

import torch
from torch import nn

import fp8_distopt as fd
from tests.models import TINY_BUCKETS
from tests.oracle import Oracle, assert_is_cast_of, rank

SETTINGS = {"lr": 0.02, "weight_decay": 0.1}


class Network(nn.Module):
    """Tall, wide, square and oblong matrices in odd sizes, two that FP8 can take, and what AdamW trains."""

    MATRICES = tuple(f"layers.{number}.weight" for number in range(7))

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(101, 32)
        widths = [32, 48, 32, 77, 19, 19, 19, 45]
        self.layers = nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))
        self.lm_head = nn.Linear(45, 11, bias=False)

    def forward(self, step):
        """Each layer has a loss of its own, so that all gradients have full rank."""
        generator = torch.Generator().manual_seed(1000 * step + rank())
        x, loss = (
            self.embedding(torch.randint(101, (200,), generator=generator).to(self.lm_head.weight.device)),
            0,
        )
        for layer in (*self.layers, self.lm_head):
            y = layer(x)
            loss = loss + (y.float() * torch.randn(y.shape, generator=generator).to(y.device)).mean()
            x = (y + torch.randn(y.shape, generator=generator).to(y)).tanh()
        return loss


def build(recipe=None, seed=0, model=None, **options):
    model = Network(seed) if model is None else model
    if recipe is not None:
        fd.convert_to_fp8(model, recipe)
    defaults = SETTINGS | {"model": model, "bucket_cap_mb": 3 * TINY_BUCKETS, "kernels": "torch"}
    return model, fd.DistributedMuon(model.parameters(), **defaults | options)


def train(model, optimizer, steps, first=0):
    for step in range(first, first + steps):
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def exact_iteration(matrix, coefficients, steps, eps):
    """What Newton-Schulz does to each singular value, in FP64. It takes the arguments of torch's function."""
    u, s, vh = torch.linalg.svd(matrix.double().cpu(), full_matrices=False)
    s = s / s.norm().clamp(min=eps)
    for a, b, c in coefficients if isinstance(coefficients[0], tuple) else [coefficients] * steps:
        s = a * s + b * s**3 + c * s**5
    return (u * s @ vh).to(matrix)


def exactly():
    """Makes `torch.optim.Muon` free of BF16's rounding."""
    return mock.patch("torch.optim._muon._zeropower_via_newtonschulz", exact_iteration)


class Pair:
    """`torch.optim.Muon` and `AdamW` as one optimizer."""

    def __init__(self, muon, adamw, exact):
        self.muon, self.adamw, self._exact = muon, adamw, exact

    @property
    def param_groups(self):
        return self.muon.param_groups + self.adamw.param_groups

    @property
    def state(self):
        return {**self.muon.state, **self.adamw.state}

    def step(self):
        with exactly() if self._exact else contextlib.nullcontext():
            self.muon.step()
        self.adamw.step()

    def state_dict(self):
        return self.muon.state_dict(), self.adamw.state_dict()

    def load_state_dict(self, both):
        self.muon.load_state_dict(both[0]), self.adamw.load_state_dict(both[1])


class MuonOracle(Oracle):
    def __init__(self, model, exact=False, max_grad_norm=None, **muon):
        super().__init__(model, max_grad_norm=max_grad_norm)
        self.with_muon = model.MATRICES
        self.start = {name: master.clone() for name, master in self.masters.items()}
        matrices = [self.masters[name] for name in model.MATRICES]
        others = [master for name, master in self.masters.items() if name not in model.MATRICES]
        both = torch.optim.Muon(matrices, **SETTINGS | muon), torch.optim.AdamW(others, **SETTINGS)
        self.optimizer = Pair(*both, exact)

    def error(self, name, master):
        """The distance from the oracle's master, as a share of how far that has moved."""
        return float((master - self.masters[name]).norm() / (self.masters[name] - self.start[name]).norm())

    def check_distances(self, optimizer, tolerance=1e-3, of_state=2e-5, names=None):
        """`tolerance` is for `error`: one number, or one for each matrix by name."""
        assert math.isclose(optimizer.grad_norm, self.norm, rel_tol=of_state)
        for name in names or self.masters:
            master = self.masters[name]
            actual = optimizer.full_state(param := self.model.get_parameter(name))
            expected = self.optimizer.state[master]
            assert actual.keys() == {"master", "step", *expected}, name
            for key in expected.keys() - {"step", "master"}:
                assert (actual[key] - expected[key]).norm() <= of_state * expected[key].norm(), (name, key)
            bound = tolerance.get(name, 1e-3) if isinstance(tolerance, dict) else tolerance
            assert (error := self.error(name, actual["master"])) < bound, f"{name} is off by {error}"
            assert_is_cast_of(param, actual["master"])


def train_beside(oracles, model, optimizer, steps, first=0, backwards=1):
    for step in range(first, first + steps):
        for backward in range(backwards):
            loss = model(step + 100 * backward)
            for oracle in oracles:
                oracle.observe(loss)
            loss.backward()
        for each in (optimizer, *oracles):
            each.step()
        optimizer.zero_grad()
