"""The plan of a data-parallel job, as text."""

from __future__ import annotations

import dataclasses

import torch
from torch import nn

from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.optim.memory import memory_report
from fp8_distopt.plan.estimate import lay_out
from fp8_distopt.plan.rows import Row, count_in_fp8, format_rows, megatrons_rows, row_of, variants
from fp8_distopt.plan.step_time import Hardware, StepTime, step_time
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.gpt.trainer import resolve_dtype


def format_plan(
    model: nn.Module, config: TrainConfig, ranks: int, hardware: Hardware | None = None, tokens: int = 0
) -> str:
    device = torch.device("cuda" if config.device == "auto" else config.device)
    model.to(resolve_dtype(config.dtype, device))
    if config.fp8:
        convert_to_fp8(model, config.recipe, transpose_cache=config.transpose_cache)
    count = sum(param.numel() for param in model.parameters())
    in_fp8 = count_in_fp8(model.parameters())
    shards = config.shard_size or ranks

    rows: dict[str, Row] = {}
    times: dict[str, StepTime] = {}
    for name, preset, shard_grads in variants(can_shard=shards > 1):
        choice = dataclasses.replace(config, precision=preset, shard_grads=shard_grads)
        allocation = lay_out(model, choice, ranks, device)
        rows[name] = row_of(memory_report(*allocation, backwards=config.micro_batches))
        if hardware:
            times[name] = step_time(allocation, hardware, tokens, config.micro_batches)
    rows |= megatrons_rows([(count, ranks)], copies=ranks // shards)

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
        "An estimate: 6 operations per parameter and token, an update at memory bandwidth, gathers that",
        "overlap the first forward, and reduce-scatters that overlap their backward, without slowing it.",
    ]
