"""Small models and data for the tests."""

import importlib.util
import os

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from tests.oracle import rank

TINY_BUCKETS = 0.004  # MiB: about a thousand gradients
interpreted = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1" or not importlib.util.find_spec("triton"),
    reason="needs Triton and TRITON_INTERPRET=1, which is set where there is no GPU",
)
BACK_ENDS = ["torch", "numba", pytest.param("triton", marks=interpreted)]


def mlp(width=32, depth=3, seed=0):
    torch.manual_seed(seed)
    layers = [module for _ in range(depth) for module in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, 7))


def batch(step, width=32, rows=8):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(1000 * step + rank()))


def loss_of(model, step, **options):
    param = next(model.parameters())
    return (model(batch(step).to(param.device, param.dtype), **options).float() - 0.5).square().mean()


def train(model, optimizer, steps, first=0):
    for step in range(first, first + steps):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()


def build(make=mlp, recipe="current", seed=0, dtype=None, **options):
    """A model and its optimizer, with several buckets. `recipe=None` leaves FP8 out."""
    model = make(seed=seed).to(dtype)
    if recipe is not None:
        fd.convert_to_fp8(model, recipe=recipe)
    defaults = {"lr": 1e-2, "model": model, "bucket_cap_mb": TINY_BUCKETS, "kernels": "torch"}
    return model, fd.DistributedAdam(model.parameters(), **defaults | options)


class Zoo(nn.Module):
    """Every kind of parameter, in odd sizes."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(32, 48)
        self.second = nn.Linear(48, 16, bias=False)
        self.odd = nn.Linear(16, 13)
        self.loose = nn.ParameterList(
            nn.Parameter(torch.randn(shape).to(dtype))
            for shape, dtype in [
                ((7,), torch.float32),
                ((129, 5), torch.bfloat16),
                ((), torch.float32),
                ((0, 3), torch.float32),
                ((1,), torch.bfloat16),
                ((777,), torch.float16),
                ((3, 101), torch.float64),
                ((1500,), torch.float32),
            ]
        )
        self.strided = nn.Parameter(torch.randn(5, 3, 4, 7).to(memory_format=torch.channels_last))
        self.frozen = nn.Parameter(torch.randn(33), requires_grad=False)
        self.int8 = nn.Parameter(torch.randint(-128, 128, (19,), dtype=torch.int8), requires_grad=False)
        self.int64 = nn.Parameter(torch.randint(2**60, 2**62, (5,)), requires_grad=False)
        self.register_buffer("statistic", torch.randn(3))

    def forward(self, x):
        y = self.odd(self.second(self.first(x).tanh()))
        return (
            y
            + sum((p.float() + x[0, i]).sin().sum() for i, p in enumerate([*self.loose, self.strided])) / 500
        )
