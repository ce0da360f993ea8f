"""The plan of a NeMo config, as text."""

from __future__ import annotations

import itertools
from dataclasses import replace

import torch
from torch import nn

from fp8_distopt.errors import ConfigError
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim.memory import MemoryReport
from fp8_distopt.plan.estimate import MEGATRON
from fp8_distopt.plan.megatron_estimate import estimate, sharers
from fp8_distopt.plan.megatron_gpt import is_in_fp8, layer_numbers, stage_chunks
from fp8_distopt.plan.table import Row, format_rows, row_of, unit_for
from fp8_distopt.precision import PRESETS
from fp8_distopt.pretrain.nemo.config import NemoConfig
from fp8_distopt.pretrain.nemo.shape import padded_vocab_size, parameter_count
from fp8_distopt.pretrain.nemo.tokenizer import GPT2_SIZE


def vocabulary(config: NemoConfig) -> tuple[int, str | None]:
    """Its padded size, and a warning if that is a guess."""
    tokens, warning = GPT2_SIZE, None
    try:
        tokens = config.shape.vocab_override or config.tokenizer.load(download=False).size
    except ConfigError as error:
        warning = f"{error}. The plan assumes {tokens:,} tokens; model.override_vocab_size sets the number"
    return padded_vocab_size(config.shape, config.parallel, tokens), warning


def format_plan(config: NemoConfig, vocab_size: int, ranks: int) -> str:
    device = torch.device("cpu" if config.device == "cpu" else "cuda")
    micro_batches, parallel = config.micro_batches(ranks), config.parallel
    stages = {span: stage_chunks(config, vocab_size, span[0]) for span in _alike_stages(config)}
    reports = {span: estimate(chunks, config, ranks, device) for span, chunks in stages.items()}
    fullest = max(reports, key=lambda span: reports[span]["held_total"])
    chunks, count = stages[fullest], reports[fullest]["parameters"]

    rows = {"as configured": row_of(reports[fullest])}
    can_shard = parallel.data(ranks) * parallel.context > config.state_copies(ranks)
    for name, shard_grads in itertools.product(PRESETS, (False, True) if can_shard else (False,)):
        optim = replace(config.optim, precision=PRESETS[name], shard_grads=shard_grads)
        report = estimate(chunks, replace(config, optim=optim), ranks, device)
        rows[name + ", shard_grads" * shard_grads] = row_of(report)
    rows |= _megatrons_rows(chunks, config, ranks)

    in_fp8 = sum(p.numel() for chunk in chunks for p in chunk.parameters() if isinstance(p, Fp8Weight))
    whose = f"A rank of {_name(fullest)}, the fullest," if parallel.pipeline > 1 else "A rank"
    lines = [
        f"{parameter_count(config.shape, vocab_size):,} parameters with a vocabulary of {vocab_size:,}, on "
        f"{ranks} rank(s) ({parallel.describe(ranks)}); {micro_batches} micro-batch(es) a step",
        *(_format_stages(reports) if parallel.pipeline > 1 else []),
        "",
        f"{whose} has {count:,} parameters, {in_fp8 / count:.1%} of them in FP8.",
        *format_rows(rows, count),
        "Tensor-, pipeline- and expert-parallel traffic is not counted: it is the same under any optimizer.",
    ]
    return "\n".join(lines)


def _alike_stages(config: NemoConfig) -> list[tuple[int, int]]:
    """The first and last of each run of stages that hold the same shapes."""

    def contents(stage: int) -> object:
        numbers = [n for chunk in range(config.parallel.virtual) for n in layer_numbers(config, stage, chunk)]
        return [(is_in_fp8(config, n), n == 0, n == config.shape.layers - 1) for n in numbers]

    runs = (list(run) for _, run in itertools.groupby(range(config.parallel.pipeline), contents))
    return [(run[0], run[-1]) for run in runs]


def _megatrons_rows(chunks: list[nn.Module], config: NemoConfig, ranks: int) -> dict[str, Row]:
    copies = config.state_copies(ranks)
    sizes = [
        (param.numel(), sharers(config, ranks, name))
        for chunk in chunks
        for name, param in chunk.named_parameters()
    ]
    return {
        name: (
            sum(size * (whole + sharded * copies / among) for size, among in sizes),
            0,
            sum(size * sent for size, among in sizes if among > 1),
        )
        for name, (whole, sharded, sent) in MEGATRON.items()
    }


def _format_stages(reports: dict[tuple[int, int], MemoryReport]) -> list[str]:
    unit, size = unit_for(max(report["parameters"] for report in reports.values()))
    lines = ["", f"{'Each rank of':<20}{'parameters':>16}{f'{unit} held':>13}{f'{unit} sent':>13}"]
    for span, report in reports.items():
        held, sent = report["held_total"] / size, report["sent_total"] / size
        lines.append(f"{_name(span):<20}{report['parameters']:>16,}{held:>13.2f}{sent:>13.2f}")
    return lines


def _name(span: tuple[int, int]) -> str:
    first, last = span
    return f"stage {first}" if first == last else f"stages {first} to {last}"
