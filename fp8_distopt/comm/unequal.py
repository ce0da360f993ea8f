"""Reduce-scatter, all-gather and all-to-all for shards of any sizes, on any transport.

`sizes` gives the number of elements in each rank's shard, which may be zero. None means equal shards.
A transport that knows only equal shards gets a copy in which each is padded to the largest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from fp8_distopt.comm.transport import Collectives, Transport, Work

Sizes = Sequence[int] | None


@runtime_checkable
class GathersUnequal(Protocol):
    def all_gather_unequal(self, buffer: torch.Tensor, sizes: Sequence[int]) -> Work: ...


@runtime_checkable
class ReducesUnequal(Protocol):
    def reduce_scatter_unequal(self, buffer: torch.Tensor, sizes: Sequence[int]) -> Work: ...

    def all_to_all_unequal(
        self, outgoing: torch.Tensor, incoming: torch.Tensor, sizes: Sequence[int]
    ) -> Work: ...


def own_shard(buffer: torch.Tensor, group: Collectives, sizes: Sizes) -> torch.Tensor:
    """View this rank's shard of a flat buffer."""
    if sizes is None:
        return buffer.view(group.size, -1).select(0, group.rank)
    return buffer.narrow(0, sum(sizes[: group.rank]), sizes[group.rank])


def reduce_scatter(transport: Transport, buffer: torch.Tensor, sizes: Sizes) -> Work:
    if sizes is None:
        return transport.reduce_scatter(buffer)
    if isinstance(transport, ReducesUnequal):
        return transport.reduce_scatter_unequal(buffer, sizes)
    rows, own = _padded(buffer, sizes), own_shard(buffer, transport, sizes)
    work = transport.reduce_scatter(rows.view(-1))
    return _ThenCopy(work, lambda: own.copy_(rows[transport.rank, : len(own)]))


def all_gather(group: Collectives, buffer: torch.Tensor, sizes: Sizes) -> Work:
    if sizes is None:
        return group.all_gather(buffer)
    if isinstance(group, GathersUnequal):
        return group.all_gather_unequal(buffer, sizes)
    rows = _padded(buffer, sizes)

    def copy_back() -> None:
        for shard, row in zip(buffer.split(list(sizes)), rows.unbind(), strict=True):
            shard.copy_(row[: len(shard)])

    return _ThenCopy(group.all_gather(rows.view(-1)), copy_back)


def all_to_all(transport: Transport, outgoing: torch.Tensor, incoming: torch.Tensor, sizes: Sizes) -> Work:
    """Send each rank its shard of the flat `outgoing`. `incoming` has a row of the own size for each rank."""
    if sizes is None:
        return transport.all_to_all(outgoing.view(transport.size, -1), incoming)
    if isinstance(transport, ReducesUnequal):
        return transport.all_to_all_unequal(outgoing, incoming, sizes)
    rows = _padded(outgoing, sizes)
    received = torch.empty_like(rows)
    work = transport.all_to_all(rows, received)
    return _ThenCopy(work, lambda: incoming.copy_(received[:, : incoming.shape[1]]))


@dataclass
class _ThenCopy:
    work: Work
    copy: Callable[[], object]

    def wait(self) -> None:
        self.work.wait()
        self.copy()


def _padded(buffer: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    rows = buffer.new_zeros(len(sizes), max(sizes))
    for rank, shard in enumerate(buffer.split(list(sizes))):
        rows.select(0, rank).narrow(0, 0, len(shard)).copy_(shard)
    return rows
