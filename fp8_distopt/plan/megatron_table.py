"""The plan of a NeMo config, as text."""

from __future__ import annotations

import itertools
from functools import cache, partial

import torch

from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.memory import MemoryReport
from fp8_distopt.plan.megatron_estimate import copies_of, estimate
from fp8_distopt.plan.megatron_gpt import build_chunk, stage_contents
from fp8_distopt.plan.rows import count_in_fp8, format_rows, megatrons_rows, row_of, unit_for, variants
from fp8_distopt.precision import PRESETS
from fp8_distopt.pretrain.nemo.config import NemoConfig
from fp8_distopt.pretrain.nemo.config.shape import padded_vocab_size, parameter_count
from fp8_distopt.pretrain.nemo.config.tokenizer import GPT2_SIZE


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
    build = cache(partial(build_chunk, config, vocab_size))  # most chunks are alike
    stages = {span: list(map(build, stage_contents(config, span[0]))) for span in _alike_stages(config)}
    reports = {span: estimate(chunks, config, ranks, device) for span, chunks in stages.items()}
    fullest = max(reports, key=lambda span: reports[span]["held_total"])
    chunks, count = stages[fullest], reports[fullest]["parameters"]

    rows = {"as configured": row_of(reports[fullest])}
    copies = config.state_copies(ranks)
    for name, preset, shard_grads in variants(can_shard=parallel.data(ranks) * parallel.context > copies):
        optim = config.optim.replace(precision=PRESETS[preset], shard_grads=shard_grads)
        rows[name] = row_of(estimate(chunks, config.replace(optim=optim), ranks, device))
    named = [pair for chunk in chunks for pair in chunk.named_parameters()]
    rows |= megatrons_rows([(param.numel(), copies_of(config, ranks, name)) for name, param in named], copies)

    in_fp8 = count_in_fp8(param for _, param in named)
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
    stages = range(config.parallel.pipeline)
    runs = (list(run) for _, run in itertools.groupby(stages, partial(stage_contents, config)))
    return [(run[0], run[-1]) for run in runs]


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
