"""Encodes and decodes masters and moments in the formats that `kernels/formats.py` defines.

The update calls `stage` for each new value. FP32 and FP64 are stored at once. Other formats stay in a scratch
chunk until `commit`, because they need the chunk's amax or noise. BF16 is passed as uint16.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint32 as u32

from fp8_distopt.kernels import formats
from fp8_distopt.kernels.cpu import codec, lanes, noise
from fp8_distopt.kernels.cpu.lanes import LANES
from fp8_distopt.kernels.cpu.runtime import by_dtype, inline
from fp8_distopt.layout import CHUNK
from fp8_distopt.recipes import FP32_INF_BITS

Array = np.ndarray
Scratch = Any


@inline
def _fourth_power(code: f32) -> f32:
    square = code * code
    return square * square


scale_of = by_dtype(
    **dict.fromkeys(
        ("int16", "int8", "uint8"), inline(lambda _, scales, c, k: scales[c, k] if scales.size else f32(1))
    ),
    other=inline(lambda _, scales, c, k: f32(1)),
)
load = by_dtype(
    int16=inline(lambda array, at, scale: f32(array[at]) * scale),
    int8=inline(lambda array, at, scale: f32(array[at]) * abs(f32(array[at])) * scale),
    uint8=inline(lambda array, at, scale: _fourth_power(f32(array[at])) * scale),
    other=inline(lambda array, at, scale: codec.read(array, at)),
)


@inline
def _stage_in_place(array: Array, c: int, i: int, staged: Scratch, value: Any) -> None:
    array[c, i] = staged[i] = value


@inline
def _stage_in_scratch(array: Array, c: int, i: int, staged: Scratch, value: Any) -> None:
    staged[i] = value


stage = by_dtype(float32=_stage_in_place, float64=_stage_in_place, other=_stage_in_scratch)


@inline
def _commit_bf16(array: Array, scales: Array, c: int, staged: Scratch, seed: u32) -> None:
    for i in range(CHUNK):
        array[c, i] = noise.round_to_bf16(staged[i], noise.bits(seed, i))


@inline
def _commit_master(array: Array, scales: Array, c: int, staged: Scratch, seed: u32) -> None:
    """Store int16 codes, and leave the rounded master in `staged`."""
    scale = codec.power_of_two_scale(_amax_bits(staged), formats.INT16_MAX_EXPONENT, formats.INT16_CARRY)
    scales[c, formats.MASTER], multiplier = scale, f32(1) / scale
    for i in range(0, CHUNK, LANES):
        scaled = lanes.load(staged, i) * multiplier
        low = lanes.floor(scaled)
        code = lanes.to_int32(low) - (scaled - low > noise.uniform_lanes(seed, i))
        lanes.store(array, c * CHUNK + i, lanes.to_int16(code))
        lanes.store(staged, i, lanes.to_float(code) * scale)


@inline
def magnitude_bits(staged: Scratch, first: int) -> Any:
    """Like `codec.magnitude_bits`, for the lanes from `first` on."""
    return lanes.to_bits(lanes.magnitude(lanes.load(staged, first)))


@inline
def _amax_bits(staged: Scratch) -> u32:
    amax = lanes.full(i32(0))
    for i in range(0, CHUNK, LANES):
        amax = max(amax, magnitude_bits(staged, i))
    return u32(lanes.largest(amax))


@inline
def _multiplier(scales: Array, c: int, column: int, staged: Scratch, max_value: int) -> f32:
    amax = codec.from_bits(_amax_bits(staged))
    scales[c, column] = scale = max(amax * f32(1 / max_value), f32(formats.SMALLEST_SCALE))
    return f32(1) / scale


@inline
def _commit_exp_avg(array: Array, scales: Array, c: int, staged: Scratch, seed: u32) -> None:
    multiplier = _multiplier(scales, c, formats.EXP_AVG, staged, formats.INT8_MAX_CODE**2)
    for i in range(0, CHUNK, LANES):
        value = lanes.load(staged, i)
        scaled = lanes.magnitude(value) * multiplier
        code = min(lanes.to_int32(lanes.sqrt(scaled)), formats.INT8_MAX_CODE - 1)
        low = lanes.to_float(code)
        excess, gap = lanes.exact_multiply_add(low * -1, low, scaled), lanes.exact_multiply_add(low, 2, 1)
        code = code - (excess > noise.uniform_lanes(seed, i) * gap)
        is_negative = lanes.to_bits(value) < 0
        lanes.store(array, c * CHUNK + i, lanes.clamp_to_int8((code ^ is_negative) - is_negative))


@inline
def _commit_exp_avg_sq(array: Array, scales: Array, c: int, staged: Scratch, seed: u32) -> None:
    multiplier = _multiplier(scales, c, formats.EXP_AVG_SQ, staged, formats.UINT8_MAX_CODE**4)
    for i in range(0, CHUNK, LANES):
        value = lanes.load(staged, i)
        scaled = value * multiplier
        code = min(lanes.to_int32(lanes.sqrt(lanes.sqrt(scaled))), formats.UINT8_MAX_CODE - 1)
        low = lanes.to_float(code)
        below, above = _fourth_power(low), _fourth_power(low + 1)
        code = code - (scaled - below > noise.uniform_lanes(seed, i) * (above - below))
        lanes.store(array, c * CHUNK + i, lanes.clamp_to_uint8(max(code, min(lanes.to_bits(value), 1))))


commit = by_dtype(
    uint16=_commit_bf16,
    int16=_commit_master,
    int8=_commit_exp_avg,
    uint8=_commit_exp_avg_sq,
    other=inline(lambda array, scales, c, staged, seed: None),
)


@inline
def join(weight: np.uint16, remainder: np.int16) -> f32:
    low = max(i32(remainder), i32(0)) if u32(weight) & u32(0x7FFF) == 0 else i32(remainder)
    return codec.from_bits(u32(u32(u32(weight) << u32(16)) + u32(low)))


@inline
def split(new: f32, old: f32) -> tuple[np.uint16, np.int16]:
    """Equivalent to the reference's `nudge_ties` followed by its `split`."""
    bits = codec.to_bits(new)
    bits = u32(bits - u32(1)) if (u32(bits & u32(0x1FFFF)) == u32(0x8000)) & (new != old) else bits
    bits = u32(codec.QUIET_NAN_BITS) if codec.magnitude_bits(new) > u32(FP32_INF_BITS) else bits
    return np.uint16(u32(bits + u32(0x8000)) >> u32(16)), np.int16(bits)
