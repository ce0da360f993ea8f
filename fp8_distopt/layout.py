"""Integer planning: parameters to buckets to shards to fragments. No tensors, no process groups."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

# Parameters start, and shards are cut, on multiples of this many elements, so that a chunk has one
# parameter and one owning rank.
CHUNK = 256
MIB = 2**20
# The pools hold about eight buckets, so with this many they add under 0.1 byte to a parameter's two of BF16
# gradient. It also leaves enough collectives to overlap with compute.
_MIN_BUCKETS = 192
_MAX_PADDING = 1 / 64  # of a bucket that may stretch: under 0.1 of the 6 bytes that a parameter takes at most
# A relay passes a buffer over the busiest link about twice, and has more collectives. A single owner of
# three ranks takes in two buffers, and of four ranks three.
_MOST_DIRECT_INTAKE = 2.5


@dataclass(frozen=True)
class ParamSpec:
    """What the planner knows of a parameter. Only parameters of one `key` share a bucket."""

    numel: int
    key: Hashable
    bytes_per_element: int


@dataclass(frozen=True)
class Placement:
    """Parameter `index` fills `numel` elements of its bucket from `offset` on."""

    index: int
    offset: int
    numel: int

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.numel)


@dataclass(frozen=True)
class Fragment:
    """The part of a parameter that lies in one shard. It may be empty."""

    param_start: int
    shard_start: int
    numel: int

    @property
    def in_param(self) -> slice:
        return slice(self.param_start, self.param_start + self.numel)

    @property
    def in_shard(self) -> slice:
        return slice(self.shard_start, self.shard_start + self.numel)

    @property
    def chunks(self) -> slice:
        """Its chunks in the shard. The last may end in padding."""
        return slice(self.shard_start // CHUNK, -(-self.in_shard.stop // CHUNK))

    def split(self, numel: int) -> list[Fragment]:
        return [
            Fragment(self.param_start + done, self.shard_start + done, min(numel, self.numel - done))
            for done in range(0, self.numel, numel)
        ]


class ShardSizes(Sequence[int]):
    """The size of each rank's shard of a buffer, where those differ. They lie in the order of `by_rank`.

    It stores only the *owners*, whose shards are not empty, so that its cost does not grow with the ranks.
    """

    def __init__(self, ranks: int, by_rank: Mapping[int, int]) -> None:
        self.ranks, self.by_owner = ranks, {rank: size for rank, size in by_rank.items() if size}
        ends = zip(self.by_owner.items(), accumulate(self.by_owner.values()), strict=True)
        self.spans = {rank: slice(end - size, end) for (rank, size), end in ends}
        self.total, self.largest = sum(self.by_owner.values()), max(self.by_owner.values(), default=0)
        self._key = ranks, *self.by_owner.items()
        self._hash = hash(self._key)

    def span(self, rank: int) -> slice:
        return self.spans.get(rank, slice(0, 0))

    def is_concentrated(self, relayed_total: int | None = None) -> bool:
        """Whether direct sends would crowd one owner's link. `relayed_total` counts a relay's padding too."""
        return (self.ranks - 1) * self.largest > _MOST_DIRECT_INTAKE * (relayed_total or self.total)

    @cached_property
    def dense(self) -> list[int]:
        return [self.by_owner.get(rank, 0) for rank in range(self.ranks)]

    def __len__(self) -> int:
        return self.ranks

    def __getitem__(self, index: Any) -> Any:
        return self.dense[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.dense)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardSizes) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"ShardSizes({self.ranks}, {self.by_owner})"


@cache
def rescaled(sizes: ShardSizes, total: int) -> ShardSizes:
    """Return the same cuts of a buffer of `total` items, such as its bytes, or a scale for each block."""
    return ShardSizes(sizes.ranks, {r: size * total // sizes.total for r, size in sizes.by_owner.items()})


@dataclass(frozen=True)
class BucketPlan:
    """A contiguous buffer, cut into one shard per rank.

    The shards have `shard_numel` elements each, or else `sizes`, in whole chunks, and at most `shard_numel`.
    """

    key: Hashable
    placements: tuple[Placement, ...]
    shard_numel: int
    ranks: int
    sizes: ShardSizes | None = None

    @property
    def numel(self) -> int:
        return self.shard_numel * self.ranks if self.sizes is None else self.sizes.total

    def shard(self, rank: int) -> slice:
        if self.sizes is not None:
            return self.sizes.span(rank)
        return slice(rank * self.shard_numel, (rank + 1) * self.shard_numel)

    def own_numel(self, rank: int) -> int:
        return self.shard_numel if self.sizes is None else self.sizes.by_owner.get(rank, 0)

    def sizes_in(self, length: int) -> ShardSizes | None:
        """Return unequal shards' sizes in a buffer of `length` items, such as one with a scale per block."""
        return None if self.sizes is None else rescaled(self.sizes, length)

    def fragment(self, placement: Placement, rank: int) -> Fragment:
        shard = self.shard(rank)
        start, stop = max(placement.offset, shard.start), min(placement.span.stop, shard.stop)
        if start >= stop:
            return Fragment(0, 0, 0)
        return Fragment(start - placement.offset, start - shard.start, stop - start)

    def chunk_runs(self, rank: int) -> list[tuple[int, int, int]]:
        """The shard's chunks in order, as (parameter index, its first chunk in the shard, chunk count).

        That first chunk is negative if the parameter starts in an earlier shard. Padding counts as part of
        the parameter before it. It holds zeros, which an update leaves at zero.
        """
        shard = self.shard(rank)
        overlaps = (
            (placement, min(gap.stop, shard.stop) - max(placement.offset, shard.start))
            for placement, gap in zip(self.placements, self.gaps(), strict=True)
        )
        return [
            (placement.index, (placement.offset - shard.start) // CHUNK, numel // CHUNK)
            for placement, numel in overlaps
            if numel > 0
        ]

    def gaps(self) -> list[slice]:
        """The padding after each parameter."""
        ends = [placement.offset for placement in self.placements[1:]] + [self.numel]
        return [slice(placement.span.stop, end) for placement, end in zip(self.placements, ends, strict=True)]


def default_bucket_cap_mb(ranks: int, floor_mb: float, grad_bytes: int) -> float:
    """Aim at 4 MiB for each rank, so that latency does not dominate a collective, but within a ceiling.

    `grad_bytes` is the size of all the gradients that the process computes.
    """
    return max(floor_mb, min(4.0 * ranks, grad_bytes / _MIN_BUCKETS / MIB))


def plan_buckets(
    specs: Sequence[ParamSpec],
    arrival_order: Sequence[int],
    ranks: int,
    cap_bytes: float,
    replicas: int = 1,
    stretch: bool = False,
) -> list[BucketPlan]:
    """Pack the parameters named by `arrival_order`. Buckets come in the order in which they fill.

    A parameter is never split between buckets, so one that exceeds the cap gets a bucket of its own.
    A shard can be cut again into one equal run of chunks for each replica. So on thousands of ranks the
    padding can be large, and with `stretch`, a bucket takes parameters beyond the cap until it is not.
    """
    multiple = CHUNK * ranks * replicas

    def is_full(offset: int, spec: ParamSpec) -> bool:
        cap = cap_bytes / spec.bytes_per_element
        is_padded = stretch and -offset % multiple > _MAX_PADDING * max(offset, cap)
        return offset > 0 and offset + spec.numel > cap and not is_padded

    open_buckets: dict[Hashable, list[Placement]] = {}
    buckets = []
    for index in arrival_order:
        spec = specs[index]
        members = open_buckets.get(spec.key)
        offset = round_up(members[-1].span.stop, CHUNK) if members else 0
        if members is None or is_full(offset, spec):
            members = open_buckets[spec.key] = []
            buckets.append(members)
            offset = 0
        members.append(Placement(index, offset, spec.numel))

    arrival = {index: position for position, index in enumerate(arrival_order)}
    buckets.sort(key=lambda members: arrival[members[-1].index])
    return [
        BucketPlan(
            key=specs[members[0].index].key,
            placements=tuple(members),
            shard_numel=round_up(max(members[-1].span.stop, 1), multiple) // ranks,
            ranks=ranks,
        )
        for members in buckets
    ]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
