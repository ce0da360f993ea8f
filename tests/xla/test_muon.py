"""Muon on XLA, whose views are not memory: each write through one is traced back to its base."""

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt import layout
from tests.xla.replicas import on_replicas

SHAPES = [
    ((24, 16), {"split": (4, 1, 1)}),
    ((4, 16, 32), {"stacked": True}),
    ((9, 21), {}),
    ((9, 21), {}),
    ((7,), {}),
]


def train(rank, device, ranks, **options):
    """Each rank's gradient is that of `ranks`, averaged."""

    def random(seed, shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    params = [nn.Parameter(random(n, shape).to(device)) for n, (shape, _) in enumerate(SHAPES)]
    groups = [{"params": params[2:4]}, *({"params": [params[n]], **SHAPES[n][1]} for n in (0, 1, 4))]
    optimizer = fd.DistributedMuon(groups, lr=0.1, ns_dtype=torch.float32, **options)
    for step in range(2):
        for number, param in enumerate(params):
            grad = sum(random(100 * each + 10 * step + number, param.shape) for each in ranks(rank))
            (param * (grad / len(ranks(rank))).to(device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [param.detach().cpu() for param in params]


@pytest.mark.parametrize("count", [1, 2])
def test_it_equals_the_run_on_the_cpu(count):
    # XLA first, because autograd counts the devices at its first backward pass.
    results = on_replicas(count, lambda rank, device: train(rank, device, lambda own: [own]))
    expected = train(0, "cpu", lambda _: range(count), kernels="torch")
    for actual in results:
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


def test_a_relay_brings_the_sum_to_the_owner(monkeypatch):
    """Integers up to 16 survive FP8, so the sum is exact."""
    monkeypatch.setattr(layout, "_MOST_DIRECT_INTAKE", 0)  # or else it takes four replicas
    grads = torch.randint(0, 8, (2, 70, 75), generator=torch.Generator().manual_seed(0)).float()

    def summed(rank, device):
        param = nn.Parameter(torch.zeros(70, 75).to(device))
        _optimizer = fd.DistributedMuon([param], precision="compact")
        (param * grads[rank].to(device)).sum().backward()
        return param.grad.clone().cpu()

    assert all(torch.equal(each, grads.mean(0)) for each in on_replicas(2, summed))
