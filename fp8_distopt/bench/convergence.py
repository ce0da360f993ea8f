"""One GPT trained under each recipe and preset, and in BF16, from the same seeds."""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from fp8_distopt.bench.baseline import MixedPrecisionAdamW
from fp8_distopt.bench.step import FORMATS
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.gpt.job import GptJob
from fp8_distopt.pretrain.gpt.trainer import Trainer, build_optimizer
from fp8_distopt.pretrain.output import archive_earlier_run
from fp8_distopt.pretrain.plot import save_figure
from fp8_distopt.pretrain.ranks import Placement

# nanoGPT's settings for characters. Under the demo's faster ones, runs drift apart by several percent.
_SCHEDULE: dict[str, Any] = {"steps": 660, "lr": 1e-3, "warmup_steps": 100, "beta2": 0.99}
CONFIG = TrainConfig(layers=3, width=160, heads=5, val_interval=110, val_batches=32, **_SCHEDULE)
BASELINE = "BF16, FP32 AdamW"
RESULTS_FILE, PLOT_FILE = "convergence.json", "convergence.png"

Curve = dict[int, float]  # validation loss by step
Results = dict[str, list[Curve]]  # one curve for each seed


def compare(seeds: int, job: GptJob, placement: Placement, device: torch.device) -> None:
    """Runs on every rank."""
    config, corpus, speaks = job.config, job.load_corpus(), placement.rank == 0
    variants = {BASELINE: dataclasses.replace(config, fp8=False, cuda_graph=False)}
    for recipe, precision in FORMATS:
        variants[f"{recipe}, {precision}"] = dataclasses.replace(config, recipe=recipe, precision=precision)
    if speaks:
        archive_earlier_run(job.out, (RESULTS_FILE, PLOT_FILE))
        tokens = config.steps * config.batch_size * config.seq_len
        print(
            f"Convergence: {config.layers} layers of width {config.width}, {tokens:,} tokens of "
            f"{corpus.name}, {placement.world_size} rank(s) on {device.type}, {seeds} seed(s)",
            flush=True,
        )
    results: Results = {name: [] for name in variants}
    for seed in range(config.seed, config.seed + seeds):
        for name, variant in variants.items():
            results[name].append(curve := _train(dataclasses.replace(variant, seed=seed), corpus, device))
            if speaks:
                print(f"  seed {seed}, {name}: {curve[config.steps]:.4f}", flush=True)
                _save(results, config, job.out)
    if speaks:
        save_figure(_figure(results), job.out / PLOT_FILE)
        print(f"\n{format_results(results)}\nCurves: {job.out / PLOT_FILE}")


def _train(config: TrainConfig, corpus: Corpus, device: torch.device) -> Curve:
    trainer = Trainer(config, device, build_optimizer if config.fp8 else MixedPrecisionAdamW)
    validation, curve = corpus.validation_batches(config.val_batches, config.batch_size), {}
    for step in range(1, config.steps + 1):
        trainer.step(corpus.training_batch(config.seed, step, config.batch_size), config.learning_rate(step))
        if config.validates_after(step):
            curve[step] = trainer.evaluate(validation).item()
    trainer.close()
    return curve


def _gaps(results: Results, name: str, step: int) -> list[float]:
    """In percent, each against the baseline of its own seed."""
    pairs = zip(results[name], results[BASELINE], strict=True)
    return [100 * (curve[step] / baseline[step] - 1) for curve, baseline in pairs]


def format_results(results: Results) -> str:
    last = max(results[BASELINE][0])
    lines = [f"{'':<20}{'mean loss':>10}{'min':>9}{'max':>9}{'gap':>9}{'std. error':>12}   gap by seed"]
    baseline = statistics.fmean(curve[last] for curve in results[BASELINE])
    for name, curves in results.items():
        losses, gaps = [curve[last] for curve in curves], _gaps(results, name, last)
        mean = statistics.fmean(losses)
        line = f"{name:<20}{mean:>10.4f}{min(losses):>9.4f}{max(losses):>9.4f}"
        if name != BASELINE:
            known = len(gaps) > 1 and all(map(math.isfinite, gaps))
            error = f"{statistics.stdev(gaps) / len(gaps) ** 0.5:.2f}%" if known else "-"
            line += f"{mean / baseline - 1:>+9.2%}{error:>12}   {' '.join(f'{gap:+.2f}%' for gap in gaps)}"
        lines.append(line)
    return "\n".join(lines)


def _save(results: Results, config: TrainConfig, folder: Path) -> None:
    losses = {
        name: [{step: loss if math.isfinite(loss) else None for step, loss in c.items()} for c in curves]
        for name, curves in results.items()
    }
    record = {"settings": dataclasses.asdict(config), "validation_loss": losses}
    (folder / RESULTS_FILE).write_text(json.dumps(record, indent=2) + "\n")


def _figure(results: Results) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    steps = list(results[BASELINE][0])
    for name, curves in results.items():
        style = {"marker": ".", **({"color": "black"} if name == BASELINE else {})}
        losses.plot(
            steps, [statistics.fmean(curve[step] for curve in curves) for step in steps], label=name, **style
        )
        gaps.plot(steps, [statistics.fmean(_gaps(results, name, step)) for step in steps], **style)
    losses.set(xlabel="step", ylabel="validation loss (nats per byte), mean of seeds")
    gaps.set(xlabel="step", ylabel="above the baseline (%)")
    losses.legend()
    return figure
