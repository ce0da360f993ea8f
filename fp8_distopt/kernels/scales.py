"""Power-of-two scales: computing them from an amax, and converting to and from MXFP8's E8M0 bytes."""

import torch

from fp8_distopt.recipes import CARRY_ABOVE_TOP_MANTISSA, FP32_BIAS, FP32_INF_BITS, FP32_MANTISSA_BITS
from fp8_distopt.runtime.bits import bitcast, magnitude_bits, shift_left, shift_right


def scale_from_amax(
    amax: torch.Tensor, max_exponent: int | torch.Tensor, carry: int = CARRY_ABOVE_TOP_MANTISSA
) -> torch.Tensor:
    """Return the smallest power-of-two scale that brings the FP32 `amax` within a format's range.

    A zero amax gives 1. A non-finite amax gives NaN, because the saturating cast would hide an Inf.
    """
    bits = magnitude_bits(amax)
    exponent = shift_right(bits.clamp(max=FP32_INF_BITS) + carry, FP32_MANTISSA_BITS)
    scale = scale_values((exponent - max_exponent).clamp(1, 2 * FP32_BIAS))
    return torch.where(bits >= FP32_INF_BITS, torch.nan, torch.where(bits == 0, 1.0, scale))


def to_e8m0(scale: torch.Tensor) -> torch.Tensor:
    return shift_right(bitcast(scale, torch.int32), FP32_MANTISSA_BITS).to(torch.uint8)


def scale_values(scale: torch.Tensor) -> torch.Tensor:
    """Return the scales as FP32. E8M0's NaN becomes Inf, but every code under such a scale is NaN."""
    if scale.is_floating_point():
        return scale
    return bitcast(shift_left(scale.int(), FP32_MANTISSA_BITS), torch.float32)
