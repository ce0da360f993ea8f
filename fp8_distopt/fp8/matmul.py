"""The product of two FP8 matrices: on the device's FP8 units, or decoded first."""

from __future__ import annotations

import logging
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fp8_distopt import devices
from fp8_distopt.kernels.interface import Casts
from fp8_distopt.recipes import E5M2, Fp8Format

logger = logging.getLogger(__name__)

SIZE_MULTIPLE = 16  # of the summed size and the output's width, in an FP8 matmul


class Operand(NamedTuple):
    """FP8 bytes of shape [outer, summed], contiguous or the transpose of a contiguous matrix."""

    codes: torch.Tensor
    scale: torch.Tensor
    fmt: Fp8Format


def multiplies_natively(device: torch.device) -> bool:
    obstacle = devices.fp8_matmul_obstacle(device)
    if obstacle is not None and not devices.is_host(device) and device.type != "meta":
        _say_once(obstacle)
    return obstacle is None


@cache
def _say_once(obstacle: str) -> None:
    logger.warning("%s. Weights are still stored and sent in FP8, but they are multiplied in BF16.", obstacle)


class Multiplier(NamedTuple):
    casts: Casts
    native: bool

    def operands(
        self, x: torch.Tensor, fmt: Fp8Format, by_rows: bool, by_columns: bool
    ) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
        """The codes of `x`, those of its transpose, and their scale."""
        if not self.native:  # a decoded matrix can be multiplied in either orientation
            codes, _, scale = self.casts.quantize(x, fmt, data=True, transposed=False)
            return codes, codes.t() if by_columns and codes is not None else None, scale
        rows = x.shape[0]
        if by_columns and rows % SIZE_MULTIPLE:  # rows of zeros add nothing to a sum over the rows
            x = F.pad(x, (0, 0, 0, -rows % SIZE_MULTIPLE))
        codes, transposed, scale = self.casts.quantize(x, fmt, data=by_rows, transposed=by_columns)
        return None if codes is None else codes.narrow(0, 0, rows), transposed, scale

    def multiply(
        self, a: Operand, b: Operand, dtype: torch.dtype, bias: torch.Tensor | None = None, fast: bool = False
    ) -> torch.Tensor:
        """a @ b.T + bias. `fast` lets the FP8 units keep partial sums in their own, shorter, format."""
        if not self._takes(a, b):
            left, right = self._decode(a), self._decode(b).t()
            return (left.mm(right) if bias is None else bias.to(left.dtype).addmm(left, right)).to(dtype)
        fused = None if bias is None or dtype == torch.float32 else bias.to(dtype)  # cuBLAS has no FP32 bias
        product = torch._scaled_mm(*_native_arguments(a, b), bias=fused, out_dtype=dtype, use_fast_accum=fast)
        return product.add_(bias) if bias is not None and fused is None else product

    def multiply_into(self, a: Operand, b: Operand, target: torch.Tensor, add: bool) -> None:
        """target = a @ b.T, or target += a @ b.T"""
        if self._takes(a, b) and not add:
            torch._scaled_mm(*_native_arguments(a, b), out_dtype=target.dtype, out=target)
        elif not self._takes(a, b) and devices.emulation_dtype(target.device) == target.dtype:
            target.addmm_(self._decode(a), self._decode(b).t(), beta=int(add))
        else:
            dtype = target.dtype if self._takes(a, b) else devices.emulation_dtype(target.device)
            (target.add_ if add else target.copy_)(self.multiply(a, b, dtype))

    def _takes(self, a: Operand, b: Operand) -> bool:
        return self.native and a.codes.numel() > 0 and not (a.fmt == E5M2 and b.fmt == E5M2)

    def _decode(self, operand: Operand) -> torch.Tensor:
        codes, scale, fmt = operand
        dtype = devices.emulation_dtype(codes.device)
        if codes.is_contiguous():
            return self.casts.dequantize(codes, scale, fmt, dtype)
        return self.casts.dequantize(codes.t(), scale, fmt, dtype).t()


def _native_arguments(
    a: Operand, b: Operand
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Row-major times column-major. Only a weight without a transpose cache is copied for that."""
    left, right = (operand.codes.contiguous().view(operand.fmt.dtype) for operand in (a, b))
    return left, right.t(), a.scale, b.scale
