"""Integer arithmetic on tensors that is exact on every device.

torch_xla turns `>>` into a division that rounds toward zero, `<<` into a product, and `//` into a float
division. Its float maxima and clamps lose NaNs, and its `amax()` without dimensions reduces nothing.
"""

from __future__ import annotations

import torch

from fp8_distopt.runtime import devices, xla


def bitcast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.view(dtype)`, for reading only: on some devices it is a copy."""
    return xla.bitcast(tensor, dtype) if devices.is_traced(tensor.device) else tensor.view(dtype)


def shift_left(integers: torch.Tensor, places: int) -> torch.Tensor:
    return integers.bitwise_left_shift(_amount(integers, places))


def shift_right(integers: torch.Tensor, places: int) -> torch.Tensor:
    return integers.bitwise_right_shift(_amount(integers, places))


def _amount(integers: torch.Tensor, places: int) -> torch.Tensor | int:
    """On XLA a plain number would widen the integers to 64 bits."""
    return integers.new_full((), places) if devices.is_traced(integers.device) else places


def magnitude_bits(values: torch.Tensor) -> torch.Tensor:
    """Of FP32 values. Orders like the magnitude, with NaN on top."""
    return bitcast(values, torch.int32) & 0x7FFFFFFF


def largest_magnitude(
    values: torch.Tensor, dim: int | tuple[int, ...], keepdim: bool = False
) -> torch.Tensor:
    """Of FP32 values. A NaN wins."""
    return bitcast(magnitude_bits(values).amax(dim, keepdim), torch.float32)


def floor_divide(dividend: torch.Tensor, divisor: torch.Tensor | int) -> torch.Tensor:
    """The second division mends the first, where that kept only a float's digits."""
    quotient = dividend // divisor
    return quotient + (dividend - quotient * divisor) // divisor
