"""Orders the streams that use one buffer."""

from __future__ import annotations

import torch

from fp8_distopt.runtime import devices


class StreamFence:
    """Makes the current stream wait for the stream that last used a buffer.

    Call `wait_for_last_stream()` before each use of the buffer. With one stream it does nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last = devices.current_stream(device)

    def wait_for_last_stream(self) -> None:
        current, last = devices.current_stream(self._device), self._last
        self._last = current
        if current is None or last is None or current == last:
            return
        with last:
            last_is_capturing = devices.is_capturing(self._device)
        # A wait cannot cross a graph capture's boundary, and need not: a capture starts on an idle device.
        if last_is_capturing == devices.is_capturing(self._device):
            current.wait_stream(last)
