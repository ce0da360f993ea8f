"""FP8 formats and the rules that choose their scales. A value is its code times its scale."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fp8_distopt.errors import ConfigError

FP32_MANTISSA_BITS = 23
FP32_BIAS = 127
FP32_INF_BITS = 0x7F800000
# Both formats end at 1.75 times a power of two. This carries into the exponent just above 1.75.
CARRY_ABOVE_TOP_MANTISSA = 0x1FFFFF


@dataclass(frozen=True)
class Fp8Format:
    """One of the two OCP 8-bit floating-point formats."""

    name: str
    mantissa_bits: int
    bias: int
    max_exponent: int

    @property
    def max_value(self) -> float:
        return 1.75 * 2.0**self.max_exponent

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.name == "e4m3" else torch.float8_e5m2


E4M3 = Fp8Format("e4m3", mantissa_bits=3, bias=7, max_exponent=8)
E5M2 = Fp8Format("e5m2", mantissa_bits=2, bias=15, max_exponent=15)
FORMATS = {fmt.name: fmt for fmt in (E4M3, E5M2)}


@dataclass(frozen=True)
class CurrentScaling:
    """One power-of-two scale per tensor, from the tensor's present largest magnitude."""

    weight: Fp8Format = E4M3
    activation: Fp8Format = E4M3
    gradient: Fp8Format = E5M2

    def __post_init__(self) -> None:
        for role in ("weight", "activation", "gradient"):
            if getattr(self, role) not in (E4M3, E5M2):
                raise ConfigError(
                    f"{role}={getattr(self, role)!r} is not an FP8 format. "
                    "Use fp8_distopt.E4M3 or fp8_distopt.E5M2."
                )


Recipe = CurrentScaling
RECIPES = {"current": CurrentScaling()}


def resolve_recipe(recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str) and recipe in RECIPES:
        return RECIPES[recipe]
    raise ConfigError(f"Unknown recipe {recipe!r}. Choose from: {', '.join(RECIPES)}.")


def scale_from_amax(amax: torch.Tensor, max_exponent: int | torch.Tensor) -> torch.Tensor:
    """The smallest power of two that brings the FP32 `amax` within a format's range.

    Zero gets 1. A non-finite amax gets NaN, which survives the saturating cast that would hide an Inf.
    """
    bits = amax.view(torch.int32) & 0x7FFFFFFF
    exponent = (bits.clamp(max=FP32_INF_BITS) + CARRY_ABOVE_TOP_MANTISSA) >> FP32_MANTISSA_BITS
    scale = ((exponent - max_exponent).clamp(min=1) << FP32_MANTISSA_BITS).view(torch.float32)
    return torch.where(bits >= FP32_INF_BITS, torch.nan, torch.where(bits == 0, 1.0, scale))
