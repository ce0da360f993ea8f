"""Kernels that cast whole tensors to and from FP8."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from fp8_distopt.kernels.cpu import codec
from fp8_distopt.kernels.cpu.runtime import inline, kernel, scratch, use_widest_vectors
from fp8_distopt.layout import CHUNK

Array = np.ndarray
_RUN = 4096


@kernel()
def quantize(
    values: Array, codes: Array, scale: Array, delayed: np.float32, amax_bits: Array, fmt: codec.Description
) -> None:
    """Quantize a flat array with the scale `delayed`, or by its amax if that is 0. Update `amax_bits`."""
    runs = (values.size + _RUN - 1) // _RUN
    run_amax = np.zeros(runs, np.uint32)
    if delayed == 0:
        for run in prange(runs):
            use_widest_vectors()
            run_amax[run] = codec.amax_bits(values, run * _RUN, min(_RUN, values.size - np.int64(run) * _RUN))
        scale[0] = codec.scale_from_amax(_largest(run_amax), fmt)
    else:
        scale[0] = delayed
    multiplier = np.float32(1) / scale[0]
    for run in prange(runs):
        use_widest_vectors()
        part, out, amax = values[run * _RUN : (run + 1) * _RUN], codes[run * _RUN :], np.uint32(0)
        for i in range(part.size):
            out[i] = codec.encode_fp8(part[i] * multiplier + part[i] * np.float32(0), fmt)
            amax = max(amax, codec.magnitude_bits(part[i]))
        run_amax[run] = amax
    amax_bits[0] = max(amax_bits[0], _largest(run_amax))


@inline
def _largest(bits: Array) -> np.uint32:
    amax = np.uint32(0)
    for i in range(bits.size):
        amax = max(amax, bits[i])
    return amax


@kernel()
def dequantize(codes: Array, values: Array, scale: np.float32, fmt: codec.Description) -> None:
    for i in prange(codes.size):
        use_widest_vectors()
        values[i] = codec.decode_fp8(codes[i], fmt) * scale


@inline
def _work_item(number: Any, shape: tuple[int, ...], height: int) -> tuple[Any, ...]:
    """Return the top, bottom, left and width of a unit of work, one block high and one chunk wide."""
    band, column = divmod(np.int64(number), (shape[1] + CHUNK - 1) // CHUNK)
    top, left = band * height, column * CHUNK
    return top, min(top + height, shape[0]), left, min(CHUNK, shape[1] - left)


@inline
def _patches(shape: tuple[int, ...], height: int) -> int:
    return (shape[0] + height - 1) // height * ((shape[1] + CHUNK - 1) // CHUNK)


@inline
def _quantize_patch(number: Any, values: Array, codes: Array, scales: Array, block: Any, fmt: Any) -> None:
    top, bottom, left, width = _work_item(number, values.shape, block[0])
    amaxes, multipliers = scratch(np.float32(0)), scratch(np.float32(0))
    for i in range(width):
        amaxes[i] = values[top, np.uint64(left + i)]
    for row in range(top + 1, bottom):
        for i in range(width):
            bits = max(
                codec.magnitude_bits(amaxes[i]), codec.magnitude_bits(values[row, np.uint64(left + i)])
            )
            amaxes[i] = codec.from_bits(bits)
    band, first = top // block[0], left // block[1]
    for part, start in enumerate(range(0, width, block[1])):
        count = min(block[1], width - start)
        scale = codec.scale_from_amax(codec.amax_bits(amaxes, start, count), fmt)
        codec.write_scale(scales, (band, first + part), scale)
        for i in range(count):
            multipliers[start + i] = np.float32(1) / scale
    for row in range(top, bottom):
        for i in range(width):
            at = (row, np.uint64(left + i))
            codes[at] = codec.encode_fp8(values[at] * multipliers[i], fmt)


@kernel()
def quantize_blocks(
    values: Array, codes: Array, scales: Array, block: tuple[int, int], fmt: codec.Description
) -> None:
    for number in prange(_patches(values.shape, block[0])):
        use_widest_vectors()
        _quantize_patch(number, values, codes, scales, block, fmt)


@inline
def _dequantize_patch(number: Any, codes: Array, scales: Array, values: Array, block: Any, fmt: Any) -> None:
    top, bottom, left, width = _work_item(number, codes.shape, block[0])
    factors, band, first = scratch(np.float32(0)), top // block[0], left // block[1]
    for part, start in enumerate(range(0, width, block[1])):
        scale = codec.read_scale(scales, (band, first + part))
        for i in range(block[1]):
            factors[start + i] = scale
    for row in range(top, bottom):
        for i in range(width):
            at = (row, np.uint64(left + i))
            values[at] = codec.decode_fp8(codes[at], fmt) * factors[i]


@kernel()
def dequantize_blocks(
    codes: Array, scales: Array, values: Array, block: tuple[int, int], fmt: codec.Description
) -> None:
    for number in prange(_patches(codes.shape, block[0])):
        use_widest_vectors()
        _dequantize_patch(number, codes, scales, values, block, fmt)
