"""Collectives in two levels: among the ranks of a node, and among those with one place in their nodes.

With M nodes, the rank in place `p` of node `n` owns shard `p * M + n`. So a reduce-scatter within the nodes
leaves each rank a contiguous block of M shards, and one across the nodes leaves its own shard of that block.
An all-gather takes the same steps backwards. Both work in place, and no shard crosses a link twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8_distopt.comm import unequal
from fp8_distopt.comm.background import Background
from fp8_distopt.comm.transport import Collectives, Reduction, Transport, Work
from fp8_distopt.comm.unequal import Sizes


class Level(NamedTuple):
    transport: Transport
    sizes: Sizes  # of the parts into which this level cuts what the one before it left


class TwoLevels(Collectives):
    """Its `rank` is the number of the shard that this rank owns. For reduce-scatters, see `levels`.

    `flat` joins the same ranks in one level, and stays with its owner. With `gathers_flat`, it must have them
    in the order of their shards.
    """

    def __init__(
        self, within: Transport, across: Transport, flat: Transport, gathers: Background, gathers_flat: bool
    ) -> None:
        self.within, self.across, self.flat = within, across, flat
        self.rank, self.size = within.rank * across.size + across.rank, flat.size
        self._gathers, self.gathers_flat = gathers, gathers_flat

    def all_gather(self, buffer: torch.Tensor) -> Work:
        return self.all_gather_unequal(buffer, None)

    def all_gather_unequal(self, buffer: torch.Tensor, sizes: Sizes) -> Work:
        if self.gathers_flat:
            return unequal.all_gather(self.flat, buffer, sizes)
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
        return self.within.order_digest()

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
    blocks = in_blocks(sizes, group.across.size)
    return [Level(group.within, list(map(sum, blocks))), Level(group.across, blocks[group.within.rank])]


def ranks_per_node(group: Transport | TwoLevels) -> int:
    """Return the size of the first of two levels, or 1 if there is a single level."""
    return group.within.size if isinstance(group, TwoLevels) else 1


def in_blocks(sizes: Sequence[int], nodes: int) -> list[Sequence[int]]:
    return [sizes[start : start + nodes] for start in range(0, len(sizes), nodes)]
