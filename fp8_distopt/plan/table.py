"""The plan as text."""

from __future__ import annotations

import dataclasses

import torch
from torch import nn

from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim.memory import MemoryReport, memory_report
from fp8_distopt.plan.estimate import MEGATRON, lay_out
from fp8_distopt.plan.step_time import Hardware, StepTime, step_time
from fp8_distopt.precision import PRESETS
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.trainer import resolve_dtype

Row = tuple[float, float, float]  # bytes held, of them in pools, and sent


def format_plan(
    model: nn.Module, config: TrainConfig, ranks: int, hardware: Hardware | None = None, tokens: int = 0
) -> str:
    device = torch.device("cuda" if config.device == "auto" else config.device)
    model.to(resolve_dtype(config.dtype, device))
    if config.fp8:
        convert_to_fp8(model, config.recipe, transpose_cache=config.transpose_cache)
    count = sum(param.numel() for param in model.parameters())
    in_fp8 = sum(param.numel() for param in model.parameters() if isinstance(param, Fp8Weight))
    shards = config.shard_size or ranks

    rows: dict[str, Row] = {}
    times: dict[str, StepTime] = {}
    for precision in PRESETS:
        for shard_grads in (False, True) if shards > 1 else (False,):
            choice = dataclasses.replace(config, precision=precision, shard_grads=shard_grads)
            name, holdings = precision + ", shard_grads" * shard_grads, lay_out(model, choice, ranks, device)
            rows[name] = row_of(memory_report(holdings, backwards=config.micro_batches))
            if hardware:
                times[name] = step_time(holdings, hardware, tokens, config.micro_batches)
    for name, (whole, sharded, sent) in MEGATRON.items():
        rows[name] = (count * (whole + sharded / shards), 0, count * sent * (ranks > 1))

    title = (
        f"{count:,} parameters, {in_fp8 / count:.1%} of them in FP8, on {ranks} rank(s) "
        f"with the state sharded over {shards}; {config.micro_batches} micro-batch(es) a step"
    )
    return "\n".join([title, *format_rows(rows, count), *(_format_times(times) if times else [])])


def _format_times(times: dict[str, StepTime]) -> list[str]:
    headings = ("compute", "update", "communication", "of it exposed", "step")
    return [
        "",
        f"{'Estimated ms':<26}" + "".join(f"{heading:>15}" for heading in headings),
        *(
            f"{name:<26}" + "".join(f"{seconds * 1e3:>15.1f}" for seconds in (*time, time.total))
            for name, time in times.items()
        ),
        "",
        "An estimate: 6 operations per parameter and token, an update at the memory's bandwidth, gathers",
        "that overlap the first forward, and reduce-scatters that overlap their backward, without slowing it.",
    ]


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
