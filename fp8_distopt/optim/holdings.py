"""Everything large that the optimizer allocates on one rank. On the meta device, that is a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fp8_distopt import layout
from fp8_distopt.optim.buffers import Bucket
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.narrowed import NarrowedWeights, loses_bits
from fp8_distopt.optim.pool import Pool
from fp8_distopt.optim.reducer import wire_buffer_bytes
from fp8_distopt.optim.scales import Scales
from fp8_distopt.optim.weights import PlainWeights, weights_for
from fp8_distopt.runtime import devices, host_memory


@dataclass(frozen=True)
class Sharing:
    """This rank's place among the `shards` ranks that share a state, of which there are `replicas` copies."""

    rank: int
    shards: int
    replicas: int
    scatters: bool  # with more than one shard, or over a one-rank group that was asked to
    shard_grads: bool


def bucket_cap(given_mb: float | None, device: torch.device, shards: int) -> float:
    return given_mb or layout.default_bucket_cap_mb(
        shards, devices.smallest_default_bucket_mb(device, shards)
    )


class Holdings:
    def __init__(
        self,
        entries: Sequence[Entry],
        order: Sequence[int],
        sharing: Sharing,
        cap_mb: float,
        fill: Callable[[PlainWeights], torch.Tensor] | None = None,
    ) -> None:
        """`fill` moves a bucket's parameters in, so that old weights are freed as the buffers are made."""
        device = entries[0].param.device
        self.entries, self.sharing = entries, sharing
        specs = [
            layout.ParamSpec(
                e.param.numel(), e.kind, e.kind.formats.grad.dtype.itemsize if e.kind.formats else 4
            )
            for e in entries
        ]
        trainable, frozen = (
            [i for i in order if entries[i].kind.trainable == flag] for flag in (True, False)
        )
        plans = layout.plan_buckets(specs, trainable, sharing.shards, cap_mb * layout.MIB, sharing.replicas)
        plans += layout.plan_buckets(specs, frozen, 1, cap_mb * layout.MIB)

        self.scales = Scales(entries, [at.index for plan in plans for at in plan.placements], device)
        self.buckets: list[Bucket] = []
        self.frozen: list[PlainWeights] = []
        for plan in plans:
            kind = entries[plan.placements[0].index].kind
            weights = (
                NarrowedWeights(plan, entries, sharing.rank)
                if kind.trainable
                and not kind.fp8_format
                and loses_bits(kind.dtype, kind.section.gather_dtype)
                else weights_for(plan, entries, self.scales)
            )
            values = None if fill is None else fill(weights)
            host_memory.release_freed(device, weights.buffer.nbytes)
            if not kind.trainable:
                self.frozen.append(weights)
                continue
            shard_grads = sharing.shard_grads and not kind.section.held_back
            self.buckets.append(Bucket(weights, len(self.buckets), sharing.rank, shard_grads))
            if values is not None:
                self.buckets[-1].start_masters(values)
            del values  # before the next bucket's are made

        self._homes = {index: bucket for bucket in self.buckets for index in bucket.members}
        sharded = [bucket for bucket in self.buckets if bucket.grads is None]
        self.pool = Pool(
            (bucket.plan.numel * bucket.formats.grad.dtype.itemsize for bucket in sharded), device
        )
        self.wires = Pool(map(self._wire_need, self.buckets), device)
        self.steps = torch.zeros(len(entries), dtype=torch.int64, device=device)
        has_fp64 = any(bucket.formats.arithmetic == torch.float64 for bucket in self.buckets)
        chunks = sum(len(bucket.shard.owners) for bucket in self.buckets)
        self.squares = torch.zeros(chunks, dtype=torch.float64 if has_fp64 else torch.float32, device=device)

    def home_of(self, index: int) -> tuple[Bucket, layout.Fragment]:
        """The bucket of a parameter with state, and this rank's fragment of that parameter."""
        bucket = self._homes[index]
        return bucket, bucket.plan.fragment(bucket.members[index][1], bucket.rank)

    def _wire_need(self, bucket: Bucket) -> int:
        sharing, plan = self.sharing, bucket.plan
        return max(
            wire_buffer_bytes(bucket.formats, plan.numel, sharing.shards) * sharing.scatters,
            wire_buffer_bytes(bucket.formats, plan.shard_numel, sharing.replicas) * (sharing.replicas > 1),
        )
