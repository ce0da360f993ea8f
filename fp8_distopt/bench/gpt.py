"""Whole training iterations of one GPT on one rank: in FP8 with this optimizer, and plain with AdamW."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from fp8_distopt.bench.report import Report, timed_rows
from fp8_distopt.bench.timing import Contender, time_in_turns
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


def plain_iteration(config: TrainConfig, device: torch.device, batch: torch.Tensor) -> Callable[[], None]:
    model = build_model(dataclasses.replace(config, fp8=False), device)
    optimizer = torch.optim.AdamW(model.parameters(), config.lr, (config.beta1, config.beta2), fused=True)

    def iterate() -> None:
        next_token_loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()

    return iterate


def default_config(device: torch.device) -> TrainConfig:
    free = devices.free_bytes(device)
    return TrainConfig() if free is None else _LARGE if free > _LARGE_NEEDS_BYTES else _MEDIUM


def run(device: torch.device, rounds: int, config: TrainConfig) -> Report:
    batch = torch.randint(VOCAB_SIZE, (config.batch_size, config.seq_len + 1), device=device)
    plain = f"{str(resolve_dtype(config.dtype, device)).removeprefix('torch.')}, AdamW(fused=True)"
    trainer = Trainer(config, device)
    contenders = [
        Contender(plain, plain_iteration(config, device, batch)),
        Contender(OURS, partial(trainer.step, batch, config.lr)),
    ]
    seconds = time_in_turns(contenders, device, rounds)
    if skipped := int(trainer.optimizer.skipped_steps):
        raise DistOptError(f"bench gpt has no figure: {skipped} non-finite steps were skipped. Lower lr.")
    tokens = config.batch_size * config.seq_len
    return Report(
        f"GPT iteration: {config.layers} layers of width {config.width}, {tokens} tokens, "
        f"{config.recipe}, {config.precision}, {rounds} rounds",
        timed_rows(seconds, lambda name: name == OURS),
        plain,
        [f"FP8 trains {tokens / statistics.median(seconds[OURS]):,.0f} tokens per second"],
    )
