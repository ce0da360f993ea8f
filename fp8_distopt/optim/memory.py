"""What the optimizer holds and sends, counted from its live buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

import torch

from fp8_distopt.layout import MIB
from fp8_distopt.optim.holdings import Holdings
from fp8_distopt.optim.narrowed import NarrowedWeights
from fp8_distopt.optim.reducer import sent_bytes
from fp8_distopt.optim.weights import ForeignWeights


class MemoryReport(TypedDict):
    """Bytes on this rank. `sent` counts the buffers handed to collectives in a step with one backward."""

    held: dict[str, int]
    held_total: int
    sent: dict[str, int]
    sent_total: int
    parameters: int


def memory_report(
    holdings: Holdings, other_tables: Sequence[torch.Tensor] = (), staging: int = 0, backwards: int = 1
) -> MemoryReport:
    """All `backwards` but the last are taken to run under `no_sync`."""
    held, sent = _held(holdings, other_tables) | {"staging": staging}, _sent(holdings, backwards)
    return MemoryReport(
        held=held,
        held_total=sum(held.values()),
        sent=sent,
        sent_total=sum(sent.values()),
        parameters=sum(entry.param.numel() for entry in holdings.entries),
    )


def _held(holdings: Holdings, other_tables: Sequence[torch.Tensor]) -> dict[str, int]:
    buckets, shards = holdings.buckets, [bucket.shard for bucket in holdings.buckets]
    weights = [bucket.weights for bucket in buckets]
    tables = [*other_tables, holdings.steps, holdings.squares]
    tables += [table for shard in shards for table in (shard.owners, shard.places)]
    every = (*weights, *holdings.frozen)
    tables += [table for w in every if w.table for table in (w.table.matrices, w.table.tile_matrix)]
    foreign = [w for w in every if isinstance(w, ForeignWeights)]
    tables += [witness for w in foreign if w.watch for witness in w.watch.witnesses]
    copies = [copy for w in foreign for fp8 in w.foreign for copy in fp8.copies()]
    scales = [*holdings.scales.tensors(), *(shard.state_scales for shard in shards)]
    scales += [buffer for w in every for buffer in (w.e8m0, w.cache_e8m0)]
    narrowed = sum(w.exact.nbytes + w.wire.nbytes for w in weights if isinstance(w, NarrowedWeights))
    return {
        "weights": sum(w.buffer.nbytes for w in weights) + narrowed,
        "frozen_weights": sum(w.buffer.nbytes for w in holdings.frozen),
        "transposes": sum(w.cache.nbytes for w in every) + sum(copy.nbytes for copy in copies),
        "gradients": sum((b.shard.grad if b.grads is None else b.grads).nbytes for b in buckets),
        "masters": sum(shard.master.nbytes for shard in shards if shard.master is not shard.weight),
        "moments": sum(slot.nbytes for shard in shards for slot in shard.state),
        "scales": sum(tensor.nbytes for tensor in scales),
        "tables": sum(table.nbytes for table in tables),
        "gradient_pool": holdings.pool.nbytes,
        "wire_pool": holdings.wires.nbytes,
    }


def _sent(holdings: Holdings, backwards: int) -> dict[str, int]:
    buckets, sharing = holdings.buckets, holdings.sharing
    sent = dict.fromkeys(("gradients", "weights", "between_replicas", "scalars"), 0)
    if sharing.scatters:
        sent["gradients"] = sum(
            (backwards if b.grads is None else 1) * sent_bytes(b.formats, b.plan.numel, sharing.shards)
            for b in buckets
        )
        sent["weights"] = sum(part.nbytes for bucket in buckets for part in bucket.weights.gathered())
    if sharing.replicas > 1:
        sent["between_replicas"] = sum(
            sent_bytes(b.formats, b.plan.shard_numel, sharing.replicas) + b.shard.grad.nbytes for b in buckets
        )
    if sharing.scatters or sharing.replicas > 1:
        amaxes = holdings.scales.table.amax_bits.nbytes * any(bucket.agrees for bucket in buckets)
        sent["scalars"] = (1 + len(holdings.entries)) * holdings.squares.itemsize + amaxes
    return sent


def format_memory_report(report: MemoryReport) -> str:
    lines = []
    for title, sizes in (("Held on this rank", report["held"]), ("Sent per step", report["sent"])):
        lines.append(f"{title:<20}{'MiB':>12}{'bytes/parameter':>18}")
        rows = {kind: size for kind, size in sizes.items() if size} | {"total": sum(sizes.values())}
        for kind, size in rows.items():
            per_parameter = size / max(report["parameters"], 1)
            lines.append(f"  {kind.replace('_', ' '):<18}{size / MIB:>12.2f}{per_parameter:>18.2f}")
    return "\n".join(lines)
