"""The `gpt` benchmark: a training iteration on one rank, with FP8 and with plain AdamW."""

import dataclasses
from functools import partial

import torch
from torch import nn

from fp8_distopt.bench.report import Report
from fp8_distopt.bench.timing import Case, time_interleaved
from fp8_distopt.errors import DistOptError
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.data import VOCAB_SIZE
from fp8_distopt.pretrain.gpt.model import next_token_loss
from fp8_distopt.pretrain.gpt.trainer import Trainer, build_model, resolve_dtype
from fp8_distopt.runtime import devices

OURS = "FP8, fp8_distopt"
_LARGE = TrainConfig(layers=4, width=4096, heads=32, seq_len=2048, batch_size=8, lr=1e-4)
_LARGE_NEEDS_BYTES = 50e9
_MEDIUM = dataclasses.replace(_LARGE, layers=1, batch_size=4)


def default_config(device: torch.device) -> TrainConfig:
    """Return the demo's GPT for a CPU, and a large one that fits for a GPU."""
    free = devices.free_bytes(device)
    return TrainConfig() if free is None else _LARGE if free > _LARGE_NEEDS_BYTES else _MEDIUM


def run(device: torch.device, rounds: int, config: TrainConfig) -> Report:
    batch = torch.randint(VOCAB_SIZE, (config.batch_size, config.seq_len + 1), device=device)
    trainer = Trainer(config, device)
    model = build_model(dataclasses.replace(config, fp8=False), device)
    adamw = torch.optim.AdamW(model.parameters(), config.lr, (config.beta1, config.beta2), fused=True)

    def baseline_step() -> None:
        next_token_loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        adamw.step()
        adamw.zero_grad()

    baseline = f"{str(resolve_dtype(config.dtype, device)).removeprefix('torch.')}, AdamW(fused=True)"
    cases = [Case(baseline, baseline_step), Case(OURS, partial(trainer.step, batch, config.lr), is_ours=True)]
    rows = time_interleaved(cases, device, rounds)
    if skipped := int(trainer.optimizer.skipped_steps):
        raise DistOptError(f"bench gpt skipped {skipped} non-finite steps, so its times are wrong. Lower lr.")
    tokens = config.batch_size * config.seq_len
    title = (
        f"GPT iteration: {config.layers} layers of width {config.width}, {tokens} tokens, "
        f"{config.recipe}, {config.precision}, {rounds} rounds"
    )
    return Report(title, rows, baseline, [f"FP8 trains {tokens / rows[1].median:,.0f} tokens per second"])
