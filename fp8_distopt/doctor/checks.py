"""A quick comparison of a back end on its device with the reference on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from fp8_distopt.fp8.matmul import Multiplier, Operand, multiplies_natively
from fp8_distopt.kernels import reference
from fp8_distopt.kernels.interface import COEFFICIENTS, Kernels, MatrixTable, Shard
from fp8_distopt.layout import CHUNK
from fp8_distopt.recipes import E4M3, E5M2, Fp8Format

_CPU = torch.device("cpu")
_OWNERS = [0] * 3 + [1] * 14

# Runs some kernels on a device, and returns what they made.
Probe = Callable[[Kernels, torch.device], list[torch.Tensor]]


def run_all(kernels: Kernels, device: torch.device) -> dict[str, str | None]:
    """Each check's failure, or None."""
    probes: dict[str, tuple[Probe, float]] = {
        "E4M3 casts": (partial(_casts, E4M3), 0),
        "E5M2 casts": (partial(_casts, E5M2), 0),
        "transposes": (_transposes, 0),
        "gradient norm": (_squares, 1e-5),
        "Adam, FP8": (partial(_adam, torch.uint8), 1e-6),
        "Adam, BF16": (partial(_adam, torch.bfloat16), 1e-6),
        "Adam, FP32": (partial(_adam, torch.float32), 1e-6),
        "FP8 matmul": (_matmul, 1e-2),
    }
    return {name: _failure(probe, tolerance, kernels, device) for name, (probe, tolerance) in probes.items()}


def _failure(probe: Probe, tolerance: float, kernels: Kernels, device: torch.device) -> str | None:
    try:
        for actual, expected in zip(probe(kernels, device), probe(reference, _CPU), strict=True):
            margin = tolerance * expected.abs().max().item() if expected.dtype == torch.float32 else 0
            torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=margin)
    except Exception as error:  # a kernel that cannot compile or launch is a finding too
        return " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return None


def _random(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def _casts(fmt: Fp8Format, kernels: Kernels, device: torch.device) -> list[torch.Tensor]:
    codes = torch.arange(128, dtype=torch.uint8).view(fmt.dtype).float()
    codes = codes[codes.isfinite()]
    ties = (codes[1:] + codes[:-1]) / 2
    values = torch.cat([codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1])])
    matrix = torch.nn.functional.pad(torch.cat([values, -values]), (0, 1024 - 2 * len(values))).view(64, 16)
    data, transposed, scale = kernels.quantize((matrix / 8).to(device), fmt, data=True, transposed=True)
    assert data is not None and transposed is not None
    return [data, transposed, scale, kernels.dequantize(data, scale, fmt, torch.float32)]


def _transposes(kernels: Kernels, device: torch.device) -> list[torch.Tensor]:
    data = _random(device, 4096).view(torch.uint8)
    cache = torch.zeros_like(data)
    kernels.transpose(data, cache, MatrixTable.build([(0, 256, 144, 48), (8192, 8192, 16, 272)], device))
    return [cache]


def _squares(kernels: Kernels, device: torch.device) -> list[torch.Tensor]:
    sums = torch.zeros(len(_OWNERS), device=device)
    kernels.sum_squares(_random(device, len(_OWNERS), CHUNK), sums)
    return [sums]


def _adam(stored: torch.dtype, kernels: Kernels, device: torch.device) -> list[torch.Tensor]:
    grad, master, exp_avg, root = _random(device, 4, len(_OWNERS), CHUNK)
    fmt = E4M3 if stored == torch.uint8 else None
    weight = torch.zeros_like(master, dtype=stored) if fmt else master.to(stored)
    owners = torch.tensor(_OWNERS, dtype=torch.int32, device=device)
    shard = Shard(owners, grad, master, exp_avg, root.square(), weight, fmt)
    amax = master.new_zeros(2)
    kernels.adam(shard, _random(device, 2, COEFFICIENTS).abs().clamp(0.1, 0.9), amax)
    results = [master, exp_avg, shard.exp_avg_sq, amax, weight.clone()]
    if fmt:
        kernels.recast(shard, master.new_tensor([0.0, 512.0]))
    return [*results, weight]


def _matmul(kernels: Kernels, device: torch.device) -> list[torch.Tensor]:
    multiplier = Multiplier(kernels, multiplies_natively(device))
    operands = []
    for fmt, width in ((E5M2, 48), (E4M3, 32)):
        _, columns, scale = multiplier.operands(_random(device, 37, width), fmt, False, True)
        assert columns is not None
        operands.append(Operand(columns, scale, fmt))
    product = torch.empty(48, 32, device=device)
    multiplier.multiply_into(operands[0], operands[1], product, add=False)
    return [product, multiplier.multiply(operands[1], operands[1], torch.bfloat16, fast=True).float()]
