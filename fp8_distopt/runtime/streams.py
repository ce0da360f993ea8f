"""Ordering between the streams that touch one buffer."""

from __future__ import annotations

import torch

from fp8_distopt.runtime import devices


class StreamFence:
    """Call `enter()` before each use of the buffer. On one stream, or on the CPU, it adds no work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last = devices.current_stream(device)

    def enter(self) -> None:
        current, last = devices.current_stream(self._device), self._last
        self._last = current
        if current is None or last is None or current == last:
            return
        with last:
            last_is_capturing = devices.is_capturing(self._device)
        # No wait can cross the edge of a capture, and none is needed: a capture starts on an idle device.
        if last_is_capturing == devices.is_capturing(self._device):
            current.wait_stream(last)
