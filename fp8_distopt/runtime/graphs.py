"""Tracks which of backward and step were captured in a CUDA graph. A replay runs no Python."""

from __future__ import annotations

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.runtime import devices


class CudaGraphState:
    """Capture state of one optimizer. `step_was_captured` becomes true once a step has been captured."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backward_was_captured = False
        self._kept: list[torch.Tensor] = []
        self.step_was_captured = False

    @property
    def is_capturing(self) -> bool:
        """Whether the current stream is being captured."""
        return devices.is_capturing(self._device)

    def keep(self, tensor: torch.Tensor) -> None:
        """Keep `tensor` alive, since a graph reads memory without owning it."""
        self._kept.append(tensor)

    def record_backward(self) -> None:
        self._backward_was_captured |= self.is_capturing

    def record_step(self) -> None:
        """Record a step. Raise if it is eager but the backward before it was captured."""
        backward_was_captured, self._backward_was_captured = self._backward_was_captured, False
        if self.is_capturing:
            self.step_was_captured = True
        elif backward_was_captured:
            raise UsageError(
                "backward() was captured in a CUDA graph but step() was not, and step() cannot tell that a "
                "replay has written gradients. Capture step() too, in the same graph or in a second one."
            )
