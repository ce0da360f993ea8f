"""Encodes and decodes masters and optimizer state in the formats that `kernels/formats.py` defines."""

from __future__ import annotations

import torch

from fp8_distopt.kernels import formats
from fp8_distopt.kernels.interface import Shard
from fp8_distopt.kernels.reference.noise import uniform
from fp8_distopt.kernels.scales import scale_from_amax
from fp8_distopt.precision import Format
from fp8_distopt.runtime.bits import bitcast, largest_magnitude, shift_left, shift_right

Tensor = torch.Tensor
_BF16_NAN = 0x7FC0


def decode(shard: Shard, chunks: slice = slice(None)) -> list[Tensor]:
    """Return the master and each state slot of some chunks. A result may be the stored tensor itself."""
    weight, scales, *stored = (
        tensor.narrow(0, *_extent(chunks, len(tensor)))
        for tensor in (shard.weight, shard.state_scales, shard.master, *shard.state)
    )
    master, *state = (
        decode_scaled(fmt, values, scales.narrow(1, column, 1)) if fmt.scaled else values
        for column, (fmt, values) in enumerate(
            zip((shard.formats.master, *shard.formats.state), stored, strict=True)
        )
    )
    if shard.formats.master is Format.REMAINDER:
        master = join(weight, master)
    elif shard.formats.has_16_bit_copy:
        master = apply_user_writes(master, weight)
    return [master, *(values.to(master.dtype) for values in state)]


def decode_scaled(fmt: Format, codes: Tensor, scales: Tensor) -> Tensor:
    values = codes.float()
    if fmt is Format.SCALED_INT8:
        values = values * values.abs()
    elif fmt is Format.SCALED_UINT8:
        values = _fourth_power(values)
    return values * scales


def encode_scaled(fmt: Format, values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Round chunks stochastically. Return their codes, and their scales [chunks, 1]."""
    if fmt is Format.SCALED_INT16:
        return encode_master(values, noise)
    return (_encode_int8 if fmt is Format.SCALED_INT8 else _encode_uint8)(values, noise)


def apply_user_writes(master: Tensor, weight: Tensor) -> Tensor:
    """Return the master, or the 16-bit weight wherever that no longer equals the master's cast."""
    # Compare bits, because XLA drops a rounding whose result is only compared.
    cast, seen = (bitcast(tensor, torch.int16).int() for tensor in (master.to(weight.dtype), weight))
    return torch.where((cast == seen) | (((cast | seen) & 0x7FFF) == 0), master, weight.float())


def _extent(chunks: slice, length: int) -> tuple[int, int]:
    start, stop, _ = chunks.indices(length)
    return start, stop - start


def round_to_bf16(values: Tensor, noise: Tensor) -> Tensor:
    rounded = shift_right(bitcast(values, torch.int32) + (shift_right(noise, 16) & 0xFFFF), 16)
    return bitcast(torch.where(values.isnan(), _BF16_NAN, rounded).to(torch.int16), torch.bfloat16)


def encode_master(values: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the int16 codes of chunks, and their scales [chunks, 1]. Without noise, round to nearest."""
    amax = largest_magnitude(values, 1, keepdim=True)
    scale = scale_from_amax(amax, formats.INT16_MAX_EXPONENT, formats.INT16_CARRY)
    scaled = values * scale.reciprocal()
    low = scaled.floor()
    return (low + (scaled - low > (0.5 if noise is None else uniform(noise)))).to(torch.int16), scale


def _encode_int8(values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    scaled, scale = _normalize(values, formats.INT8_MAX_CODE**2)
    low = scaled.sqrt().floor().clamp(max=formats.INT8_MAX_CODE - 1)
    code = low + (scaled - low * low > uniform(noise) * (low + low + 1))
    return torch.where(values < 0, -code, code).to(torch.int8), scale


def _encode_uint8(values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    scaled, scale = _normalize(values, formats.UINT8_MAX_CODE**4)
    low = scaled.sqrt().sqrt().floor().clamp(max=formats.UINT8_MAX_CODE - 1)
    below, above = _fourth_power(low), _fourth_power(low + 1)
    code = low + (scaled - below > uniform(noise) * (above - below))
    return torch.where(values > 0, code.clamp(min=1), 0).to(torch.uint8), scale


def _normalize(values: Tensor, max_value: int) -> tuple[Tensor, Tensor]:
    scale = largest_magnitude(values, 1, keepdim=True) * (1 / max_value)
    scale = torch.where(scale < formats.SMALLEST_SCALE, formats.SMALLEST_SCALE, scale)
    return values.abs() * scale.reciprocal(), scale


def _fourth_power(code: Tensor) -> Tensor:
    square = code * code
    return square * square


def split(master: Tensor) -> tuple[Tensor, Tensor]:
    """Split FP32 into the nearest BF16 and an int16 remainder. Ties round away from zero, to fit 16 bits."""
    bits = torch.where(master.isnan(), _BF16_NAN << 16, bitcast(master, torch.int32))
    return bitcast(shift_right(bits + 0x8000, 16).to(torch.int16), torch.bfloat16), bits.to(torch.int16)


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    high, low = bitcast(weight, torch.int16).int(), remainder.int()
    # If the user zeroed the weight, a stale negative remainder would borrow from the sign bit.
    low = torch.where((high & 0x7FFF) == 0, low.clamp(min=0), low)
    return bitcast(shift_left(high, 16) + low, torch.float32)


def nudge_ties(new: Tensor, old: Tensor | None = None) -> Tensor:
    """Move changed values one ulp off the ties that torch rounds down, so that `split` matches its cast."""
    bits = bitcast(new, torch.int32)
    on_tie = (bits & 0x1FFFF) == 0x8000
    return bitcast(bits - (on_tie if old is None else on_tie & (new != old)).int(), torch.float32)
