"""The `convergence` benchmark: a GPT's validation loss under each recipe and preset, against BF16."""

import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from fp8_distopt.bench.baselines.mixed_precision import MixedPrecisionOptimizer
from fp8_distopt.bench.traffic import Traffic
from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.gpt.job import GptJob
from fp8_distopt.pretrain.gpt.trainer import Trainer, build_optimizer
from fp8_distopt.pretrain.output import archive_earlier_run
from fp8_distopt.pretrain.plot import save_figure
from fp8_distopt.pretrain.ranks import RankInfo

# nanoGPT's character-level schedule. With the demo's faster one, runs drift apart by several percent.
_SCHEDULE: dict[str, Any] = {"steps": 660, "lr": 1e-3, "warmup_steps": 100, "beta2": 0.99}
CONFIG = TrainConfig(layers=3, width=160, heads=5, val_interval=110, val_batches=32, **_SCHEDULE)
BASELINES = {"adamw": "BF16, FP32 AdamW", "muon": "BF16, torch's Muon"}
RESULTS_FILE, PLOT_FILE = "convergence.json", "convergence.png"
SWEEP_FILE = "sweep.json"

Curve = dict[int, float]  # validation loss by step
Results = dict[str, list[Curve]]  # one curve for each seed; the baseline is first


def require_keys_apply(config: TrainConfig, is_sweep: bool) -> None:
    """Call it before the ranks start, so that the error is printed once."""
    if is_sweep:
        _refuse_link_keys(config, "with --rates, which trains only the baseline. Leave it out")
    if config.gather_changes and config.shard_size == 1:
        raise ConfigError("gather_changes has no effect with shard_size=1, which gathers nothing. Drop one.")


def compare(
    seeds: int, formats: Sequence[tuple[str, str]], job: GptJob, rank_info: RankInfo, device: torch.device
) -> None:
    """Collective. Train the baseline and each (recipe, preset) from every seed. Rank 0 reports."""
    if rank_info.world_size == 1:
        _refuse_link_keys(job.config, "on one rank, which sends nothing. Pass --nproc 2, or leave it out")
    config, corpus, is_rank0 = job.config, job.load_data(), rank_info.rank == 0
    variants = {BASELINES[config.optimizer]: _baseline(config)}
    for recipe, precision in formats:
        variants[f"{recipe}, {precision}"] = dataclasses.replace(config, recipe=recipe, precision=precision)
    if is_rank0:
        archive_earlier_run(job.out, (RESULTS_FILE, PLOT_FILE))
        print(f"Convergence: {_describe(config, corpus, rank_info, device)}, {seeds} seed(s)", flush=True)
    results: Results = {name: [] for name in variants}
    ranks = rank_info.world_size
    has_one_group = 1 < ranks == (config.shard_size or ranks)
    counted = list(variants)[1:] if has_one_group else []
    traffic = {name: Traffic(ranks, config.micro_batches, device) for name in counted}
    for seed in range(config.seed, config.seed + seeds):
        for name, variant in variants.items():
            curve = _train(dataclasses.replace(variant, seed=seed), corpus, device, traffic.get(name))
            results[name].append(curve)
            if is_rank0:
                print(f"  seed {seed}, {name}: {curve[config.steps]:.4f}", flush=True)
                _save(results, config, job.out / RESULTS_FILE)
    if is_rank0:
        save_figure(_figure(results), job.out / PLOT_FILE)
        print(f"\n{format_results(results)}")
        for name, sent in traffic.items():
            print(f"Bytes sent in a step with {name}: {sent}")
        print(f"Curves: {job.out / PLOT_FILE}")


def sweep(rates: Sequence[float], job: GptJob, rank_info: RankInfo, device: torch.device) -> None:
    """Collective. Train the baseline at each peak learning rate, from one seed. Rank 0 reports."""
    config, corpus, is_rank0 = _baseline(job.config), job.load_data(), rank_info.rank == 0
    if is_rank0:
        archive_earlier_run(job.out, (SWEEP_FILE,))
        print(f"Learning rates: {_describe(config, corpus, rank_info, device)}", flush=True)
    curves: dict[float, Curve] = {}
    for lr in rates:
        curves[lr] = _train(dataclasses.replace(config, lr=lr), corpus, device)
        if is_rank0:
            print(f"  lr={lr:g}: {curves[lr][config.steps]:.4f}", flush=True)
            _save({f"lr={lr:g}": [curve] for lr, curve in curves.items()}, config, job.out / SWEEP_FILE)
    if is_rank0:
        print(describe_best_rate({lr: curve[config.steps] for lr, curve in curves.items()}))


def describe_best_rate(losses: dict[float, float]) -> str:
    if not (finite := {lr: loss for lr, loss in losses.items() if math.isfinite(loss)}):
        return "Every run diverged. Try lower rates."
    best = min(finite, key=finite.__getitem__)
    untried = [side for side, edge in (("lower", min(losses)), ("higher", max(losses))) if best == edge]
    advice = f" It is at the edge of the sweep, so try {' and '.join(untried)} rates too." if untried else ""
    return f"The best is lr={best:g}.{advice}"


def _baseline(config: TrainConfig) -> TrainConfig:
    return dataclasses.replace(config, fp8=False, cuda_graph=False)


def _link_keys(config: TrainConfig) -> list[str]:
    return [f"wire={config.wire}"] * (config.wire != "auto") + ["gather_changes"] * config.gather_changes


def _refuse_link_keys(config: TrainConfig, reason: str) -> None:
    """The results would be labelled with a setting that they never used."""
    if keys := _link_keys(config):
        raise ConfigError(f"{keys[0]} has no effect {reason}.")


def _describe(config: TrainConfig, corpus: Corpus, rank_info: RankInfo, device: torch.device) -> str:
    tokens = config.steps * config.batch_size * config.seq_len
    link_keys = "".join(f", {key}" for key in _link_keys(config))
    return (
        f"{config.optimizer}, {config.layers} layers of width {config.width}, {tokens:,} tokens of "
        f"{corpus.name}, {rank_info.world_size} rank(s) on {device.type}{link_keys}"
    )


def _train(
    config: TrainConfig, corpus: Corpus, device: torch.device, traffic: Traffic | None = None
) -> Curve:
    trainer = Trainer(config, device, build_optimizer if config.fp8 else MixedPrecisionOptimizer)
    validation, curve = corpus.validation_batches(config.val_batches, config.batch_size), {}
    for step in range(1, config.steps + 1):
        batch = corpus.training_batch(config.seed, step, config.batch_size)
        with traffic.step(trainer.optimizer) if traffic else nullcontext():
            trainer.step(batch, config.learning_rate(step))
        if config.validates_after(step):
            curve[step] = trainer.evaluate(validation).item()
    trainer.close()
    return curve


def _gaps(results: Results, name: str, step: int) -> list[float]:
    """Return, for each seed, how many percent the variant's loss is above the baseline's."""
    pairs = zip(results[name], next(iter(results.values())), strict=True)
    return [100 * (curve[step] / baseline[step] - 1) for curve, baseline in pairs]


def format_results(results: Results) -> str:
    baseline_name = next(iter(results))
    last = max(results[baseline_name][0])
    lines = [f"{'':<20}{'mean loss':>10}{'min':>9}{'max':>9}{'gap':>9}{'std. error':>12}   gap by seed"]
    baseline = statistics.fmean(curve[last] for curve in results[baseline_name])
    for name, curves in results.items():
        losses, gaps = [curve[last] for curve in curves], _gaps(results, name, last)
        mean = statistics.fmean(losses)
        line = f"{name:<20}{mean:>10.4f}{min(losses):>9.4f}{max(losses):>9.4f}"
        if name != baseline_name:
            known = len(gaps) > 1 and all(map(math.isfinite, gaps))
            error = f"{statistics.stdev(gaps) / len(gaps) ** 0.5:.2f}%" if known else "-"
            line += f"{mean / baseline - 1:>+9.2%}{error:>12}   {' '.join(f'{gap:+.2f}%' for gap in gaps)}"
        lines.append(line)
    return "\n".join(lines)


def _save(results: Results, config: TrainConfig, file: Path) -> None:
    losses = {
        name: [{step: loss if math.isfinite(loss) else None for step, loss in c.items()} for c in curves]
        for name, curves in results.items()
    }
    record = {"settings": dataclasses.asdict(config), "validation_loss": losses}
    file.write_text(json.dumps(record, indent=2) + "\n")


def _figure(results: Results) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    baseline_name = next(iter(results))
    steps = list(results[baseline_name][0])
    for name, curves in results.items():
        style = {"marker": ".", **({"color": "black"} if name == baseline_name else {})}
        means = [statistics.fmean(curve[step] for curve in curves) for step in steps]
        losses.plot(steps, means, label=name, **style)
        gaps.plot(steps, [statistics.fmean(_gaps(results, name, step)) for step in steps], **style)
    losses.set(xlabel="step", ylabel="validation loss (nats per byte), mean of seeds")
    gaps.set(xlabel="step", ylabel="above the baseline (%)")
    losses.legend()
    return figure
