"""The `convergence` benchmark: a GPT's validation loss under each recipe and preset, against BF16."""

import dataclasses
import json
import math
import statistics
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

from fp8_distopt.bench.step import FORMATS
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.gpt.job import GptJob
from fp8_distopt.pretrain.gpt.model import GPT
from fp8_distopt.pretrain.gpt.trainer import Trainer, build_optimizer, decay_groups
from fp8_distopt.pretrain.output import archive_earlier_run
from fp8_distopt.pretrain.plot import save_figure
from fp8_distopt.pretrain.ranks import RankInfo, mean_over_ranks

# nanoGPT's character-level schedule. With the demo's faster one, runs drift apart by several percent.
_SCHEDULE: dict[str, Any] = {"steps": 660, "lr": 1e-3, "warmup_steps": 100, "beta2": 0.99}
CONFIG = TrainConfig(layers=3, width=160, heads=5, val_interval=110, val_batches=32, **_SCHEDULE)
BASELINE = "BF16, FP32 AdamW"
RESULTS_FILE, PLOT_FILE = "convergence.json", "convergence.png"

Curve = dict[int, float]  # validation loss by step
Results = dict[str, list[Curve]]  # one curve for each seed


class MixedPrecisionAdamW:
    """The baseline: torch's AdamW on FP32 masters, with BF16 for the weights that other runs hold in FP8."""

    no_sync = nullcontext

    def __init__(self, config: TrainConfig, model: GPT) -> None:
        self._params, self._max_norm = list(model.parameters()), config.max_grad_norm or torch.inf
        self._masters = [param.detach().to(torch.float32, copy=True) for param in self._params]
        linear = {id(module.weight) for module in model.blocks.modules() if isinstance(module, nn.Linear)}
        self._dtypes = [torch.bfloat16 if id(param) in linear else param.dtype for param in self._params]
        betas, groups = (config.beta1, config.beta2), decay_groups(self._masters)
        self._adamw = torch.optim.AdamW(groups, betas=betas, weight_decay=config.weight_decay, fused=True)
        self.param_groups, self.zero_grad = self._adamw.param_groups, model.zero_grad
        self._cast_weights()

    def step(self) -> None:
        flat = torch.cat([param.grad.float().view(-1) for param in self._params if param.grad is not None])
        grads = mean_over_ranks(flat).split([master.numel() for master in self._masters])
        for master, grad in zip(self._masters, grads, strict=True):
            master.grad = grad.view_as(master)
        nn.utils.clip_grad_norm_(self._masters, self._max_norm)
        self._adamw.step()
        self._cast_weights()

    @torch.no_grad()
    def _cast_weights(self) -> None:
        for param, master, dtype in zip(self._params, self._masters, self._dtypes, strict=True):
            param.copy_(master.to(dtype))


def compare(seeds: int, job: GptJob, rank_info: RankInfo, device: torch.device) -> None:
    """Collective. Train every variant from every seed. Rank 0 prints and saves the results."""
    config, corpus, is_rank0 = job.config, job.load_data(), rank_info.rank == 0
    variants = {BASELINE: dataclasses.replace(config, fp8=False, cuda_graph=False)}
    for recipe, precision in FORMATS:
        variants[f"{recipe}, {precision}"] = dataclasses.replace(config, recipe=recipe, precision=precision)
    if is_rank0:
        archive_earlier_run(job.out, (RESULTS_FILE, PLOT_FILE))
        tokens = config.steps * config.batch_size * config.seq_len
        print(
            f"Convergence: {config.layers} layers of width {config.width}, {tokens:,} tokens of "
            f"{corpus.name}, {rank_info.world_size} rank(s) on {device.type}, {seeds} seed(s)",
            flush=True,
        )
    results: Results = {name: [] for name in variants}
    for seed in range(config.seed, config.seed + seeds):
        for name, variant in variants.items():
            results[name].append(curve := _train(dataclasses.replace(variant, seed=seed), corpus, device))
            if is_rank0:
                print(f"  seed {seed}, {name}: {curve[config.steps]:.4f}", flush=True)
                _save(results, config, job.out)
    if is_rank0:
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
    """Return, for each seed, how many percent the variant's loss is above the baseline's."""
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
        means = [statistics.fmean(curve[step] for curve in curves) for step in steps]
        losses.plot(steps, means, label=name, **style)
        gaps.plot(steps, [statistics.fmean(_gaps(results, name, step)) for step in steps], **style)
    losses.set(xlabel="step", ylabel="validation loss (nats per byte), mean of seeds")
    gaps.set(xlabel="step", ylabel="above the baseline (%)")
    losses.legend()
    return figure
