"""The NVFP4 format, in plain torch. Nothing here reads a value on the host.

A *code* is an E2M1 number of four bits, and a byte holds two, the first in its low half. Each block of a
matrix has an E4M3 scale, and value = code * scale * amax / (6 * 448), with the amax of the whole matrix.
Each FP32 operation is in the order of Transformer Engine's kernels, so that every rounding is the same.
"""

from functools import cache

import torch

BLOCK = 16
_LARGEST_CODE, _LARGEST_SCALE, _LARGEST_FP32 = 6.0, 448.0, torch.finfo(torch.float32).max
_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_SIGN = 8


def block_scales(block_amax: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
    """Return the E4M3 scales of blocks, as bytes."""
    scales = block_amax * (_global_multiplier(amax) * (1 / _LARGEST_CODE))
    return scales.clamp_(max=_LARGEST_SCALE).to(torch.float8_e4m3fn).view(torch.uint8)


def multipliers(scales: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
    """Return what the values of each block are multiplied by before `encode`."""
    divisors = _as_fp32(scales) * _global_multiplier(amax).reciprocal()
    return divisors.reciprocal_().clamp_(max=_LARGEST_FP32)


def units(scales: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
    """Return the value of the code 1.0 in each block."""
    return _as_fp32(scales) * amax * (1 / (_LARGEST_CODE * _LARGEST_SCALE))


def encode(scaled: torch.Tensor) -> torch.Tensor:
    """Round to the nearest codes, one to a byte. Ties go to the even code, and large values saturate."""
    codes = torch.bucketize(scaled.abs(), _tables(scaled.device)[0], out_int32=True).to(torch.uint8)
    return codes.add_(scaled < 0, alpha=_SIGN)


def decode(codes: torch.Tensor) -> torch.Tensor:
    """Return the FP32 numbers of codes that are one to a byte."""
    return _tables(codes.device)[1].index_select(0, codes.reshape(-1).int()).view(codes.shape)


def signs(values: torch.Tensor) -> torch.Tensor:
    """Return only the sign bits, packed. Unlike `encode`, it keeps the sign of -0."""
    return pack(values.signbit().to(torch.uint8) * _SIGN)


def is_zero(codes: torch.Tensor) -> torch.Tensor:
    return codes % _SIGN == 0


def pack(codes: torch.Tensor) -> torch.Tensor:
    return codes[..., ::2].add(codes[..., 1::2], alpha=16)


def unpack(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def transpose(packed: torch.Tensor) -> torch.Tensor:
    """Transpose a packed matrix. The result may have any strides."""
    even, odd = packed[::2].t(), packed[1::2].t()
    return torch.stack([(even & 15) | (odd << 4), (even >> 4) | (odd & 0xF0)], dim=1).flatten(0, 1)


def _global_multiplier(amax: torch.Tensor) -> torch.Tensor:
    # A Python number over a tensor would be a reciprocal and a product, which rounds twice.
    multiplier = (torch.full_like(amax, _LARGEST_CODE * _LARGEST_SCALE) / amax).clamp_(max=_LARGEST_FP32)
    return torch.where(multiplier == 0, 1.0, multiplier)


def _as_fp32(scales: torch.Tensor) -> torch.Tensor:
    return scales.view(torch.float8_e4m3fn).float()


@cache
def _tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the largest number that rounds to each code but the last, and the number of each code."""
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float32, device="cpu")
    limits = (magnitudes[:-1] + magnitudes[1:]) / 2
    limits[1::2] = limits[1::2].nextafter(magnitudes[0])
    return limits.to(device), torch.cat([magnitudes, -magnitudes]).to(device)
