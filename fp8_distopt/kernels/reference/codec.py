"""FP8 to and from FP32, in integer arithmetic, because MPS has no float8 and XLA's cast rounds twice."""

from __future__ import annotations

import struct

import torch

from fp8_distopt.recipes import E5M2, FP32_BIAS, FP32_INF_BITS, FP32_MANTISSA_BITS, Fp8Format
from fp8_distopt.runtime.bits import bitcast, shift_left, shift_right

_NAN_CODE = 0x7F
_E5M2_INF_CODE = 0x7C


def encode(scaled: torch.Tensor, fmt: Fp8Format) -> torch.Tensor:
    """Cast to FP8 codes, rounding to nearest even. Both formats saturate, unlike with torch's casts."""
    dropped, rebias = FP32_MANTISSA_BITS - fmt.mantissa_bits, FP32_BIAS - fmt.bias
    bits = bitcast(scaled.float(), torch.int32)
    unclamped = bits & 0x7FFFFFFF
    magnitude = unclamped.clamp(max=_bits_of(fmt.max_value))
    below_half = (1 << dropped - 1) - 1 - (rebias << FP32_MANTISSA_BITS)
    normal = shift_right(magnitude + (shift_right(magnitude, dropped) & 1) + below_half, dropped)
    # Adding a number whose last bit is the format's smallest subnormal makes the hardware do the rounding.
    magic = _smallest_subnormal(fmt) * 2**FP32_MANTISSA_BITS
    subnormal = bitcast(bitcast(magnitude, torch.float32) + magic, torch.int32) - _bits_of(magic)
    code = torch.where(magnitude < (rebias + 1) << FP32_MANTISSA_BITS, subnormal, normal)
    sign = shift_right(bits, 24) & 0x80
    return (code.masked_fill(unclamped > FP32_INF_BITS, _NAN_CODE) | sign).to(torch.uint8)


def decode(codes: torch.Tensor, fmt: Fp8Format) -> torch.Tensor:
    """Return the FP32 values of FP8 codes."""
    dropped, rebias = FP32_MANTISSA_BITS - fmt.mantissa_bits, FP32_BIAS - fmt.bias
    byte = codes.int()
    code = byte & 0x7F
    shifted = shift_left(code, dropped)
    # Avoid FP32 subnormals, which accelerators flush to zero.
    subnormal = bitcast(code.float() * _smallest_subnormal(fmt), torch.int32)
    bits = torch.where(code < 1 << fmt.mantissa_bits, subnormal, shifted + (rebias << FP32_MANTISSA_BITS))
    bits = torch.where(code >= (_E5M2_INF_CODE if fmt == E5M2 else _NAN_CODE), shifted | FP32_INF_BITS, bits)
    return bitcast(bits | shift_left(byte & 0x80, 24), torch.float32)


def _smallest_subnormal(fmt: Fp8Format) -> float:
    return 2.0 ** (1 - fmt.bias - fmt.mantissa_bits)


def _bits_of(value: float) -> int:
    return struct.unpack("i", struct.pack("f", value))[0]
