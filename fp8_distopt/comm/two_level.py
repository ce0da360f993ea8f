"""Collectives in two levels: among the ranks of a node, and among those with one place in their nodes.

With M nodes, the rank in place `p` of node `n` owns shard `p * M + n`. So a reduce-scatter within the nodes
leaves each rank a contiguous block of M shards, and one across the nodes leaves its own shard of that block.
An all-gather takes the same steps backwards. Both work in place, and no shard crosses a link twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from fp8_distopt.comm import unequal
from fp8_distopt.comm.background import Background
from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.comm.transport import Collectives, Reduction, Transport, Work
from fp8_distopt.comm.unequal import Sizes
from fp8_distopt.layout import ShardSizes


class Level(NamedTuple):
    transport: Transport
    sizes: Sizes  # of the parts into which this level cuts what the one before it left


class TwoLevels(Collectives):
    """Its `rank` is the number of the shard that this rank owns. For reduce-scatters, see `levels`.

    `flat` joins the same ranks in one level, and stays with its owner. `flat_ranks` has each shard's rank in
    it. With `gathers_flat`, those must be in order.
    """

    def __init__(
        self,
        within: Transport,
        across: Transport,
        flat: Transport,
        flat_ranks: Sequence[int],
        gathers: Background,
        gathers_flat: bool,
    ) -> None:
        self.within, self.across, self.flat = within, across, flat
        self.rank, self.size = within.rank * across.size + across.rank, flat.size
        self._gathers, self.gathers_flat = gathers, gathers_flat
        self._flat_ranks = flat_ranks

    def one_ring(self, sizes: Sizes) -> Level | None:
        """Return the flat group, if its ring is faster for these shards.

        Across the nodes, a shard passes only the network ports of its owner's place. So a few owners would
        leave most ports idle, where NCCL's ring over all ranks uses them all.
        """
        if sizes is None or not isinstance(self.flat, NativeTransport) or not sizes.is_concentrated():
            return None
        by_rank = {self._flat_ranks[owner]: size for owner, size in sizes.by_owner.items()}
        return Level(self.flat, ShardSizes(self.size, by_rank))

    def all_gather(self, buffer: torch.Tensor) -> Work:
        return self.all_gather_unequal(buffer, None)

    def all_gather_unequal(self, buffer: torch.Tensor, sizes: Sizes) -> Work:
        if self.gathers_flat:
            return unequal.all_gather(self.flat, buffer, sizes)
        if ring := self.one_ring(sizes):
            return unequal.all_gather(ring.transport, buffer, ring.sizes)
        (within, blocks), (across, shards) = levels(self, sizes)
        block = unequal.all_gather(across, unequal.own_shard(buffer.view(-1), within, blocks), shards)

        def gather_blocks() -> Work:
            block.wait()
            return unequal.all_gather(within, buffer, blocks)

        return self._gathers.run(gather_blocks)

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> None:
        self.flat.all_reduce(tensor, reduction)

    def broadcast(self, tensor: torch.Tensor) -> None:
        self.flat.broadcast(tensor)

    def order_digest(self) -> int:
        return (self.within.order_digest() + self.flat.order_digest()) % 2**62

    def staging_bytes(self) -> int:
        return self.within.staging_bytes() + self.across.staging_bytes()

    def close(self) -> None:
        self._gathers.close()


def levels(group: Transport | TwoLevels, sizes: Sizes = None) -> list[Level]:
    """Return the one or two reduce-scatters that leave this rank its shard, in order."""
    if not isinstance(group, TwoLevels):
        return [Level(group, sizes)]
    if sizes is None:
        return [Level(group.within, None), Level(group.across, None)]
    blocks, shards = in_blocks(sizes, group.across.size)
    own = shards.get(group.within.rank) or ShardSizes(group.across.size, {})
    return [Level(group.within, blocks), Level(group.across, own)]


def native_levels(group: Transport | TwoLevels, sizes: Sizes) -> list[Level]:
    """As `levels`, for sums by the transport's own reduce-scatter."""
    ring = group.one_ring(sizes) if isinstance(group, TwoLevels) else None
    return [ring] if ring else levels(group, sizes)


def ranks_per_node(group: Transport | TwoLevels) -> int:
    """Return the size of the first of two levels, or 1 if there is a single level."""
    return group.within.size if isinstance(group, TwoLevels) else 1


@cache
def in_blocks(sizes: ShardSizes, nodes: int) -> tuple[ShardSizes, dict[int, ShardSizes]]:
    """Return the size of each place's block, and for the places that have one, of the shards in it."""
    by_place: dict[int, dict[int, int]] = {}
    for owner, size in sizes.by_owner.items():
        by_place.setdefault(owner // nodes, {})[owner % nodes] = size
    shards = {place: ShardSizes(nodes, by_node) for place, by_node in by_place.items()}
    return ShardSizes(sizes.ranks // nodes, {place: each.total for place, each in shards.items()}), shards
