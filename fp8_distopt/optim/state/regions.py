"""`Region`: the part of a tensor that one tensor-parallel rank holds, as saved state describes it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fp8_distopt.optim.state.boxes import Box
from fp8_distopt.runtime.dtensors import LocalPart

Ranges = tuple[tuple[int, int], ...]


class Overlap(NamedTuple):
    """A box that two regions share, with its offsets in each one's local tensor."""

    ours: tuple[int, ...]
    theirs: tuple[int, ...]
    sizes: tuple[int, ...]


class Region(NamedTuple):
    """Along each dimension of the global `shape`, the local tensor has these `ranges` of indices, end to end.

    There are several if the tensor packs matrices that are each cut, as a fused gate and up projection is.
    """

    shape: tuple[int, ...]
    ranges: tuple[Ranges, ...]

    @classmethod
    def of(cls, part: LocalPart) -> Region:
        return cls(part.global_shape, tuple(tuple((r.start, r.stop) for r in runs) for runs in part.runs))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Region:
        return cls(tuple(shape), tuple(((0, size),) if size else () for size in shape))

    @classmethod
    def parse(cls, saved: Any) -> Region:
        """Rebuild one that a file has turned into lists."""
        shape, ranges = saved
        return cls(tuple(shape), tuple(tuple((start, stop) for start, stop in each) for each in ranges))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in each) for each in self.ranges)

    @property
    def numel(self) -> int:
        return math.prod(self.local_shape)

    @property
    def is_whole(self) -> bool:
        return self.local_shape == self.shape

    @property
    def if_cut(self) -> Region | None:
        """Itself, if other ranks have the rest."""
        return None if self.is_whole else self

    def __str__(self) -> str:
        return f"[{','.join('+'.join(f'{start}:{stop}' for start, stop in each) for each in self.ranges)}]"

    def overlaps(self, other: Region, within: Box | None = None) -> Iterator[Overlap]:
        """Yield what `other` holds of our local tensor, or of the box `within` it."""
        offsets, sizes = within or ((0,) * len(self.shape), self.local_shape)
        for shared in itertools.product(*map(_shared_ranges, self.ranges, other.ranges, offsets, sizes)):
            yield Overlap(*(tuple(each[field] for each in shared) for field in range(3)))

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """Return the local tensor, given one in the global shape."""
        for dim, ranges in enumerate(self.ranges):
            pieces = [whole.narrow(dim, start, stop - start) for start, stop in ranges or ((0, 0),)]
            whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
        return whole


def _shared_ranges(ours: Ranges, theirs: Ranges, offset: int, size: int) -> list[tuple[int, int, int]]:
    """Along one dimension, list (our local index, their local index, length)."""
    found = []
    for (at, start, stop), (their_at, their_start, their_stop) in itertools.product(
        *map(_placed, (ours, theirs))
    ):
        first = max(start, their_start, start + offset - at)
        end = min(stop, their_stop, start + offset + size - at)
        if first < end:
            found.append((at + first - start, their_at + first - their_start, end - first))
    return found


def _placed(ranges: Ranges) -> list[tuple[int, int, int]]:
    """Put each range's local index before it."""
    starts = itertools.accumulate((stop - start for start, stop in ranges), initial=0)
    return [(at, start, stop) for at, (start, stop) in zip(starts, ranges, strict=False)]
