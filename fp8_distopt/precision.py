"""How gradients and optimizer state are stored and sent."""

from __future__ import annotations

from dataclasses import dataclass, fields

import torch

from fp8_distopt.errors import ConfigError

_CHOICES = {
    "grad": ("fp32", "bf16"),
    "wire": ("fp32", "bf16", "fp8"),
    "master": ("fp32", "remainder", "int16"),
    "exp_avg": ("fp32", "bf16", "int8"),
    "exp_avg_sq": ("fp32", "bf16", "int8"),
}
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8, "fp8": torch.uint8}


@dataclass(frozen=True)
class Formats:
    """What a `Precision` comes to for weights of one dtype. The kernels tell formats by these dtypes."""

    grad: torch.dtype
    wire: torch.dtype  # uint8 is E4M3
    master: torch.dtype  # int16 is a remainder under a BF16 weight, and scaled under an FP8 one
    exp_avg: torch.dtype
    exp_avg_sq: torch.dtype

    @property
    def arithmetic(self) -> torch.dtype:
        return torch.float64 if self.master == torch.float64 else torch.float32


@dataclass(frozen=True)
class Precision:
    """The formats of gradients, masters and moments. All arithmetic is in FP32.

    Args:
        grad: Gradients as held: "fp32" or "bf16".
        wire: Gradients as sent: "fp32", "bf16" or "fp8".
        master: "fp32"; "remainder", which holds a BF16 weight's FP32 master as the weight plus 16 bits;
            or "int16", which does that too and holds an FP8 weight's master in scaled 16-bit integers.
        exp_avg, exp_avg_sq: The moments: "fp32", "bf16" or "int8".
    """

    grad: str = "fp32"
    wire: str = "fp32"
    master: str = "fp32"
    exp_avg: str = "fp32"
    exp_avg_sq: str = "fp32"

    def __post_init__(self) -> None:
        for field in fields(self):
            value, choices = getattr(self, field.name), _CHOICES[field.name]
            if value not in choices:
                raise ConfigError(f"Unknown {field.name}={value!r}. Choose from: {', '.join(choices)}.")
        if (self.grad, self.wire) == ("bf16", "fp32"):
            raise ConfigError(
                "Gradients held in BF16 have no FP32 bits to send. Pass wire='bf16', which also sums in FP32."
            )

    def formats(self, stored: torch.dtype) -> Formats:
        """For weights stored as `stored`, where uint8 is FP8. FP64 parameters lose no bits."""
        if stored == torch.float64:
            return Formats(stored, stored, stored, stored, stored)
        short = {"remainder": [torch.bfloat16], "int16": [torch.bfloat16, torch.uint8]}.get(self.master, [])
        return Formats(
            _DTYPES[self.grad],
            _DTYPES[self.wire],
            torch.int16 if stored in short else torch.float32,
            _DTYPES[self.exp_avg],
            torch.uint8 if self.exp_avg_sq == "int8" else _DTYPES[self.exp_avg_sq],
        )


PRESETS = {
    "full": Precision(),
    "balanced": Precision("bf16", "bf16", "remainder", "bf16", "bf16"),
    "compact": Precision("bf16", "fp8", "int16", "int8", "int8"),
}


def resolve_precision(precision: str | Precision) -> Precision:
    if isinstance(precision, Precision):
        return precision
    if isinstance(precision, str) and precision in PRESETS:
        return PRESETS[precision]
    raise ConfigError(f"Unknown precision {precision!r}. Choose from: {', '.join(PRESETS)}.")
