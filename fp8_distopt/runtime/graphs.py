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
        self.sum_was_captured = False  # with its backward passes, and apart from the step

    @property
    def is_capturing(self) -> bool:
        """Whether the current stream is being captured."""
        return devices.is_capturing(self._device)

    def keep(self, tensor: torch.Tensor) -> None:
        """Keep `tensor` alive, since a graph reads memory without owning it."""
        self._kept.append(tensor)

    def record_backward(self) -> None:
        self._backward_was_captured |= self.is_capturing

    def record_sum(self, has_gradients: bool) -> None:
        """Record the end of the gradients' sum, in a front end that finishes it before the step."""
        backward_was_captured, self._backward_was_captured = self._backward_was_captured, False
        if has_gradients and backward_was_captured != self.is_capturing:
            raise UsageError(
                "A CUDA graph holds only one of the backward pass and finalize_model_grads, so a replay "
                "would lose gradients. Set config.finalize_model_grads_func, so that the two run together."
            )
        self.sum_was_captured |= self.is_capturing

    def require_movable(self) -> None:
        """Raise if a graph holds the addresses of the buckets."""
        if self.step_was_captured or self.is_capturing:
            raise UsageError(
                "The optimizer has new parameters to train, which moves the buffers that a CUDA graph holds. "
                "Add or unfreeze parameters, and take one step, before the capture."
            )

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
