"""The casts as custom operators, so that `torch.compile` calls the same kernels as eager code.

Left to Inductor, an FP8 cast would not compile for sm_80 and would round twice on sm_89.
"""

from __future__ import annotations

import torch

from fp8_distopt.kernels import select_kernels
from fp8_distopt.kernels.interface import Quantized
from fp8_distopt.recipes import FORMATS, Fp8Format


def quantize(x: torch.Tensor, fmt: Fp8Format, *, data: bool, transposed: bool) -> Quantized:
    results = _quantize(x, fmt.name, data, transposed)
    return Quantized(results[0] if data else None, results[-2] if transposed else None, results[-1])


def dequantize(data: torch.Tensor, scale: torch.Tensor, fmt: Fp8Format, dtype: torch.dtype) -> torch.Tensor:
    return _dequantize(data, scale, fmt.name, dtype)


@torch.library.custom_op("fp8_distopt::quantize", mutates_args=())
def _quantize(x: torch.Tensor, fmt: str, data: bool, transposed: bool) -> list[torch.Tensor]:
    cast = select_kernels("auto", x.device).quantize(x, FORMATS[fmt], data=data, transposed=transposed)
    return [tensor for tensor in cast if tensor is not None]


@_quantize.register_fake
def _quantized_shapes(x: torch.Tensor, fmt: str, data: bool, transposed: bool) -> list[torch.Tensor]:
    return [tensor for tensor in Quantized.empty(x, data, transposed) if tensor is not None]


@torch.library.custom_op("fp8_distopt::dequantize", mutates_args=())
def _dequantize(data: torch.Tensor, scale: torch.Tensor, fmt: str, dtype: torch.dtype) -> torch.Tensor:
    return select_kernels("auto", data.device).dequantize(data.contiguous(), scale, FORMATS[fmt], dtype)


@_dequantize.register_fake
def _dequantized_shape(data: torch.Tensor, scale: torch.Tensor, fmt: str, dtype: torch.dtype) -> torch.Tensor:
    return data.new_empty(data.shape, dtype=dtype)
