"""Weights that are gathered in fewer bits than their dtype has. Their owner keeps its shard exact."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.comm.transport import Transport
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.layout import BucketPlan
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.weights import PlainWeights


def loses_bits(weight: torch.dtype, wire: torch.dtype | None) -> bool:
    if wire is None:
        return False
    if wire.is_floating_point:
        return torch.promote_types(weight, wire) != wire
    return wire.itemsize < weight.itemsize


class NarrowedWeights(PlainWeights):
    """A float on the wire is the rounded weight. An integer is its most significant bytes."""

    def __init__(self, plan: BucketPlan, entries: Sequence[Entry], rank: int) -> None:
        super().__init__(plan, entries)
        self._own = plan.shard(rank)
        self.exact = torch.zeros_like(self.buffer[self._own])  # what the kernels take for the weights
        self.wire = torch.zeros_like(self.buffer, dtype=self.kind.section.gather_dtype)

    def pack(self, transport: Transport, control: ControlGroup) -> torch.Tensor:
        values = super().pack(transport, control).clone()
        self.exact.copy_(values[self._own])
        _narrow(values, self.wire)
        _widen(self.wire, self.buffer)
        return values

    def publish(self) -> None:
        """Comes before a gather."""
        _narrow(self.exact, self.wire[self._own])

    def gathered(self) -> list[torch.Tensor]:
        return [self.wire]

    def refresh_cache(self, kernels: Kernels) -> None:
        _widen(self.wire, self.buffer)

    def reclaim_moved(self) -> None:
        """Also adopts what was written from outside."""
        super().reclaim_moved()
        seen, sent = self.buffer[self._own], torch.empty_like(self.exact)
        _widen(self.wire[self._own], sent)
        torch.where(seen == sent, self.exact, seen, out=self.exact)


def _narrow(values: torch.Tensor, wire: torch.Tensor) -> None:
    wire.copy_(values if wire.is_floating_point() else _top_words(values, wire))


def _widen(wire: torch.Tensor, values: torch.Tensor) -> None:
    (values if wire.is_floating_point() else _top_words(values.zero_(), wire)).copy_(wire)


def _top_words(values: torch.Tensor, wire: torch.Tensor) -> torch.Tensor:
    """Every device that torch supports here is little-endian."""
    return values.view(wire.dtype).view(len(values), -1).select(1, -1)
