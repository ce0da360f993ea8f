"""Integer arithmetic on tensors that is exact on every device.

These helpers avoid faults of torch_xla. It lowers `>>` to a division that rounds toward zero, `<<` to a
product and `//` to a float division. Its float maxima and clamps drop NaNs, and `amax()` without dimensions
reduces nothing.
"""

from __future__ import annotations

import torch

from fp8_distopt.runtime import devices, xla
from fp8_distopt.runtime.torch_private import in_func_transform


def bitcast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `tensor.view(dtype)`. Do not write to the result: on XLA it is a copy."""
    if in_func_transform():
        return _bitcast_copy(tensor, dtype)
    return xla.bitcast(tensor, dtype) if devices.is_xla(tensor.device) else tensor.view(dtype)


# An operator of its own, because torch 2.9's vmap has no rule for `view(dtype)`, and XLA's is no operator.
@torch.library.custom_op("fp8_distopt::bitcast_copy", mutates_args=())
def _bitcast_copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return xla.bitcast(tensor, dtype) if devices.is_xla(tensor.device) else tensor.view(dtype).clone()


_bitcast_copy.register_fake(lambda tensor, dtype: tensor.view(dtype).clone())
_bitcast_copy.register_vmap(lambda _, dims, tensor, dtype: (_bitcast_copy(tensor, dtype), dims[0]))


def shift_left(integers: torch.Tensor, places: int) -> torch.Tensor:
    return integers.bitwise_left_shift(_shift_operand(integers, places))


def shift_right(integers: torch.Tensor, places: int) -> torch.Tensor:
    return integers.bitwise_right_shift(_shift_operand(integers, places))


def _shift_operand(integers: torch.Tensor, places: int) -> torch.Tensor | int:
    """Return the shift as an operand. On XLA a Python int would widen the result to 64 bits."""
    return integers.new_full((), places) if devices.is_xla(integers.device) else places


def magnitude_bits(values: torch.Tensor) -> torch.Tensor:
    """Return the bits of FP32 `abs(values)` as int32. They sort like the magnitudes, with NaN largest."""
    return bitcast(values, torch.int32) & 0x7FFFFFFF


def largest_magnitude(
    values: torch.Tensor, dim: int | tuple[int, ...], keepdim: bool = False
) -> torch.Tensor:
    """Return the amax of FP32 values along `dim`, propagating NaN."""
    return bitcast(magnitude_bits(values).amax(dim, keepdim), torch.float32)


def floor_divide(dividend: torch.Tensor, divisor: torch.Tensor | int) -> torch.Tensor:
    """Return `dividend // divisor`. The second division corrects a quotient computed in floating point."""
    quotient = dividend // divisor
    return quotient + (dividend - quotient * divisor) // divisor
