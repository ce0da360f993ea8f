"""Counter-based noise for stochastic rounding, as int32. `kernels/formats.py` gives the formula."""

from __future__ import annotations

import torch

from fp8_distopt.kernels.formats import GOLDEN, MIX_FIRST, MIX_SECOND
from fp8_distopt.kernels.interface import RoundingSeed
from fp8_distopt.layout import CHUNK
from fp8_distopt.runtime.bits import bitcast, shift_right


def _mix(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ (shift_right(x, 16) & 0xFFFF)) * MIX_FIRST
    x = (x ^ (shift_right(x, 15) & 0x1FFFF)) * (MIX_SECOND - 2**32)
    return x ^ (shift_right(x, 16) & 0xFFFF)


def for_chunks(seed: RoundingSeed, stream: int = 0) -> torch.Tensor:
    param_ids, chunk_ids, steps, salt = seed
    seeds = _mix(
        _mix(_mix(steps.index_select(0, param_ids).int() + salt) + param_ids) + 3 * chunk_ids + stream
    )
    return seeds.unsqueeze(1) + torch.arange(CHUNK, dtype=torch.int32, device=chunk_ids.device) * GOLDEN


def uniform(noise: torch.Tensor) -> torch.Tensor:
    """Map the top 23 bits to a float in [0, 1)."""
    return bitcast((shift_right(noise, 9) & 0x7FFFFF) | 0x3F800000, torch.float32) - 1
