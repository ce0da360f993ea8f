"""Casts between FP32 and the narrow formats, for use inside Triton kernels.

Before Hopper they round in integer arithmetic. Triton's own FP8 cast does not compile for sm_80 and rounds
twice on sm_89. In the interpreter, both its FP8 and its BF16 cast round incorrectly.
"""

import triton
import triton.language as tl

from fp8_distopt import recipes

_INF = tl.constexpr(recipes.FP32_INF_BITS)
_QUIET_NAN = tl.constexpr(0x7FC00000)
_CARRY = tl.constexpr(recipes.CARRY_ABOVE_TOP_MANTISSA)

# Triton's own cast leaves its bytes in pairs. If a pair is both stored whole and split for a transpose,
# ptxas 12.8 gives the transpose an undefined register. Here each pair has one use.
_FOUR_CASTS = """{
    .reg .b16 low, high;
    cvt.rn.satfinite.FORMATx2.f32 low, $2, $1;
    cvt.rn.satfinite.FORMATx2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}"""
_TO_E4M3 = tl.constexpr(_FOUR_CASTS.replace("FORMAT", "e4m3"))
_TO_E5M2 = tl.constexpr(_FOUR_CASTS.replace("FORMAT", "e5m2"))


@triton.jit
def magnitude_bits(value: tl.tensor) -> tl.tensor:
    """Return the bits of `abs(value)`. They sort like the magnitudes, with NaN largest."""
    return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_from_amax(bits: tl.tensor, E4M3: tl.constexpr) -> tl.tensor:
    return power_of_two_scale(bits, 8 if E4M3 else 15, _CARRY)


@triton.jit
def power_of_two_scale(bits: tl.tensor, MAX_EXPONENT: tl.constexpr, CARRY: tl.constexpr) -> tl.tensor:
    exponent = ((tl.minimum(bits, _INF) + CARRY) >> 23) - MAX_EXPONENT
    scale = tl.where(bits == 0, 0x3F800000, tl.maximum(exponent, 1) << 23)
    return tl.where(bits >= _INF, _QUIET_NAN, scale).to(tl.float32, bitcast=True)


@triton.jit
def invert(scale: tl.tensor) -> tl.tensor:
    """Return the exact reciprocal of a power of two below 2^127. NaN stays NaN."""
    bits = scale.to(tl.int32, bitcast=True)
    return tl.where(bits >= _INF, _QUIET_NAN, 0x7F000000 - bits).to(tl.float32, bitcast=True)


@triton.jit
def load_scale(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    scale = tl.load(pointer, mask=mask, other=0)
    if scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def store_scale(pointer: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    if pointer.dtype.element_ty == tl.uint8:
        scale = (scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    tl.store(pointer, scale, mask=mask)


@triton.jit
def encode_fp8(value: tl.tensor, E4M3: tl.constexpr, HARDWARE: tl.constexpr) -> tl.tensor:
    if HARDWARE:
        code = tl.inline_asm_elementwise(
            _TO_E4M3 if E4M3 else _TO_E5M2, "=r,f,f,f,f", [value], tl.uint8, True, 4
        )
    else:
        code = _encode(value, 20, 120, 0x43E00000) if E4M3 else _encode(value, 21, 112, 0x47600000)
    return code


@triton.jit
def _encode(value: tl.tensor, DROPPED: tl.constexpr, REBIAS: tl.constexpr, MAX: tl.constexpr) -> tl.tensor:
    bits = magnitude_bits(value)
    clamped = tl.minimum(bits, MAX)
    odd = (clamped >> DROPPED) & 1
    normal = (clamped + odd + ((1 << (DROPPED - 1)) - 1 - (REBIAS << 23))) >> DROPPED
    # Adding a number whose last bit is the format's smallest subnormal makes the FPU do the rounding.
    biased = clamped.to(tl.float32, bitcast=True) + 2.0 ** (REBIAS + DROPPED + 1 - 127)
    subnormal = biased.to(tl.int32, bitcast=True) - ((REBIAS + DROPPED + 1) << 23)
    code = tl.where(bits > _INF, 0x7F, tl.where(clamped < ((REBIAS + 1) << 23), subnormal, normal))
    return (code | ((value.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def decode_fp8(byte: tl.tensor, E4M3: tl.constexpr) -> tl.tensor:
    code = byte.to(tl.int32)
    if E4M3:
        # Shifted into an FP16, subnormals included, the code reads as 1/256 of its value.
        half = (((code & 0x80) << 8) | ((code & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        value = tl.where((code & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    else:
        value = (code << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return value


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """Convert to FP32, but keep FP64. An int16 holds the bits of a BF16."""
    if value.dtype == tl.int16:
        wide = (value.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif value.dtype == tl.float64:
        wide = value
    else:
        wide = value.to(tl.float32)
    return wide


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert FP32 to DTYPE, where int16 means the bits of a BF16."""
    if tl.int16 == DTYPE:
        bits = value.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = tl.where(magnitude_bits(value) > _INF, 0x7FC0, rounded).to(tl.int16)
    else:
        result = value.to(DTYPE)
    return result
