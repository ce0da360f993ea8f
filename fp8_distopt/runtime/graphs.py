"""What the optimizer remembers of CUDA graph captures. A replay runs none of its Python."""

from __future__ import annotations

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.runtime import devices


class GraphState:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._gradients_await_a_step = False
        self._kept: list[torch.Tensor] = []
        self.has_step = False

    @property
    def active(self) -> bool:
        return devices.is_capturing(self._device)

    def keep(self, tensor: torch.Tensor) -> None:
        """A graph reads memory without owning it."""
        self._kept.append(tensor)

    def note_backward(self) -> None:
        self._gradients_await_a_step |= self.active

    def note_step(self) -> None:
        awaited, self._gradients_await_a_step = self._gradients_await_a_step, False
        if self.active:
            self.has_step = True
        elif awaited:
            raise UsageError(
                "backward() was captured in a CUDA graph but step() was not, and step() cannot tell that a "
                "replay has written gradients. Capture step() too, in the same graph or in a second one."
            )
