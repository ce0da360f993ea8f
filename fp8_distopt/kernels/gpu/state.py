"""Encodes and decodes masters and moments in the formats that `kernels/formats.py` defines."""

import triton
import triton.language as tl

from fp8_distopt import recipes
from fp8_distopt.kernels import formats
from fp8_distopt.kernels.gpu.chunks import chunk_amax, round_to_bf16, uniform
from fp8_distopt.kernels.gpu.codec import invert, magnitude_bits, power_of_two_scale, widen

_INF = tl.constexpr(recipes.FP32_INF_BITS)
_INT16_MAX_EXPONENT = tl.constexpr(formats.INT16_MAX_EXPONENT)
_INT16_CARRY = tl.constexpr(formats.INT16_CARRY)
_INT8_MAX = tl.constexpr(float(formats.INT8_MAX_CODE))
_UINT8_MAX = tl.constexpr(float(formats.UINT8_MAX_CODE))
_SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_SCALE)


@triton.jit
def load_moment(values: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> tl.tensor:
    stored = tl.load(values, mask=mask, other=0)
    value = widen(stored)
    if stored.dtype == tl.int8:
        value = value * tl.abs(value) * tl.load(scale, mask=mask, other=0.0)
    if stored.dtype == tl.uint8:
        value = _fourth_power(value) * tl.load(scale, mask=mask, other=0.0)
    return value


@triton.jit
def store_moment(
    values: tl.tensor, scale_out: tl.tensor, value: tl.tensor, noise: tl.tensor, mask: tl.tensor
) -> None:
    """An approximate sqrt suffices: where it is off by one, both candidates round to the same code."""
    STORED: tl.constexpr = values.dtype.element_ty
    if tl.int16 == STORED:
        stored = round_to_bf16(value, noise)
    elif tl.int8 == STORED:
        scaled = _normalize(value, scale_out, mask, 1 / _INT8_MAX**2)
        low = tl.minimum(tl.floor(tl.sqrt(scaled)), _INT8_MAX - 1)
        code = tl.where(scaled - low * low > uniform(noise) * (low + low + 1), low + 1, low)
        stored = tl.where(value < 0, -code, code).to(tl.int8)
    elif tl.uint8 == STORED:
        scaled = _normalize(value, scale_out, mask, 1 / _UINT8_MAX**4)
        low = tl.minimum(tl.floor(tl.sqrt(tl.sqrt(scaled))), _UINT8_MAX - 1)
        below, above = _fourth_power(low), _fourth_power(low + 1)
        code = tl.where(scaled - below > uniform(noise) * (above - below), low + 1, low)
        stored = tl.where(value > 0, tl.maximum(code, 1.0), 0.0).to(tl.uint8)
    else:
        stored = value
    tl.store(values, stored, mask=mask)


@triton.jit
def store_scaled_master(
    values: tl.tensor, scale_out: tl.tensor, value: tl.tensor, noise: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Store int16 codes and their scale, and return the rounded master."""
    scale = power_of_two_scale(chunk_amax(value), _INT16_MAX_EXPONENT, _INT16_CARRY)
    scaled = value * invert(scale)
    low = tl.floor(scaled)
    code = tl.where(scaled - low > uniform(noise), low + 1, low).to(tl.int16)
    tl.store(values, code, mask=mask)
    tl.store(scale_out, scale, mask=mask)
    return code.to(tl.float32) * scale


@triton.jit
def join(weight: tl.tensor, remainder: tl.tensor) -> tl.tensor:
    high, low = weight.to(tl.int32), remainder.to(tl.int32)
    bits = (high << 16) + tl.where((high & 0x7FFF) == 0, tl.maximum(low, 0), low)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def split(new: tl.tensor, old: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Equivalent to the reference's `nudge_ties` followed by its `split`."""
    bits = new.to(tl.int32, bitcast=True)
    bits = tl.where(((bits & 0x1FFFF) == 0x8000) & (new != old), bits - 1, bits)
    bits = tl.where(magnitude_bits(new) > _INF, 0x7FC00000, bits)
    return ((bits + 0x8000) >> 16).to(tl.int16), bits.to(tl.int16)


@triton.jit
def _normalize(value: tl.tensor, scale_out: tl.tensor, mask: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    amax = chunk_amax(value).to(tl.float32, bitcast=True)
    scale = tl.maximum(amax * FACTOR, tl.full((), _SMALLEST_SCALE, tl.float32))
    tl.store(scale_out, scale, mask=mask)
    return tl.abs(value) * tl.div_rn(1.0, scale)


@triton.jit
def _fourth_power(code: tl.tensor) -> tl.tensor:
    square = code * code
    return square * square
