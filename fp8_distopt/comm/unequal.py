"""Reduce-scatter, all-gather and all-to-all for shards of any sizes, on any transport.

`sizes` gives the number of elements in each rank's shard, which may be zero. None means equal shards.
A transport that knows only equal shards gets a copy in which each is padded to the largest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeGuard

import torch

from fp8_distopt.comm.transport import Collectives, Done, Transport, Work
from fp8_distopt.layout import ShardSizes

Sizes = ShardSizes | None


class GathersUnequal(Protocol):
    def all_gather_unequal(self, buffer: torch.Tensor, sizes: ShardSizes) -> Work: ...


class ReducesUnequal(Protocol):
    def reduce_scatter_unequal(self, buffer: torch.Tensor, sizes: ShardSizes) -> Work: ...

    def all_to_all_unequal(
        self, outgoing: torch.Tensor, incoming: torch.Tensor, sizes: ShardSizes
    ) -> Work: ...

    def deliver(self, outgoing: torch.Tensor, incoming: torch.Tensor, sizes: ShardSizes) -> Work:
        """As `all_to_all_unequal`, but ordered only among deliveries, which the background launches."""


def own_shard(buffer: torch.Tensor, group: Collectives, sizes: Sizes) -> torch.Tensor:
    """View this rank's shard of a flat buffer."""
    if sizes is None:
        return buffer.view(group.size, -1).select(0, group.rank)
    return buffer[sizes.span(group.rank)]


def reduce_scatter(transport: Transport, buffer: torch.Tensor, sizes: Sizes) -> Work:
    if sizes is None:
        return transport.reduce_scatter(buffer)
    if _reduces_unequal(transport):
        return transport.reduce_scatter_unequal(buffer, sizes)
    rows, own = _padded(buffer, sizes), own_shard(buffer, transport, sizes)
    work = transport.reduce_scatter(rows.view(-1))
    return _ThenCopy(work, lambda: own.copy_(rows[transport.rank, : len(own)]))


def all_gather(group: Collectives, buffer: torch.Tensor, sizes: Sizes) -> Work:
    if sizes is None:
        return group.all_gather(buffer)
    if _gathers_unequal(group):
        return group.all_gather_unequal(buffer, sizes)
    rows = _padded(buffer, sizes)

    def copy_back() -> None:
        for owner, span in sizes.spans.items():
            buffer[span].copy_(rows[owner, : sizes.by_owner[owner]])

    return _ThenCopy(group.all_gather(rows.view(-1)), copy_back)


def all_to_all(transport: Transport, outgoing: torch.Tensor, incoming: torch.Tensor, sizes: Sizes) -> Work:
    """Send each rank its shard of the flat `outgoing`. `incoming` has a row of the own size for each rank."""
    if sizes is None:
        return transport.all_to_all(outgoing.view(transport.size, -1), incoming)
    if not sizes.total:
        return Done()
    if _reduces_unequal(transport):
        return transport.all_to_all_unequal(outgoing, incoming, sizes)
    rows = _padded(outgoing, sizes)
    received = torch.empty_like(rows)
    work = transport.all_to_all(rows, received)
    return _ThenCopy(work, lambda: incoming.copy_(received[:, : incoming.shape[1]]))


def deliver(transport: Transport, outgoing: torch.Tensor, incoming: torch.Tensor, sizes: ShardSizes) -> Work:
    """As `all_to_all`, as a later stage of a reduction on the transport of an earlier one."""
    if sizes.total and _reduces_unequal(transport):
        return transport.deliver(outgoing, incoming, sizes)
    return all_to_all(transport, outgoing, incoming, sizes)


def _reduces_unequal(transport: object) -> TypeGuard[ReducesUnequal]:
    return hasattr(transport, "reduce_scatter_unequal")  # isinstance() of a protocol is far slower


def _gathers_unequal(group: object) -> TypeGuard[GathersUnequal]:
    return hasattr(group, "all_gather_unequal")


@dataclass
class _ThenCopy:
    work: Work
    copy: Callable[[], object]

    def wait(self) -> None:
        self.work.wait()
        self.copy()


def _padded(buffer: torch.Tensor, sizes: ShardSizes) -> torch.Tensor:
    rows = buffer.new_zeros(sizes.ranks, sizes.largest)
    for owner, span in sizes.spans.items():
        rows.select(0, owner).narrow(0, 0, sizes.by_owner[owner]).copy_(buffer[span])
    return rows
