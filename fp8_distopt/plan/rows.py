"""The table that every plan has: a row for each of our presets, and for each of Megatron's settings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch

from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim.memory import MemoryReport
from fp8_distopt.precision import PRESETS

Row = tuple[float, float, float]  # bytes held, of them in pools, and sent

# Megatron's published bytes per parameter: (held on each rank, held in shards, sent).
_MEGATRON = {
    "Megatron": (6, 12, 6),
    "Megatron, FP8 gather": (6, 12, 5),
    "Megatron, lowest setting": (4, 4, 4),
}


def variants(can_shard: bool) -> Iterator[tuple[str, str, bool]]:
    """Each row's name, preset and `shard_grads`."""
    for preset in PRESETS:
        yield preset, preset, False
        if can_shard:
            yield f"{preset}, shard_grads", preset, True


def megatrons_rows(sizes: Sequence[tuple[int, int]], copies: int) -> dict[str, Row]:
    """Each size is a count of parameters, and of the ranks that have them. Those hold `copies` states."""
    return {
        name: (
            sum(size * (whole + sharded * copies / among) for size, among in sizes),
            0,
            sum(size * sent for size, among in sizes if among > 1),
        )
        for name, (whole, sharded, sent) in _MEGATRON.items()
    }


def count_in_fp8(params: Iterable[torch.Tensor]) -> int:
    return sum(param.numel() for param in params if isinstance(param, Fp8Weight))


def row_of(report: MemoryReport) -> Row:
    held = report["held"]
    return report["held_total"], held["gradient_pool"] + held["wire_pool"], report["sent_total"]


def unit_for(count: int) -> tuple[str, int]:
    return ("GiB", 2**30) if count >= 2**28 else ("MiB", 2**20)


def format_rows(rows: dict[str, Row], count: int) -> list[str]:
    unit, size = unit_for(count)
    lines = [
        "",
        f"{'':<26}{'Held on each rank':^36}{'Sent per step':^26}".rstrip(),
        f"{'':<26}{unit:>10}{'of it pools':>13}{'bytes/param':>13}{unit:>13}{'bytes/param':>13}",
    ]
    for name, (held, pools, handed) in rows.items():
        holding = f"{held / size:>10.2f}{pools / size:>13.2f}{held / count:>13.2f}"
        lines.append(f"{name:<26}{holding}{handed / size:>13.2f}{handed / count:>13.2f}")
    lines += [
        "",
        "Held: weights, gradients and optimizer state, without activations. Sent: the buffers handed to",
        "collectives. Megatron's rows are its published formulas, which count no traffic between replicas.",
    ]
    return lines
