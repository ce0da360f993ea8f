"""An estimate of a step's time, from the plan's bytes and the rates of the user's hardware."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fp8_distopt.optim.memory import memory_report
from fp8_distopt.plan.estimate import Allocation
from fp8_distopt.precision import Format


@dataclass(frozen=True)
class Hardware:
    """Rates that one rank sustains, per second. Bandwidths are in bytes, and a network's are each way."""

    flops: float
    memory: float
    network: float
    node_size: int = 1  # consecutive ranks
    within_node: float = float("inf")
    latency: float = 0  # seconds per peer and collective


class StepTime(NamedTuple):
    compute: float
    update: float
    communication: float
    exposed: float  # the part of the communication that nothing overlaps

    @property
    def total(self) -> float:
        return self.compute + self.update + self.exposed


def step_time(allocation: Allocation, hardware: Hardware, tokens: int, micro_batches: int) -> StepTime:
    """Estimate a step in which `tokens` pass through each rank."""
    report, sharding, buckets = memory_report(*allocation), allocation[0].sharding, allocation[0].buckets
    sent, count = report["sent"], len(buckets)
    forward = 2 * report["parameters"] * tokens / micro_batches / hardware.flops
    by_ring = all(bucket.formats.wire in (Format.FP32, Format.FP64) for bucket in buckets)

    gather = _collective(sent["weights"], count, sharding.shards, 1, hardware, by_ring=True)
    scatter = _collective(sent["gradients"], count, sharding.shards, 1, hardware, by_ring)
    shard_grads = sum(bucket.shard.grad.nbytes for bucket in buckets)
    between_replicas = sum(
        _collective(size, count, sharding.replicas, sharding.shards, hardware, ring)
        for size, ring in ((sent["between_replicas"] - shard_grads, by_ring), (shard_grads, True))
    )
    passes = micro_batches if sharding.shard_grads else 1
    exposed = _exposed(gather, forward, count) + passes * _exposed(scatter, 2 * forward, count)

    # The norm and Adam read the gradients. Adam reads and writes the state, and writes the weights.
    state = sum(tensor.nbytes for b in buckets for tensor in (b.shard.master, *b.shard.state))
    weights = sum(b.shard.weight.nbytes for b in buckets if b.shard.weight is not b.shard.master)
    moved = 2 * shard_grads + 2 * state + weights + 2 * report["held"]["transposes"]
    return StepTime(
        compute=3 * forward * micro_batches,
        update=moved / hardware.memory,
        communication=gather + passes * scatter + between_replicas,
        exposed=exposed + between_replicas,
    )


def _collective(size: float, calls: int, ranks: int, stride: int, hardware: Hardware, by_ring: bool) -> float:
    """Return the seconds for buffers of `size` bytes in all, among `ranks` that are `stride` apart."""
    if ranks == 1:
        return 0
    local = max(1, min(ranks, hardware.node_size // stride))
    # Rings leave a node through all its ranks' ports, each with a part. An all-to-all sends each row itself.
    outside = 0 if local == ranks else (ranks - 1) / ranks / local if by_ring else (ranks - local) / ranks
    inside = (local - 1) / (local if by_ring else ranks)
    wire = size * max(outside / hardware.network, inside / hardware.within_node)
    return wire + calls * (ranks - 1) * hardware.latency


def _exposed(communication: float, compute: float, buckets: int) -> float:
    """A pipeline of two stages takes the slower one's time, and one bucket's worth of the other's."""
    return max(communication - compute, 0) + min(communication, compute) / buckets
