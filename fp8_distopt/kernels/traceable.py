"""The casts as custom operators, so that `torch.compile` calls the same kernels as eager code.

Left to Inductor, an FP8 cast would not compile for sm_80 and would round twice on sm_89.
"""

from __future__ import annotations

import torch

from fp8_distopt.kernels import select_kernels
from fp8_distopt.kernels.interface import Delay, Quantized
from fp8_distopt.recipes import FORMATS, Block, Fp8Format

Tensor = torch.Tensor


def quantize(
    x: Tensor,
    fmt: Fp8Format,
    *,
    data: bool,
    transposed: bool,
    block: Block | None = None,
    delay: Delay | None = None,
) -> Quantized:
    delayed, amax_bits = (None, None) if delay is None else delay
    results = _quantize(x, fmt.name, data, transposed, _sizes(block), delayed, amax_bits)
    if block is None:
        rows, columns = (results[0], results[-1]), (results[-2], results[-1])
    else:
        rows, columns = (results[0], results[1]), (results[-2], results[-1])
    return Quantized(*(rows if data else (None, None)), *(columns if transposed else (None, None)))


def dequantize(
    data: Tensor, scale: Tensor, fmt: Fp8Format, dtype: torch.dtype, block: Block | None = None
) -> Tensor:
    return _dequantize(data, scale, fmt.name, dtype, _sizes(block))


def _sizes(block: Block | None) -> list[int] | None:
    return None if block is None else [block.rows, block.columns]


def _block(sizes: list[int] | None) -> Block | None:
    return Block(*sizes) if sizes else None


def _distinct(cast: Quantized) -> list[Tensor]:
    """An operator may not return one tensor twice."""
    shared = cast.scale is cast.transposed_scale
    return [tensor for tensor in cast._replace(scale=None if shared else cast.scale) if tensor is not None]


# It raises `amax_bits` without saying so, since a compiled backward may not change its inputs. No compiled
# code reads that tensor, and a maximum is the same in any order and however often it is taken.
@torch.library.custom_op("fp8_distopt::quantize", mutates_args=())
def _quantize(
    x: Tensor,
    fmt: str,
    data: bool,
    transposed: bool,
    block: list[int] | None,
    delayed: Tensor | None,
    amax_bits: Tensor | None,
) -> list[Tensor]:
    kernels, delay = select_kernels("auto", x.device), None if delayed is None else Delay(delayed, amax_bits)
    return _distinct(
        kernels.quantize(x, FORMATS[fmt], data=data, transposed=transposed, block=_block(block), delay=delay)
    )


@_quantize.register_fake
def _quantized_shapes(
    x: Tensor,
    fmt: str,
    data: bool,
    transposed: bool,
    block: list[int] | None,
    delayed: Tensor | None,
    amax_bits: Tensor | None,
) -> list[Tensor]:
    return _distinct(Quantized.empty(x, _block(block), data, transposed))


@torch.library.custom_op("fp8_distopt::dequantize", mutates_args=())
def _dequantize(data: Tensor, scale: Tensor, fmt: str, dtype: torch.dtype, block: list[int] | None) -> Tensor:
    kernels = select_kernels("auto", data.device)
    return kernels.dequantize(data.contiguous(), scale, FORMATS[fmt], dtype, _block(block))


@_dequantize.register_fake
def _dequantized_shape(
    data: Tensor, scale: Tensor, fmt: str, dtype: torch.dtype, block: list[int] | None
) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)
