"""The part of the memory report on Muon: how evenly the ranks share its work, and what its layout wastes."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict, cast

import torch

from fp8_distopt.layout import CHUNK, MIB
from fp8_distopt.optim.buffers import wire
from fp8_distopt.optim.buffers.bucket import Bucket, shard_bytes_per_chunk
from fp8_distopt.optim.buffers.gather_costs import gathered_per_step, weight_bytes_per_chunk
from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer
from fp8_distopt.optim.rules.matrix_batches import Owned, batch_numel, owned_by
from fp8_distopt.optim.rules.muon import Muon

# How many tensors of a batch's size, and of its Gram matrices' size, Newton-Schulz may hold at once.
_OBLONG_COPIES, _SQUARE_COPIES = 4, 3
_GRAM_FORM_COPIES = 8  # of squares, for oblong matrices in FP32


class MuonReport(TypedDict):
    """The operations are those of one plain Newton-Schulz iteration. The other sizes are bytes."""

    matrices: int  # that this rank owns
    flops: int  # on this rank
    mean_flops: float
    slowest_flops: int  # on the rank that has the most in all the engines of its process group
    padding_held: int
    padding_sent: int
    workspace: int  # a bound on the step's temporaries, which `held` does not count


def muon_report(buffer: ParamAndGradBuffer, device: torch.device, backwards: int) -> MuonReport | None:
    """Return None if no parameter is under Muon."""
    buckets, sharding = [b for b in buffer.buckets if isinstance(b.key.rule, Muon)], buffer.sharding
    if not buckets:
        return None
    stacks = [info.matrices for bucket in buckets for info, _ in bucket.members.values() if info.matrices]
    own, slowest = (list(owned_by(rank, buckets)) for rank in (sharding.rank, buffer.loads.slowest()))
    dtype = cast(Muon, buckets[0].key.rule).dtype_on(device)
    return MuonReport(
        matrices=sum(each.matrix_count for each in own),
        flops=sum(each.matrix_count * each.matrices.flops for each in own),
        mean_flops=sum(each.count * each.flops for each in stacks) / sharding.shards,
        slowest_flops=sum(each.matrix_count * each.matrices.flops for each in slowest),
        padding_held=sum(map(_padding_held, buckets)),
        padding_sent=sum(_padding_sent(buffer, bucket, backwards) for bucket in buckets),
        workspace=_workspace(buckets, own, batch_numel(device), dtype),
    )


def sum_muon_reports(reports: Sequence[MuonReport]) -> MuonReport | None:
    """Add up the engines of one rank. They step one after another, so their workspaces do not add up."""
    if not reports:
        return None
    return MuonReport(
        matrices=sum(each["matrices"] for each in reports),
        flops=sum(each["flops"] for each in reports),
        mean_flops=sum(each["mean_flops"] for each in reports),
        slowest_flops=sum(each["slowest_flops"] for each in reports),
        padding_held=sum(each["padding_held"] for each in reports),
        padding_sent=sum(each["padding_sent"] for each in reports),
        workspace=max(each["workspace"] for each in reports),
    )


def format_muon_report(report: MuonReport) -> list[str]:
    own, slowest = (
        flops / max(report["mean_flops"], 1) for flops in (report["flops"], report["slowest_flops"])
    )
    held, sent = report["padding_held"] / MIB, report["padding_sent"] / MIB
    return [
        f"Muon: this rank owns {report['matrices']:,} matrices",
        f"  Newton-Schulz work over the mean: {own:.2f} here, and {slowest:.2f} on the slowest rank",
        f"  Padding: {held:.2f} MiB held, {sent:.2f} sent. Workspace: {report['workspace'] / MIB:.2f} MiB",
    ]


def _padding_held(bucket: Bucket) -> int:
    plan, formats = bucket.plan, bucket.formats
    padding = plan.numel - sum(placement.numel for placement in plan.placements)
    own = plan.own_numel(bucket.rank) - sum(plan.fragment(at, bucket.rank).numel for at in plan.placements)
    weights = 0 if bucket.weights.is_sharded else bucket.weights.buffer.nbytes
    whole = weights + (0 if bucket.grads is None else bucket.grads.nbytes)
    per_chunk = shard_bytes_per_chunk(formats, bucket.grads is None)
    per_chunk += weight_bytes_per_chunk(bucket.key) * bucket.weights.is_sharded
    return whole * padding // plan.numel + own * per_chunk // CHUNK


def _padding_sent(buffer: ParamAndGradBuffer, bucket: Bucket, backwards: int) -> int:
    if not buffer.sharding.communicates:
        return 0
    plan, wire_plan = bucket.plan, buffer.wire_plans[bucket.number]
    used = sum(placement.numel for placement in plan.placements)
    padded = wire.relayed_width(wire_plan) * plan.ranks or plan.numel
    grads = wire.gradient_bytes(bucket.formats, plan, wire_plan) * (backwards if bucket.grads is None else 1)
    weights = gathered_per_step(bucket.weights, backwards)
    return grads * (padded - used) // padded + weights * (plan.numel - used) // plan.numel


def _workspace(buckets: Sequence[Bucket], own: Sequence[Owned], limit: int, dtype: torch.dtype) -> int:
    """The directions of neighbouring buckets, up to `limit` elements, and the iteration on one batch."""
    shards = [bucket.plan.own_numel(bucket.rank) for bucket in buckets]
    directions, counts = min(sum(shards), max(limit, *shards)), Counter[tuple[int, int]]()
    for matrices, count in ((each.matrices, each.matrix_count) for each in own):
        gathers = matrices.tensor_parallel is not None and matrices.tensor_parallel.gathers
        for part in matrices.parts:
            whole = matrices.across_ranks(part)
            # A gather holds the ranks' shards beside the matrix that they make.
            oblong = (_OBLONG_COPIES + 1) * whole.numel if gathers else _OBLONG_COPIES * part.numel
            side = min(whole) if gathers or part == whole else whole[whole.rows != part.rows]
            squares = _GRAM_FORM_COPIES if dtype == torch.float32 and side < max(part) else _SQUARE_COPIES
            counts[whole.numel, oblong + squares * side**2] += count
    batches = (min(count, max(limit // numel, 1)) * each for (numel, each), count in counts.items())
    return (directions + max(batches, default=0)) * dtype.itemsize
