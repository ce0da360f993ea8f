"""One rank's slice of the high-precision master copy of an FP8 weight."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fp8_distopt.kernels.reference.state import encode_master
from fp8_distopt.layout import CHUNK


@dataclass(frozen=True)
class MasterPiece:
    """Flat master values from element `start` on: FP32, or int16 codes with `scales` of shape [chunks, 1]."""

    values: torch.Tensor
    start: int = 0
    sharded: bool = False
    scales: torch.Tensor | None = None
    learned: bool = False  # whether it holds updates, beyond the values that were converted or loaded
    hidden: bool = False  # whether edits start from the codes instead, as they must if it is only a slice

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.values.numel())

    def part(self, elements: slice) -> MasterPiece:
        """View what it has of some whole chunks of the weight. The result's `start` counts from those."""
        start = min(max(elements.start, self.start), self.span.stop)
        own = slice(start - self.start, max(min(elements.stop, self.span.stop), start) - self.start)
        scales = None if self.scales is None else self.scales[own.start // CHUNK : own.stop // CHUNK]
        return replace(self, values=self.values[own], start=max(start - elements.start, 0), scales=scales)

    def read(self) -> torch.Tensor:
        return self.values if self.scales is None else (self.values.view(-1, CHUNK) * self.scales).view(-1)

    def write(self, values: torch.Tensor) -> None:
        if self.scales is not None:
            values, scales = encode_master(values.view(-1, CHUNK))
            self.scales.copy_(scales)
        self.values.copy_(values.view(-1))

    def nearest(self, values: torch.Tensor) -> torch.Tensor:
        """Round whole chunks of `values` to this master's format."""
        return values if self.scales is None else round_to_int16(values)

    def copy_to(self, device: torch.device) -> MasterPiece:
        return replace(self, values=self.read().to(device, copy=True), scales=None)


def round_to_int16(values: torch.Tensor) -> torch.Tensor:
    codes, scales = encode_master(values.float().reshape(-1, CHUNK))
    return (codes * scales).view(values.shape)
