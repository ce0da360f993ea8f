"""Integer planning for update rules that need whole matrices: which rank owns each, and their buckets."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fp8_distopt import layout
from fp8_distopt.layout import CHUNK, BucketPlan, ParamSpec, Placement, ShardSizes

# A stack that is a smaller part of a rank's fair share than this keeps one owner, and may share a bucket.
_SMALLEST_CUT_STACK = 1 / 16


class Stack(NamedTuple):
    """A parameter as `matrices` of one size, one after another, that may have different owners."""

    matrices: int
    flops: int  # of updating all of them


class _Piece(NamedTuple):
    param: int
    numel: int
    flops: float


class OwnerLoads:
    """What each shard owns so far. The engines of one process group share it, to balance as one."""

    def __init__(self) -> None:
        self.numel, self.flops = Counter[int](), dict[int, float]()

    def slowest(self) -> int:
        """Return the shard that has the most arithmetic."""
        return max(self.flops, key=self.flops.__getitem__, default=0)

    def assign(self, pieces: Sequence[_Piece], ranks: int) -> list[int]:
        """Give the heaviest piece to the lightest rank, and so on. Elements and arithmetic weigh alike."""
        all_numel = max(self.numel.total() + sum(piece.numel for piece in pieces), 1)
        all_flops = max(sum(self.flops.values()) + sum(piece.flops for piece in pieces), 1)

        def weight(numel: int, flops: float) -> float:
            return numel / all_numel + flops / all_flops

        def load(rank: int) -> tuple[float, int]:
            return weight(self.numel[rank], self.flops.get(rank, 0)), rank

        idle = itertools.islice((rank for rank in range(ranks) if rank not in self.flops), len(pieces))
        busy = (rank for rank in self.flops if rank < ranks)
        lightest, owners = sorted(map(load, (*idle, *busy))), [0] * len(pieces)
        for number in sorted(range(len(pieces)), key=lambda number: -weight(*pieces[number][1:])):
            owners[number] = rank = lightest[0][1]
            self.numel[rank] += pieces[number].numel
            self.flops[rank] = self.flops.get(rank, 0) + pieces[number].flops
            heapq.heapreplace(lightest, load(rank))
        return owners


def plan_owned_buckets(
    specs: Sequence[ParamSpec],
    stacks: Mapping[int, Stack],
    ranks: int,
    cap_bytes: float,
    replicas: int,
    loads: OwnerLoads,
) -> list[BucketPlan]:
    """Pack the parameters of `stacks`, which lists them in order of arrival, so that no shard cuts a matrix.

    Buckets fill as any others do. Within one, the parameters are sorted by owner, so its shards are unequal
    and most may be empty. A stack with several owners has a bucket to itself.
    """
    multiple = CHUNK * replicas
    fair_share = sum(stack.flops for stack in stacks.values()) / ranks
    pieces = [
        piece
        for index, stack in stacks.items()
        for piece in _cut(index, specs[index].numel, stack, multiple, _SMALLEST_CUT_STACK * fair_share)
    ]
    owned: dict[int, Counter[int]] = {index: Counter() for index in stacks}
    for piece, rank in zip(pieces, loads.assign(pieces, ranks), strict=True):
        owned[piece.param][rank] += piece.numel

    whole = [index for index in stacks if len(owned[index]) == 1]
    members = [
        [at.index for at in plan.placements] for plan in layout.plan_buckets(specs, whole, 1, cap_bytes)
    ]
    members += [[index] for index in stacks if len(owned[index]) > 1]
    return [_arrange(specs, {index: owned[index] for index in each}, ranks, multiple) for each in members]


def _cut(index: int, numel: int, stack: Stack, multiple: int, least_flops: float) -> list[_Piece]:
    """Cut a stack into equal pieces that end where a matrix does and where a shard may, if it has such."""
    if stack.matrices <= 1 or stack.flops <= least_flops:
        return [_Piece(index, numel, stack.flops)]
    size = math.lcm(numel // stack.matrices, multiple)
    if numel % size:
        return [_Piece(index, numel, stack.flops)]
    return [_Piece(index, size, stack.flops * size / numel)] * (numel // size)


def _arrange(
    specs: Sequence[ParamSpec], owned: Mapping[int, Counter[int]], ranks: int, multiple: int
) -> BucketPlan:
    """`owned` has each member's elements by owner. The padding that `multiple` needs ends each shard."""
    sizes, placements, offset = Counter[int](), [], 0
    by_owner = sorted(owned, key=lambda index: min(owned[index]))
    for _, run in itertools.groupby(by_owner, key=lambda index: min(owned[index])):
        for index in run:
            placements.append(Placement(index, offset, specs[index].numel))
            offset += layout.round_up(specs[index].numel, CHUNK)
            for rank, numel in owned[index].items():
                sizes[rank] += layout.round_up(numel, CHUNK)
        padding = -offset % multiple if offset else multiple  # no bucket is empty
        sizes[rank] += padding
        offset += padding
    shards = ShardSizes(ranks, dict(sorted(sizes.items())))
    is_equal = shards.largest * ranks == shards.total  # as many experts can be
    key = specs[by_owner[0]].key
    return BucketPlan(key, tuple(placements), shards.largest, ranks, None if is_equal else shards)
