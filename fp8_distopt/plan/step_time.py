"""Estimates the time of a step from the planned buffers and the hardware's rates."""

from __future__ import annotations

from typing import NamedTuple

from fp8_distopt.optim.memory import memory_report
from fp8_distopt.plan.buffers import Allocation
from fp8_distopt.plan.hardware import Hardware
from fp8_distopt.precision import Format


class StepTime(NamedTuple):
    compute: float
    update: float
    communication: float
    exposed: float  # the communication that compute does not hide
    total: float


def step_time(allocation: Allocation, hardware: Hardware, micro_batches: int) -> StepTime:
    """Return the seconds that one step takes, by phase."""
    report, sharding, buckets = memory_report(*allocation), allocation[0].sharding, allocation[0].buckets
    sent, count = report["sent"], len(buckets)
    forward = 2 * report["parameters"] * hardware.tokens / micro_batches / hardware.flops
    uses_ring = all(bucket.formats.wire in (Format.FP32, Format.FP64) for bucket in buckets)

    gather = _collective(sent["weights"], count, sharding.shards, 1, hardware, uses_ring=True)
    scatter = _collective(sent["gradients"], count, sharding.shards, 1, hardware, uses_ring)
    grad_bytes = sum(bucket.shard.grad.nbytes for bucket in buckets)
    between_replicas = sum(
        _collective(size, count, sharding.replicas, sharding.shards, hardware, ring)
        for size, ring in ((sent["between_replicas"] - grad_bytes, uses_ring), (grad_bytes, True))
    )
    passes = micro_batches if sharding.shard_grads else 1
    exposed = _exposed(gather, forward, count) + passes * _exposed(scatter, 2 * forward, count)
    exposed += between_replicas

    # The norm and Adam read the gradients. Adam reads and writes the state, and writes the weights.
    state = sum(tensor.nbytes for b in buckets for tensor in (b.shard.master, *b.shard.state))
    weights = sum(b.shard.weight.nbytes for b in buckets if b.shard.weight is not b.shard.master)
    moved = 2 * grad_bytes + 2 * state + weights + 2 * report["held"]["transposes"]
    compute, update = 3 * forward * micro_batches, moved / hardware.memory_bandwidth
    communication = gather + passes * scatter + between_replicas
    return StepTime(compute, update, communication, exposed, compute + update + exposed)


def _collective(
    size: float, calls: int, ranks: int, stride: int, hardware: Hardware, uses_ring: bool
) -> float:
    """Return the seconds for `calls` collectives of `size` bytes in total, among ranks `stride` apart."""
    if ranks == 1:
        return 0
    local = max(1, min(ranks, hardware.node_size // stride))
    # Rings split a node's outgoing traffic over all its ports. An all-to-all sends to each peer directly.
    remote = (ranks - 1) / local if uses_ring else ranks - local
    inter_node = 0 if local == ranks else remote / ranks
    intra_node = (local - 1) / (local if uses_ring else ranks)
    wire = size * max(inter_node / hardware.bandwidth, intra_node / hardware.node_bandwidth)
    return wire + calls * (ranks - 1) * hardware.latency


def _exposed(communication: float, compute: float, buckets: int) -> float:
    """Return the communication time that is not hidden, when the two overlap except for one bucket."""
    return max(communication - compute, 0) + min(communication, compute) / buckets
