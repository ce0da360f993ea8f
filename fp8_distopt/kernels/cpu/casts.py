"""The loops that cast whole flat tensors to and from FP8."""

from __future__ import annotations

import numpy as np
from numba import prange

from fp8_distopt.kernels.cpu import codec
from fp8_distopt.kernels.cpu.runtime import inline, kernel, use_widest_vectors
from fp8_distopt.recipes import CARRY_ABOVE_TOP_MANTISSA, FP32_INF_BITS, FP32_MANTISSA_BITS

_RUN = 4096


@inline
def _scale_from_amax(bits: np.uint32, max_exponent: int) -> np.float32:
    if bits == 0:
        return np.float32(1)
    if bits >= FP32_INF_BITS:
        return np.float32(np.nan)
    exponent = ((np.int64(bits) + CARRY_ABOVE_TOP_MANTISSA) >> FP32_MANTISSA_BITS) - max_exponent
    return codec.from_bits(np.uint32(max(int(exponent), 1) << FP32_MANTISSA_BITS))


@kernel()
def quantize(
    values: np.ndarray, codes: np.ndarray, scale: np.ndarray, fmt: codec.Description, max_exponent: int
) -> None:
    run_amax = np.empty((values.size + _RUN - 1) // _RUN, np.uint32)
    for run in prange(run_amax.size):
        use_widest_vectors()
        part = values[run * _RUN : (run + 1) * _RUN]
        top = np.uint32(0)
        for i in range(part.size):
            top = max(top, codec.magnitude_bits(part[i]))
        run_amax[run] = top
    amax_bits = np.uint32(0)
    for run in range(run_amax.size):
        amax_bits = max(amax_bits, run_amax[run])
    scale[0] = _scale_from_amax(amax_bits, max_exponent)
    multiplier = np.float32(1) / scale[0]
    for i in prange(values.size):
        use_widest_vectors()
        codes[i] = codec.encode_fp8(values[i] * multiplier, fmt)


@kernel()
def dequantize(codes: np.ndarray, values: np.ndarray, scale: np.float32, fmt: codec.Description) -> None:
    for i in prange(codes.size):
        use_widest_vectors()
        values[i] = codec.decode_fp8(codes[i], fmt) * scale
