"""A whole run, as every rank goes through it."""

import math
import os
import time
import zlib
from collections.abc import Iterator

import torch

from fp8_distopt.errors import DistOptError, RankMismatchError
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.job import Job
from fp8_distopt.pretrain.model import generate
from fp8_distopt.pretrain.ranks import Placement, same_on_all_ranks
from fp8_distopt.pretrain.report import Report, StepMetrics
from fp8_distopt.pretrain.schedule import learning_rate
from fp8_distopt.pretrain.trainer import Trainer

MAX_NON_FINITE_STREAK = 20


class DivergedError(DistOptError):
    """Training cannot go on. Raised on every rank at the same step."""


def train(job: Job, placement: Placement, device: torch.device) -> None:
    config = job.config
    corpus = job.load_corpus()
    if not same_on_all_ranks(zlib.crc32(ascii(config).encode(), corpus.checksum), device):
        raise RankMismatchError(
            "the ranks have different settings or text; give every node the same keys and the same --data"
        )
    trainer = Trainer(config, device)
    report = Report(job, corpus, placement.world_size, device) if placement.rank == 0 else None
    try:
        for metrics in run_steps(trainer, corpus, config):
            if report:
                report.record(metrics)
    finally:
        trainer.close()
        if report:
            report.close()

    if report:
        sample = None
        if config.sample_length:
            prompt = os.fsencode(config.prompt)
            sample = prompt + generate(
                trainer.model, prompt, config.sample_length, config.temperature, config.seed
            )
        report.conclude(sample, trainer.optimizer.memory_report())


def run_steps(trainer: Trainer, corpus: Corpus, config: TrainConfig) -> Iterator[StepMetrics]:
    """Train, yielding after each step. Losses and skips are global, so all ranks stop together."""
    optimizer = trainer.optimizer
    validation_batches = corpus.validation_batches(config.val_batches, config.batch_size)
    skipped_steps = int(optimizer.skipped_steps)
    streak = 0
    for step in range(1, config.steps + 1):
        started = time.perf_counter()
        lr = learning_rate(config, step)
        loss = trainer.step(corpus.training_batch(config.seed, step, config.batch_size), lr).item()
        skipped = int(optimizer.skipped_steps) > skipped_steps
        tokens_per_second = config.batch_size * config.seq_len / (time.perf_counter() - started)
        skipped_steps += skipped
        streak = streak + 1 if skipped or not math.isfinite(loss) else 0

        val_loss = None
        if config.validates_after(step):
            val_loss = trainer.evaluate(validation_batches).item()
        yield StepMetrics(step, loss, lr, float(optimizer.grad_norm), skipped, tokens_per_second, val_loss)
        if streak == MAX_NON_FINITE_STREAK:
            break

    optimizer.wait_for_params()
    mend = f"lower lr (now {config.lr:g}) or raise warmup_steps"
    if streak == MAX_NON_FINITE_STREAK:
        raise DivergedError(
            f"stopped at step {step}: the loss or gradients were not finite "
            f"for {streak} steps in a row; {mend}"
        )
    if val_loss is not None and not math.isfinite(val_loss):
        raise DivergedError(f"the final validation loss is not finite; {mend}")
