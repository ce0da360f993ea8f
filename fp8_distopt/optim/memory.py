"""The memory report: what the optimizer holds and sends, counted from its live buffers."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import torch

from fp8_distopt.layout import MIB
from fp8_distopt.optim.buffers.bucket import Bucket
from fp8_distopt.optim.buffers.gather_costs import gathered_per_step
from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer
from fp8_distopt.optim.buffers.pool import buffer_sizes
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.optim.buffers.wire import gradient_bytes, sent_bytes
from fp8_distopt.optim.muon_report import MuonReport, format_muon_report, muon_report, sum_muon_reports
from fp8_distopt.optim.weights.change_gather import ChangeBytes
from fp8_distopt.optim.weights.fp8_scales import Fp8Scales

_HEADINGS = ("weights", "frozen_weights", "transposes", "gradients", "masters", "moments", "scales", "tables")


class _Optional(TypedDict, total=False):
    muon: MuonReport  # only if a parameter is under Muon


class MemoryReport(_Optional):
    """Bytes on this rank. `sent` counts each bucket as it travels, in a step with one backward."""

    held: dict[str, int]
    held_total: int
    sent: dict[str, int]
    sent_total: int
    parameters: int


def memory_report(
    buffer: ParamAndGradBuffer,
    scales: Fp8Scales,
    tables: Sequence[torch.Tensor] = (),
    staging: int = 0,
    backwards: int = 1,
    device: torch.device | None = None,
    outside: Sequence[tuple[ParamAndGradBuffer, Fp8Scales]] = (),
    changes: ChangeBytes | None = None,
) -> MemoryReport:
    """Count one engine's bytes. All `backwards` but the last are assumed to run under `no_sync`.

    A plan, whose buffers are on the meta device, passes the `device` that it is for. `outside` has the
    frozen weights that `shard_params` has sharded although the optimizer was not given them.
    """
    held = Counter(_held(buffer, scales, tables) | {"staging": staging})
    sent, storages = _sent(buffer, scales, backwards), buffer.storages
    for other, other_scales in outside:
        held.update(_held(other, other_scales, ()))
        storages += other.storages
    if sharded := [weights for weights in storages if weights.is_sharded]:
        held["weight_pool"] = _weight_pool(sharded, buffer.cap_bytes)
        sent["weights"] += sum(gathered_per_step(weights, backwards) for weights in sharded)
    if changes is not None:
        held["last_sent_weights"] = changes.held
        sent["weights"] -= changes.saved
    parameters = sum(info.param.numel() for weights in storages for info, _ in weights.members)
    muon = muon_report(buffer, device or buffer.table.device, backwards)
    return _report(dict(held), sent, parameters, muon)


def bucket_bytes(weights: WeightStorage, bucket: Bucket | None) -> Counter[str]:
    """Count one bucket's tensors under the report's headings. Frozen weights have no `bucket`."""
    tensors = [*weights.tensors_by_category().items()]
    if bucket is not None:
        shard = bucket.shard
        tensors += [
            ("gradients", [shard.grad if bucket.grads is None else bucket.grads]),
            ("masters", [] if shard.master is shard.weight else [shard.master]),
            ("moments", [*shard.state]),
            ("scales", [shard.state_scales]),
            ("tables", [shard.param_ids, shard.chunk_ids]),
        ]
    held = Counter[str]()
    for heading, listed in tensors:
        held[heading] += sum(tensor.nbytes for tensor in listed)
    return held


def sum_reports(reports: Sequence[MemoryReport]) -> MemoryReport:
    """Add up the reports of the engines on one rank."""
    held, sent = Counter[str](), Counter[str]()
    for report in reports:
        held.update(report["held"])
        sent.update(report["sent"])
    muon = sum_muon_reports([report["muon"] for report in reports if "muon" in report])
    return _report(dict(held), dict(sent), sum(report["parameters"] for report in reports), muon)


def format_memory_report(report: MemoryReport) -> str:
    lines = []
    for title, sizes in (("Held on this rank", report["held"]), ("Sent per step", report["sent"])):
        lines.append(f"{title:<20}{'MiB':>12}{'bytes/parameter':>18}")
        rows = {kind: size for kind, size in sizes.items() if size} | {"total": sum(sizes.values())}
        for kind, size in rows.items():
            per_parameter = size / max(report["parameters"], 1)
            lines.append(f"  {kind.replace('_', ' '):<18}{size / MIB:>12.2f}{per_parameter:>18.2f}")
    if "muon" in report:
        lines += format_muon_report(report["muon"])
    return "\n".join(lines)


def _report(
    held: dict[str, int], sent: dict[str, int], parameters: int, muon: MuonReport | None
) -> MemoryReport:
    report = MemoryReport(
        held=held,
        held_total=sum(held.values()),
        sent=sent,
        sent_total=sum(sent.values()),
        parameters=parameters,
    )
    if muon is not None:
        report["muon"] = muon
    return report


def _held(buffer: ParamAndGradBuffer, scales: Fp8Scales, tables: Sequence[torch.Tensor]) -> dict[str, int]:
    held = Counter(dict.fromkeys(_HEADINGS, 0))
    for bucket in buffer.buckets:
        held.update(bucket_bytes(bucket.weights, bucket))
    for weights in buffer.frozen:
        held.update(bucket_bytes(weights, None))
    held["scales"] += sum(tensor.nbytes for tensor in scales.tensors())
    held["tables"] += sum(tensor.nbytes for tensor in (*tables, buffer.steps, buffer.chunk_squares))
    return dict(held) | {"gradient_pool": buffer.grad_pool.nbytes, "wire_pool": buffer.wire_pool.nbytes}


def _weight_pool(sharded: Sequence[WeightStorage], cap_bytes: int) -> int:
    """At the end of forward, when the buckets that are kept for backward have memory too."""
    pooled = [weights.gathered_bytes for weights in sharded if not weights.is_kept_for_backward]
    return sum(buffer_sizes(pooled, cap_bytes)) + sum(w.gathered_bytes for w in sharded) - sum(pooled)


def _sent(buffer: ParamAndGradBuffer, scales: Fp8Scales, backwards: int) -> dict[str, int]:
    buckets, sharding = buffer.buckets, buffer.sharding
    sent = dict.fromkeys(("gradients", "weights", "between_replicas", "scalars"), 0)
    if sharding.communicates:
        sent["gradients"] = sum(
            (backwards if b.grads is None else 1) * gradient_bytes(b.formats, b.plan, plan)
            for b, plan in zip(buckets, buffer.wire_plans, strict=True)
        )
        whole = (bucket.weights for bucket in buckets if not bucket.weights.is_sharded)
        sent["weights"] = sum(gathered_per_step(weights, backwards) for weights in whole)
    if sharding.replicas > 1:
        sent["between_replicas"] = sum(
            sent_bytes(b.formats, b.shard.grad.numel(), sharding.replicas) + b.shard.grad.nbytes
            for b in buckets
        )
    if sharding.communicates or sharding.replicas > 1:
        shares_scales = any(b.key.fp8_format and not b.key.local_scales for b in buckets)
        norm = (1 + len(buffer.table)) * buffer.chunk_squares.itemsize
        sent["scalars"] = norm + scales.table.amax_bits.nbytes * shares_scales
    if sharding.communicates:
        sent["scalars"] += sum(table.nbytes for b in buckets for table in b.weights.buffers_to_reduce())
    return sent
