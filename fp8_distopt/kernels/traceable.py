"""The casts as custom operators, so that `torch.compile` calls the same kernels as eager code.

Left to Inductor, an FP8 cast would not compile for sm_80 and would round twice on sm_89. The operators write
to none of their arguments: under delayed scaling the amax is an extra output.
"""

from __future__ import annotations

import torch

from fp8_distopt.kernels import select_kernels
from fp8_distopt.kernels.interface import DelayedScaleState, Quantized
from fp8_distopt.kernels.scales import scale_from_amax
from fp8_distopt.recipes import FORMATS, Block, Fp8Format
from fp8_distopt.runtime.torch_private import is_exporting

Tensor = torch.Tensor


def quantize(
    x: Tensor,
    fmt: Fp8Format,
    *,
    data: bool,
    transposed: bool,
    block: Block | None = None,
    delay: DelayedScaleState | None = None,
) -> Quantized:
    scale = None if delay is None else delay.scale
    if delay is None and block is None:
        scale = _traced_scale(x, fmt)
    results = _quantize(x, fmt.name, data, transposed, list(block or ()), scale, delay is not None)
    if delay is not None:
        *results, amax_bits = results
        if delay.amax_bits is not None:
            delay.amax_bits.clamp_(min=amax_bits)
    if block is None:
        rows, columns = (results[0], results[-1]), (results[-2], results[-1])
    else:
        rows, columns = (results[0], results[1]), (results[-2], results[-1])
    return Quantized(*(rows if data else (None, None)), *(columns if transposed else (None, None)))


def dequantize(
    data: Tensor, scale: Tensor, fmt: Fp8Format, dtype: torch.dtype, block: Block | None = None
) -> Tensor:
    return _dequantize(data, scale, fmt.name, dtype, list(block or ()))


def _traced_scale(x: Tensor, fmt: Fp8Format) -> Tensor | None:
    """Inductor fuses this amax into the kernel that writes `x`, which saves the cast a read."""
    if not torch.compiler.is_dynamo_compiling() or is_exporting() or not x.numel():
        return None
    return scale_from_amax(x.detach().abs().amax().float().view(1), fmt.max_exponent)


def _block(sizes: list[int]) -> Block | None:
    return Block(*sizes) if sizes else None


def _outputs(cast: Quantized, amax_bits: Tensor | None) -> list[Tensor]:
    """List the tensors that exist, with a shared scale once: an operator may not return a tensor twice."""
    cast = cast._replace(scale=None) if cast.scale is cast.transposed_scale else cast
    return [tensor for tensor in (*cast, amax_bits) if tensor is not None]


@torch.library.custom_op("fp8_distopt::quantize", mutates_args=())
def _quantize(
    x: Tensor,
    fmt: str,
    data: bool,
    transposed: bool,
    block: list[int],
    delayed_scale: Tensor | None,
    records: bool = True,
) -> list[Tensor]:
    amax_bits = x.new_zeros(1, dtype=torch.int32) if records and delayed_scale is not None else None
    delay = None if delayed_scale is None else DelayedScaleState(delayed_scale, amax_bits)
    cast = select_kernels("auto", x.device).quantize(
        x, FORMATS[fmt], data=data, transposed=transposed, block=_block(block), delay=delay
    )
    return _outputs(cast, amax_bits)


@_quantize.register_fake
def _quantize_fake(
    x: Tensor,
    fmt: str,
    data: bool,
    transposed: bool,
    block: list[int],
    delayed_scale: Tensor | None,
    records: bool = True,
) -> list[Tensor]:
    amax_bits = x.new_empty(1, dtype=torch.int32) if records and delayed_scale is not None else None
    return _outputs(Quantized.empty(x, _block(block), data, transposed), amax_bits)


@torch.library.custom_op("fp8_distopt::dequantize", mutates_args=())
def _dequantize(data: Tensor, scale: Tensor, fmt: str, dtype: torch.dtype, block: list[int]) -> Tensor:
    kernels = select_kernels("auto", data.device)
    return kernels.dequantize(data.contiguous(), scale, FORMATS[fmt], dtype, _block(block))


@_dequantize.register_fake
def _dequantize_fake(data: Tensor, scale: Tensor, fmt: str, dtype: torch.dtype, block: list[int]) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)
