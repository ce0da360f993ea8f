"""The product of two FP8 matrices."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fp8_distopt import devices
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.recipes import Fp8Format


class Operand(NamedTuple):
    """FP8 bytes of shape [outer, summed], contiguous or the transpose of a contiguous matrix."""

    codes: torch.Tensor
    scale: torch.Tensor
    fmt: Fp8Format


def multiply(
    kernels: Kernels, a: Operand, b: Operand, dtype: torch.dtype, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """a @ b.T + bias"""
    left, right = _decode(kernels, a), _decode(kernels, b).t()
    product = torch.mm(left, right) if bias is None else torch.addmm(bias.to(left.dtype), left, right)
    return product.to(dtype)


def multiply_into(kernels: Kernels, a: Operand, b: Operand, target: torch.Tensor, add: bool) -> None:
    """target = a @ b.T, or target += a @ b.T"""
    target.addmm_(_decode(kernels, a), _decode(kernels, b).t(), beta=int(add))


def _decode(kernels: Kernels, operand: Operand) -> torch.Tensor:
    codes, scale, fmt = operand
    dtype = devices.emulation_dtype(codes.device)
    if codes.is_contiguous():
        return kernels.dequantize(codes, scale, fmt, dtype)
    return kernels.dequantize(codes.t(), scale, fmt, dtype).t()
