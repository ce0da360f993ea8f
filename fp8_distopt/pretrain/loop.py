"""A whole run, as every rank goes through it."""

import math
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing
from signal import Signals

import torch

from fp8_distopt.pretrain import console, signals
from fp8_distopt.pretrain.changes import describe_run
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.endings import DivergedError, JointError, RefusedError, StoppedError
from fp8_distopt.pretrain.job import Job
from fp8_distopt.pretrain.lock import locked, read_mark
from fp8_distopt.pretrain.metrics import StepMetrics
from fp8_distopt.pretrain.model import generate
from fp8_distopt.pretrain.peers import Peers
from fp8_distopt.pretrain.progress import Progress
from fp8_distopt.pretrain.ranks import Placement
from fp8_distopt.pretrain.report import Report
from fp8_distopt.pretrain.resume import begin
from fp8_distopt.pretrain.saver import Saver
from fp8_distopt.pretrain.schedule import learning_rate
from fp8_distopt.pretrain.shelf import Shelf
from fp8_distopt.pretrain.trainer import Trainer

MAX_NON_FINITE_STREAK = 20


def train(job: Job, placement: Placement, device: torch.device) -> None:
    config, corpus = job.config, job.load_corpus()
    with ExitStack() as stack:
        peers = stack.enter_context(closing(Peers()))
        if not peers.agree_on(zlib.crc32(ascii(config).encode(), corpus.checksum)):
            raise JointError(
                "the ranks have different settings or text; give every node the same keys and the same --data"
            )
        _require_shared_folder(job, peers.ask_first(lambda: stack.enter_context(locked(job.out))), peers)
        trainer = stack.enter_context(closing(Trainer(config, device)))
        run = describe_run(config, corpus, placement.world_size, device)
        progress = begin(job, trainer, run, peers)
        saver = Saver(job, trainer, run, peers, progress.step)
        report = Report(job, corpus, placement.world_size, device, progress.step) if peers.is_first else None

        stack.enter_context(signals.deferred(_acknowledge if report else signals.ignore))
        try:
            stop = _train_and_save(trainer, corpus, config, progress, saver, peers, report)
        finally:
            if report:
                report.close()
        if stop:
            if report and config.save:
                console.say(f"Saved {Shelf(job.out).path(progress.step)}. The same command resumes from it.")
            raise StoppedError(stop)
        if report:
            assert progress.val_loss is not None
            optimizer = trainer.optimizer
            report.conclude(
                progress.val_loss,
                int(optimizer.skipped_steps),
                _sample(trainer, config),
                optimizer.memory_report(),
            )


def _require_shared_folder(job: Job, mark: str, peers: Peers) -> None:
    """Now, rather than hours later at the first save."""
    needed = job.config.save or (job.config.resume and peers.ask_first(Shelf(job.out).steps))
    if needed and any(peers.maximum(read_mark(job.out) != mark)):
        raise RefusedError(
            "--out is not the same folder on every rank, and each writes its own part of a checkpoint; "
            "name one on a shared file system, or set save=false"
        )


def _train_and_save(
    trainer: Trainer,
    corpus: Corpus,
    config: TrainConfig,
    progress: Progress,
    saver: Saver,
    peers: Peers,
    report: Report | None,
) -> Signals | None:
    """Returns the signal that stopped the run early, whichever rank it reached."""
    save_is_due = False
    try:
        for metrics in run_steps(trainer, corpus, config, progress):
            if report:
                report.record(metrics)
            stop, writing = peers.maximum(signals.received() or 0, saver.is_writing())
            if not writing:
                saver.finish()
            if _divergence(progress, config):  # not worth an older checkpoint's place
                continue
            if stop or progress.step == config.steps:
                saver.save(progress, background=False)
                return Signals(stop) if progress.step < config.steps else None
            save_is_due |= config.save_interval > 0 and progress.step % config.save_interval == 0
            # Saves from inside a streak would push out the checkpoints from before the trouble.
            if save_is_due and not progress.non_finite_streak:
                saver.save(progress, background=True)
                save_is_due = False
    except DivergedError:
        saver.finish()
        raise
    return None


def run_steps(
    trainer: Trainer, corpus: Corpus, config: TrainConfig, progress: Progress | None = None
) -> Iterator[StepMetrics]:
    """Train, advancing `progress` and yielding after each step. All ranks see the same losses and skips."""
    progress = progress or Progress()
    optimizer = trainer.optimizer
    validation_batches = corpus.validation_batches(config.val_batches, config.batch_size)
    skipped_steps = int(optimizer.skipped_steps)
    for step in range(progress.step + 1, config.steps + 1):
        started = time.perf_counter()
        lr = learning_rate(config, step)
        loss = trainer.step(corpus.training_batch(config.seed, step, config.batch_size), lr).item()
        skipped = int(optimizer.skipped_steps) > skipped_steps
        tokens_per_second = config.batch_size * config.seq_len / (time.perf_counter() - started)
        skipped_steps += skipped
        val_loss = trainer.evaluate(validation_batches).item() if config.validates_after(step) else None

        progress.step, progress.val_loss = step, val_loss
        progress.non_finite_streak = (
            progress.non_finite_streak + 1 if skipped or not math.isfinite(loss) else 0
        )
        yield StepMetrics(step, loss, lr, float(optimizer.grad_norm), skipped, tokens_per_second, val_loss)
        if reason := _divergence(progress, config):
            optimizer.wait_for_params()
            raise DivergedError(f"{reason}; lower lr (now {config.lr:g}) or raise warmup_steps")


def _divergence(progress: Progress, config: TrainConfig) -> str | None:
    if progress.non_finite_streak >= MAX_NON_FINITE_STREAK:
        return (
            f"stopped at step {progress.step}: the loss or gradients were not finite "
            f"for {progress.non_finite_streak} steps in a row"
        )
    if progress.step == config.steps and not math.isfinite(progress.val_loss or 0.0):
        return "the final validation loss is not finite"
    return None


def _acknowledge(stop: Signals) -> None:
    console.end_progress_line()
    console.complain(f"{stop.name}: stopping after this step; a second signal ends the run at once, unsaved")


def _sample(trainer: Trainer, config: TrainConfig) -> bytes | None:
    if not config.sample_length:
        return None
    prompt = os.fsencode(config.prompt)
    return prompt + generate(trainer.model, prompt, config.sample_length, config.temperature, config.seed)
