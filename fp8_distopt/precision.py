"""How gradients and optimizer state are stored."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fp8_distopt.errors import ConfigError


@dataclass(frozen=True)
class Precision:
    """The storage formats of gradients, masters and moments."""

    def state_dtype(self, param_dtype: torch.dtype) -> torch.dtype:
        """FP32, except that FP64 parameters lose no bits."""
        return torch.float64 if param_dtype == torch.float64 else torch.float32


PRESETS = {"full": Precision()}


def resolve_precision(precision: str | Precision) -> Precision:
    if isinstance(precision, Precision):
        return precision
    if isinstance(precision, str) and precision in PRESETS:
        return PRESETS[precision]
    raise ConfigError(f"Unknown precision {precision!r}. Choose from: {', '.join(PRESETS)}.")
