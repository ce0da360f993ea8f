"""Transformer Engine's rules for a weight's scale, which need not be a power of two."""

import math
from dataclasses import dataclass

import torch

from fp8_distopt.kernels.scales import scale_from_amax
from fp8_distopt.recipes import MX_BLOCK, BlockwiseScaling, Recipe

_LARGEST_MULTIPLIER = 2.0**126


@dataclass(frozen=True)
class TeScaling(Recipe):
    """How TE scales a weight. TE's layers scale their own inputs.

    Args:
        power_of_two: Otherwise the amax lands exactly on the format's largest value.
        least_amax: A smaller amax counts as this.
        delayed: TE's quantizer chooses the scale before each step, and is told the amax afterwards.
    """

    power_of_two: bool = True
    least_amax: float = 0.0
    delayed: bool = False

    @property
    def is_like_ours(self) -> bool:
        return self.power_of_two and not self.least_amax and not self.delayed


@dataclass(frozen=True)
class TeBlockwise(TeScaling):
    weight_block = BlockwiseScaling.weight_block


@dataclass(frozen=True)
class TeMXFP8(TeScaling):
    weight_block = MX_BLOCK


def te_scale(amax: torch.Tensor, max_exponent: int | torch.Tensor, fp8_max: torch.Tensor) -> torch.Tensor:
    """Return the scale that brings `amax` to `fp8_max`, or a power of two where `fp8_max` is 0."""
    exact = (fp8_max / amax).clamp(max=_LARGEST_MULTIPLIER).reciprocal()
    usable = (fp8_max > 0) & (amax > 0) & (amax < math.inf)
    return torch.where(usable, exact, scale_from_amax(amax, max_exponent))
