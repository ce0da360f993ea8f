"""Formats a plan: one row for each precision preset, and one for each of Megatron's settings."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial

import torch
from torch import nn

from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.layout import MIB
from fp8_distopt.optim.memory import MemoryReport
from fp8_distopt.plan.buffers import (
    Allocation,
    Nodes,
    allocate_model,
    allocate_stage,
    rank_report,
)
from fp8_distopt.plan.hardware import Hardware
from fp8_distopt.plan.megatron_gpt import build_chunk, chunk_specs
from fp8_distopt.plan.models import require_countable, require_few_tensors
from fp8_distopt.plan.recommend import MARGIN, Choice, best_by_precision, pick
from fp8_distopt.plan.startup import startup_peak
from fp8_distopt.plan.step_time import step_time
from fp8_distopt.plan.traffic import bytes_leaving
from fp8_distopt.precision import PRESETS, resolve_precision
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.gpt.trainer import resolve_dtype
from fp8_distopt.pretrain.nemo.config import NemoConfig
from fp8_distopt.pretrain.nemo.config.shape import parameter_count

# Megatron's bytes per parameter, from its docs and its dtypes: (replicated, sharded, sent).
_MEGATRON = {
    "Megatron": (6, 12, 6),
    "Megatron, FP8 gather": (6, 12, 5),
    "Megatron, lowest setting": (4, 4, 4),
}
_LAYER_WISE = 6, 8, 6  # the same for a matrix under its layer-wise Muon, which has one moment
_REPLICATED = None, "shard_grads"  # the options under which every rank holds all weights
_POOLS = "gradient_pool", "wire_pool", "weight_pool"
_TIME_COLUMNS = ("compute", "casts", "update", "communication", "exposed", "step")
_TIME_NOTE = """
An estimate: 6 operations per parameter and token, casts and an update at memory bandwidth, gathers
that overlap the pass that needs them, and reductions that overlap their backward, without slowing it."""
_MEMORY_NOTE = """
Held: weights, gradients and state, without activations. Sent: each bucket, as it travels. Start-up: the peak
while building (for shard_params, from meta). Megatron's rows are formulas, without replicas' traffic."""
_MUON_NOTE = """
The update waits for the rank with the most Newton-Schulz work. The workspace is temporary, and not in Held.
Megatron's row is its mean, without the padding that makes its shards equal."""

Variants = dict[str, list[Allocation]]  # a rank's engines, for each row


def data_parallel_plan(
    model: nn.Module,
    config: TrainConfig,
    ranks: int,
    nodes: Nodes,
    hardware: Hardware | None,
    given: Collection[str],
    changed: float,
) -> Iterator[str]:
    """Yield the lines of the plan for a meta model, which is converted in place.

    `given` names the keys that the user has set, which all rows keep. `changed` is the share of the FP8
    codes that a step changes.
    """
    require_countable(sum(param.numel() for param in model.parameters()))
    device = torch.device("cuda" if config.device == "auto" else config.device)
    model.to(resolve_dtype(config.dtype, device))
    if config.fp8:
        convert_to_fp8(model, config.recipe, transpose_cache=config.transpose_cache)
    shards, micro_batches = config.shard_size or ranks, config.micro_batches

    allocate_plain = cache(partial(allocate_model, model, ranks=ranks, device=device, nodes=nodes))

    def allocate(variant: TrainConfig) -> Allocation:
        plain = dataclasses.replace(
            variant, gather_changes=False, shard_grads=variant.shard_grads or variant.shard_params
        )
        return allocate_plain(plain)._replace(changed=changed if variant.gather_changes else None)

    options: Sequence[str | None] = _REPLICATED if shards > 1 else [None]
    if config.shard_params:
        options = ["shard_params"]
    elif shards > 1 and "shard_params" not in given and not config.gather_changes and device.type != "xla":
        options = [*options, "shard_params"]
    variants: Variants = {}
    for name, preset, option in _variants(options):
        variant = dataclasses.replace(
            config, precision=preset, shard_grads=option is not None, shard_params=option == "shard_params"
        )
        variants[name] = [allocate(variant)]

    params = list(model.parameters())
    yield (
        f"{_describe(params)}, on {ranks} rank(s) with the state sharded over {shards}; "
        f"{micro_batches} micro-batch(es) a step"
    )
    yield from _memory_table(variants, micro_batches)
    yield from _muon_table(variants, micro_batches)
    if 1 < nodes.size < ranks:
        yield from _link_table(variants, micro_batches, nodes)
    if hardware:
        yield f"\n{'Estimated ms':<26}" + "".join(f"{column:>14}" for column in _TIME_COLUMNS)
        for name, (allocation,) in variants.items():
            times = step_time(allocation, hardware, micro_batches)
            yield f"{name:<26}" + "".join(f"{seconds * 1e3:>14.1f}" for seconds in times)
        yield _TIME_NOTE
        if hardware.assumed:
            yield f"It assumes the defaults {hardware.assumed}."
        choices = best_by_precision(allocate, config, given, hardware)
        yield from _recommendation(choices, hardware, _unit(sum(param.numel() for param in params)), changed)


def megatron_plan(
    config: NemoConfig,
    vocab_size: int,
    is_guess: bool,
    ranks: int,
    nodes: Nodes,
    micro_batches: int,
    changed: float,
) -> Iterator[str]:
    """Yield the lines of the plan for a NeMo config. The table is for the stage that holds the most bytes."""
    device = torch.device("cpu" if config.device == "cpu" else "cuda")
    parallel = config.parallel
    count, experts = parameter_count(config.shape, vocab_size), config.shape.experts
    require_countable(count)
    mlps = experts.count // parallel.expert if experts else 1
    require_few_tensors(config.shape.layers // parallel.pipeline * (4 + 2 * mlps))
    stages = dict(_distinct_stages(config, vocab_size))

    def allocate(stage: str, variant: NemoConfig) -> list[Allocation]:
        engines = allocate_stage(stages[stage], variant, ranks, device, nodes)
        return [each._replace(changed=changed if config.optim.gather_changes else None) for each in engines]

    engines = {name: allocate(name, config) for name in stages}
    by_stage = {name: rank_report(each, micro_batches) for name, each in engines.items()}
    largest = max(by_stage, key=lambda name: by_stage[name]["held_total"])

    variants, replicas = {"as configured": engines[largest]}, config.state_copies(ranks)
    can_shard = parallel.data(ranks) * parallel.context > replicas
    for name, preset, option in _variants(_REPLICATED if can_shard else [None]):
        precision = resolve_precision(preset, config.optim.wire)
        optim = config.optim.replace(precision=precision, shard_grads=option == "shard_grads")
        variants[name] = allocate(largest, config.replace(optim=optim))

    yield (
        f"{count:,} parameters with a {'guessed ' * is_guess}vocabulary of {vocab_size:,}, on "
        f"{ranks} rank(s) ({parallel.describe(ranks)}); {micro_batches} micro-batch(es) a step"
    )
    if parallel.pipeline > 1:
        yield from _stage_table(by_stage, engines)
    named = [pair for chunk in stages[largest] for pair in chunk.named_parameters()]
    subject = f"A rank of {largest}, the largest," if parallel.pipeline > 1 else "A rank"
    yield f"\n{subject} has {_describe([param for _, param in named])}."
    yield from _memory_table(variants, micro_batches)
    yield "Tensor-, pipeline- and expert-parallel traffic is not counted: it is the same under any optimizer."
    yield from _muon_table(variants, micro_batches)
    if 1 < nodes.size < ranks:
        yield from _link_table(variants, micro_batches, nodes)


def _variants(options: Sequence[str | None]) -> Iterator[tuple[str, str, str | None]]:
    """Yield each row's name, its precision preset, and the option that it turns on."""
    for preset, option in itertools.product(PRESETS, options):
        yield f"{preset}, {option}" if option else preset, preset, option


def _distinct_stages(config: NemoConfig, vocab_size: int) -> Iterator[tuple[str, list[nn.Module]]]:
    """Yield the name and model chunks of each run of pipeline stages that hold the same shapes."""
    build = cache(partial(build_chunk, config, vocab_size))
    for specs, run in itertools.groupby(range(config.parallel.pipeline), partial(chunk_specs, config)):
        first, *rest = run
        yield f"stages {first} to {rest[-1]}" if rest else f"stage {first}", list(map(build, specs))


def _describe(params: Sequence[torch.Tensor]) -> str:
    count = sum(param.numel() for param in params)
    in_fp8 = sum(param.numel() for param in params if isinstance(param, Fp8Weight))
    return f"{count:,} parameters, {in_fp8 / count:.1%} of them in FP8"


def _stage_table(reports: dict[str, MemoryReport], engines: Variants) -> Iterator[str]:
    unit, size = _unit(max(report["parameters"] for report in reports.values()))
    yield f"\n{'Each rank of':<20}{'parameters':>16}" + "".join(
        f"{f'{unit} {column}':>16}" for column in ("held", "sent", "at start-up")
    )
    for name, report in reports.items():
        cells = report["held_total"], report["sent_total"], startup_peak(engines[name], report["held_total"])
        yield f"{name:<20}{report['parameters']:>16,}" + "".join(f"{cell / size:>16.2f}" for cell in cells)


def _memory_table(variants: Variants, micro_batches: int) -> Iterator[str]:
    rows: dict[str, tuple[float, float, float, float | None]] = {}
    for name, engines in variants.items():
        report = rank_report(engines, micro_batches)
        total, pooled = report["held_total"], sum(report["held"].get(pool, 0) for pool in _POOLS)
        peak = startup_peak(engines, total, from_meta=engines[0].buffer.sharding.shard_params)
        rows[name] = total, pooled, report["sent_total"], peak
    params = [(info, each.buffer.sharding) for each in engines for info in each.buffer.table]
    has_owners = any(info.matrices for info, _ in params)
    for name, costs in ({"Megatron, layer-wise": _MEGATRON["Megatron"]} if has_owners else _MEGATRON).items():
        held = sent = 0.0
        for info, sharding in params:
            replicated, sharded, on_wire = _LAYER_WISE if info.matrices else costs
            held += info.param.numel() * (replicated + sharded / sharding.shards)
            sent += info.param.numel() * on_wire * (sharding.shards * sharding.replicas > 1)
        rows[name] = held, 0, sent, None

    count, holder = report["parameters"], "the fullest" if has_owners else "each"
    unit, size = _unit(count)
    yield f"\n{'':<26}{f'Held on {holder} rank':^36}{'Sent per step':^26}{'Start-up':>11}"
    yield f"{'':<26}{unit:>10}{'in pools':>13}{'bytes/param':>13}{unit:>13}{'bytes/param':>13}{unit:>11}"
    for name, (held, pools, sent, at_start) in rows.items():
        memory = f"{held / size:>10.2f}{pools / size:>13.2f}{held / count:>13.2f}"
        startup = "" if at_start is None else f"{at_start / size:>11.2f}"
        yield f"{name:<26}{memory}{sent / size:>13.2f}{sent / count:>13.2f}{startup}"
    yield _MEMORY_NOTE


def _muon_table(variants: Variants, micro_batches: int) -> Iterator[str]:
    reports = {name: rank_report(engines, micro_batches) for name, engines in variants.items()}
    if (muon := (first := next(iter(reports.values()))).get("muon")) is None:
        return
    (unit, size), count = _unit(first["parameters"]), first["parameters"]
    slowest = muon["slowest_flops"] / max(muon["mean_flops"], 1)
    yield f"\nMuon: the slowest rank has {slowest:.2f} times the mean Newton-Schulz work."
    yield f"{'':<26}{'Held, bytes/param':>26}{'Padding, MiB':>26}{'Workspace':>13}"
    yield f"{'':<26}" + "".join(f"{column:>13}" for column in ("mean", "fullest", "held", "sent", unit))
    for name, report in reports.items():
        muon, fullest = report["muon"], report["held_total"]
        mean = fullest - sum(engine.surplus for engine in variants[name])
        padding = muon["padding_held"] / MIB, muon["padding_sent"] / MIB
        cells = mean / count, fullest / count, *padding, muon["workspace"] / size
        yield f"{name:<26}" + "".join(f"{cell:>13.2f}" for cell in cells)
    yield _MUON_NOTE


def _link_table(variants: Variants, micro_batches: int, nodes: Nodes) -> Iterator[str]:
    unit, size = _unit(rank_report(next(iter(variants.values())))["parameters"])
    modes = ("flat",) if nodes.flat else ("flat", "two levels")
    width = 13 * len(modes)
    yield f"\n{f'{unit} that leave a node of':<26}{'Gradients':>{width}}{'Weights':>{width}}"
    yield f"{f'{nodes.size} ranks, per step':<26}" + "".join(f"{mode:>13}" for mode in modes * 2)
    for name, engines in variants.items():
        leaving = [[bytes_leaving(each, micro_batches, mode == "flat") for each in engines] for mode in modes]
        cells = [sum(each[kind] for each in by_engine) for kind in range(2) for by_engine in leaving]
        yield f"{name:<26}" + "".join(f"{cell * nodes.size / size:>13.2f}" for cell in cells)


def _recommendation(
    choices: Sequence[Choice], hardware: Hardware, unit: tuple[str, int], changed: float
) -> Iterator[str]:
    width = max(70, *(len(str(each)) for each in choices))
    yield f"\n{'The best options for each precision':<{width}}{'step, ms':>12}{f'{unit[0]} held':>12}"
    for each in choices:
        note = "  over --max-held" * (each.held > hardware.max_held)
        yield f"{each!s:<{width}}{each.seconds * 1e3:>12.1f}{each.held / unit[1]:>12.2f}{note}"
    if (best := pick(choices, hardware)) is None:
        yield "\nNothing fits --max-held. Shard over more ranks, or add tensor or pipeline parallelism."
        return
    yield f"\nRecommended: {best}"
    yield f"It is the most exact one within {MARGIN:.0%} of the fastest."
    if best.config.gather_changes:
        yield f"That assumes that a step changes {changed * 100:g}% of the FP8 codes, which --changed sets."
    if best.config.wire == "int4":
        yield "The 4-bit wire adds noise to the gradients, so compare the loss on your own model."


def _unit(parameters: int) -> tuple[str, int]:
    return ("GiB", 2**30) if parameters >= 2**28 else ("MiB", 2**20)
