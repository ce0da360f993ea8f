"""Casts to and from FP8, and transposes."""

from __future__ import annotations

import torch

from fp8_distopt.kernels.interface import MatrixTable, Quantized
from fp8_distopt.recipes import Fp8Format, scale_from_amax


def encode(scaled: torch.Tensor, fmt: Fp8Format) -> torch.Tensor:
    """The bytes of FP32 values. torch's casts disagree about overflow, so this clamps first."""
    return scaled.clamp(-fmt.max_value, fmt.max_value).to(fmt.dtype).view(torch.uint8)


def quantize(x: torch.Tensor, fmt: Fp8Format, *, data: bool, transposed: bool) -> Quantized:
    x = x.float()
    scale = scale_from_amax(x.abs().amax() if x.numel() else x.new_zeros(()), fmt.max_exponent)
    codes = encode(x * scale.reciprocal(), fmt)
    return Quantized(
        codes.contiguous() if data else None, codes.t().contiguous() if transposed else None, scale
    )


def dequantize(data: torch.Tensor, scale: torch.Tensor, fmt: Fp8Format, dtype: torch.dtype) -> torch.Tensor:
    return (data.view(fmt.dtype).float() * scale).to(dtype)


def transpose(data: torch.Tensor, cache: torch.Tensor, table: MatrixTable) -> None:
    for offset, cache_offset, rows, columns in table.entries:
        matrix = data.narrow(0, offset, rows * columns).view(rows, columns)
        cache.narrow(0, cache_offset, rows * columns).view(columns, rows).copy_(matrix.t())
