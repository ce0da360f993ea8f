"""The collectives that a step runs for each bucket, and which links their bytes cross."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fp8_distopt.optim.buffers import wire
from fp8_distopt.optim.buffers.bucket import Bucket
from fp8_distopt.plan.buffers import Allocation

_FP32_BYTES = 4


class Collective(NamedTuple):
    """A reduce-scatter or an all-gather of `nbytes` among `ranks`, of which `local` are on each node."""

    nbytes: float
    ranks: int
    local: int
    is_ring: bool  # or else each rank sends to each peer directly
    calls: int
    encode_bytes: float = 0  # what kernels read and write before it
    sum_bytes: float = 0  # and after it

    @property
    def between_nodes(self) -> float:
        """What leaves a node, for each of its ranks. A ring leaves it once, and over all its ports."""
        if self.local == self.ranks:
            return 0
        peers = (self.ranks - 1) / self.local if self.is_ring else self.ranks - self.local
        return self.nbytes * peers / self.ranks

    @property
    def within_node(self) -> float:
        return self.nbytes * (self.local - 1) / (self.local if self.is_ring else self.ranks)


class BucketTraffic(NamedTuple):
    """Each list has one collective for each level."""

    reduce_scatter: list[Collective]
    between_replicas: list[Collective]
    all_gather: list[Collective]


def bucket_traffic(allocation: Allocation, bucket: Bucket, flat: bool = False) -> BucketTraffic:
    """With `flat`, every collective has one level, as under `node_size=1`."""
    sharding, shard = allocation.buffer.sharding, bucket.shard.grad
    shards = _levels(sharding.shard_levels, allocation.local_shards, flat)
    replicas = _levels(sharding.replica_levels, allocation.local_replicas, flat)
    weights = bucket.weights.buffers_to_gather()
    return BucketTraffic(
        _reduce_scatter(allocation, bucket, bucket.plan.numel, shards),
        _reduce_scatter(allocation, bucket, shard.numel(), replicas)
        + _all_gather(allocation, shard.nbytes, 1, replicas),
        _all_gather(allocation, sum(each.nbytes for each in weights), len(weights), shards),
    )


def bytes_leaving(allocation: Allocation, micro_batches: int, flat: bool) -> tuple[float, float]:
    """Return the bytes of gradients and of weights that leave a node in a step, for each of its ranks."""
    gradients = weights = 0.0
    for bucket in allocation.buffer.buckets:
        scatter, replicas, gather = (
            sum(level.between_nodes for level in levels)
            for levels in bucket_traffic(allocation, bucket, flat)
        )
        gradients += scatter * (micro_batches if bucket.grads is None else 1) + replicas
        weights += gather
    return gradients, weights


def _levels(sizes: Sequence[int], local: int, flat: bool) -> list[tuple[int, int]]:
    """Return the number of ranks in each level, and how many of them share a node."""
    if len(sizes) == 1:
        return [(sizes[0], local)] if sizes[0] > 1 else []
    return [(sizes[0] * sizes[1], local)] if flat else [(sizes[0], sizes[0]), (sizes[1], 1)]


def _reduce_scatter(
    allocation: Allocation, bucket: Bucket, numel: int, levels: Sequence[tuple[int, int]]
) -> list[Collective]:
    if not levels:
        return []
    formats, collectives = bucket.formats, []
    slices = wire.plan_wire(
        formats, numel, [ranks for ranks, _ in levels], allocation.buffer.cap_bytes
    ).slices
    in_place, held = wire.sums_in_place(formats), numel * formats.grad.dtype.itemsize
    copied, is_encoded = 2 * held * (slices > 1), formats.wire is not formats.grad
    for ranks, local in levels:
        sent = wire.sent_bytes(formats, numel, ranks)
        numel //= ranks
        kernels = (0, 0) if in_place else (copied + (held + sent) * is_encoded, sent + numel * _FP32_BYTES)
        collectives.append(
            Collective(sent, ranks, local, in_place and allocation.uses_rings, slices, *kernels)
        )
        held, copied, is_encoded = numel * _FP32_BYTES, 0, True
    return collectives


def _all_gather(
    allocation: Allocation, nbytes: float, calls: int, levels: Sequence[tuple[int, int]]
) -> list[Collective]:
    collectives = []
    for ranks, local in levels:
        collectives.append(Collective(nbytes, ranks, local, allocation.uses_rings, calls))
        nbytes /= ranks
    return collectives[::-1]
