"""`torch.amp.GradScaler`'s side of a step.

The scaler checks and unscales each `.grad` on its own rank. Here that only leaves a note: the factor is
folded into the step, and the verdict of all ranks goes into the flags that the scaler reads afterwards.
"""

from __future__ import annotations

import warnings

import torch


class LossScale:
    def __init__(self) -> None:
        self.inverse: torch.Tensor | None = None  # what the gradients in the buckets still need
        self._flags: list[torch.Tensor] = []

    def note_unscale(self, found_inf: torch.Tensor, inverse: torch.Tensor) -> None:
        """Comes once for each dtype of gradient."""
        self.inverse = inverse
        self._flags.append(found_inf)

    def report_to(self, found_inf: torch.Tensor) -> None:
        self._flags.append(found_inf)

    def factor(self, grad_scale: torch.Tensor | None) -> torch.Tensor | None:
        """The scaler sets `grad_scale` on the optimizer, unless its `unscale_()` was called."""
        if grad_scale is None:
            return self.inverse
        return grad_scale.reciprocal() if self.inverse is None else self.inverse / grad_scale

    def report(self, grad_norm: torch.Tensor) -> None:
        for flag in self._flags:
            flag.copy_(~grad_norm.isfinite())
        self._flags.clear()
        self.forget()

    def forget(self) -> None:
        if self._flags:
            warnings.warn(
                "scaler.unscale_() was not followed by scaler.step(), so the GradScaler cannot learn whether "
                "these gradients overflowed. Call scaler.step() every time: it skips a non-finite step.",
                stacklevel=1,
            )
        self.inverse = None
        self._flags.clear()
