"""What the optimizer holds and sends, counted from its live buffers."""

from __future__ import annotations

from typing import TypedDict

from fp8_distopt.layout import MIB
from fp8_distopt.optim.engine import Engine


class MemoryReport(TypedDict):
    """Bytes on this rank. `sent` counts the buffers handed to collectives in a step with one backward."""

    held: dict[str, int]
    held_total: int
    sent: dict[str, int]
    sent_total: int
    parameters: int


def memory_report(engine: Engine) -> MemoryReport:
    buckets, shards = engine.buckets, [bucket.shard for bucket in engine.buckets]
    weights = [bucket.weights for bucket in buckets]
    tables = [engine.hyper.table, *engine.update.tables(), *(shard.owners for shard in shards)]
    held = {
        "weights": sum(w.buffer.nbytes for w in weights),
        "frozen_weights": sum(w.buffer.nbytes for w in engine.frozen),
        "transposes": sum(w.cache.nbytes for w in (*weights, *engine.frozen)),
        "gradients": sum(bucket.grads.nbytes for bucket in buckets),
        "masters": sum(shard.master.nbytes for shard in shards if shard.master is not shard.weight),
        "moments": sum(shard.exp_avg.nbytes + shard.exp_avg_sq.nbytes for shard in shards),
        "tables": sum(table.untyped_storage().nbytes() for table in tables),
        "staging": engine.transport.staging_bytes(),
    }
    sent = {
        "gradients": held["gradients"],
        "weights": held["weights"],
        "scalars": engine.update.reduced_bytes(),
    }
    if not engine.communicates:
        sent = dict.fromkeys(sent, 0)
    return MemoryReport(
        held=held,
        held_total=sum(held.values()),
        sent=sent,
        sent_total=sum(sent.values()),
        parameters=sum(entry.param.numel() for entry in engine.entries),
    )


def format_memory_report(report: MemoryReport) -> str:
    lines = []
    for title, sizes in (("Held on this rank", report["held"]), ("Sent per step", report["sent"])):
        lines.append(f"{title:<20}{'MiB':>12}{'bytes/parameter':>18}")
        rows = {kind: size for kind, size in sizes.items() if size} | {"total": sum(sizes.values())}
        for kind, size in rows.items():
            per_parameter = size / max(report["parameters"], 1)
            lines.append(f"  {kind.replace('_', ' '):<18}{size / MIB:>12.2f}{per_parameter:>18.2f}")
    return "\n".join(lines)
