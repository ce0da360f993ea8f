"""A whole run, as every rank goes through it."""

import math
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing
from signal import Signals

import torch

from fp8_distopt.pretrain import console, signals
from fp8_distopt.pretrain.errors import DivergedError, JointError, RefusedError, StoppedError
from fp8_distopt.pretrain.job import AnyConfig, AnyJob, Workload
from fp8_distopt.pretrain.lock import locked, read_mark
from fp8_distopt.pretrain.metrics import StepMetrics
from fp8_distopt.pretrain.peers import Peers
from fp8_distopt.pretrain.progress import Progress
from fp8_distopt.pretrain.ranks import Placement
from fp8_distopt.pretrain.report import Report
from fp8_distopt.pretrain.resume import begin
from fp8_distopt.pretrain.saver import Saver
from fp8_distopt.pretrain.shelf import Shelf

MAX_NON_FINITE_STREAK = 20


def train(job: AnyJob, placement: Placement, device: torch.device) -> None:
    config, corpus = job.config, job.load_corpus()
    with ExitStack() as stack:
        peers = stack.enter_context(closing(Peers()))
        if not peers.agree_on(zlib.crc32(ascii(config).encode(), corpus.checksum)):
            raise JointError(
                "the ranks have different settings or text; give every node the same keys and the same --data"
            )
        _require_shared_folder(job, peers.ask_first(lambda: stack.enter_context(locked(job.out))), peers)
        workload = stack.enter_context(closing(job.start(corpus, device)))
        run = workload.describe(placement.world_size)
        progress = begin(job, workload, run, peers)
        saver = Saver(job, workload, run, peers, progress.step)
        report = Report(job, corpus, placement.world_size, device, progress.step) if peers.is_first else None

        stack.enter_context(signals.deferred(_acknowledge if report else signals.ignore))
        try:
            stop = _train_and_save(workload, config, progress, saver, peers, report)
        finally:
            if report:
                report.close()
        workload.wait_for_params()
        if report and config.save and progress.step < config.steps:
            console.say(f"Saved {Shelf(job.out).path(progress.step)}. The same command resumes from it.")
        if stop:
            raise StoppedError(stop)
        if report and progress.step < config.steps:
            console.say(f"Stopped at step {progress.step} of {config.steps}: the time limit is reached")
        elif report:
            report.conclude(progress.val_loss, *workload.results())


def _require_shared_folder(job: AnyJob, mark: str, peers: Peers) -> None:
    """Now, rather than hours later at the first save."""
    needed = job.config.save or (job.config.resume and peers.ask_first(Shelf(job.out).steps))
    if needed and any(peers.maximum(read_mark(job.out) != mark)):
        raise RefusedError(
            "--out is not the same folder on every rank, and each writes its own part of a checkpoint; "
            "name one on a shared file system, or set save=false"
        )


def _train_and_save(
    workload: Workload,
    config: AnyConfig,
    progress: Progress,
    saver: Saver,
    peers: Peers,
    report: Report | None,
) -> Signals | None:
    """Returns the signal that stopped the run early, whichever rank it reached."""
    save_is_due = False
    try:
        for metrics in run_steps(workload, config, progress):
            if report:
                report.record(metrics)
            stop, writing, late = peers.maximum(
                signals.received() or 0, saver.is_writing(), workload.is_out_of_time()
            )
            if not writing:
                saver.finish()
            if _divergence(progress, config):  # not worth an older checkpoint's place
                continue
            if stop or late or progress.step == config.steps:
                saver.save(progress, background=False)
                return Signals(stop) if stop and progress.step < config.steps else None
            save_is_due |= config.save_interval > 0 and progress.step % config.save_interval == 0
            # Saves from inside a streak would push out the checkpoints from before the trouble.
            if save_is_due and progress.looks_sound():
                saver.save(progress, background=True)
                save_is_due = False
    except DivergedError:
        saver.finish()
        raise
    return None


def run_steps(workload: Workload, config: AnyConfig, progress: Progress) -> Iterator[StepMetrics]:
    """Train, advancing `progress` and yielding after each step. All ranks see the same losses and skips."""
    for step in range(progress.step + 1, config.steps + 1):
        started = time.perf_counter()
        lr = config.learning_rate(step)
        loss, grad_norm, skipped = workload.step(step, lr)
        tokens_per_second = config.batch_size * config.seq_len / (time.perf_counter() - started)
        val_loss = workload.validate() if config.validates_after(step) else None

        progress.step, progress.val_loss = step, val_loss
        progress.non_finite_streak = (
            progress.non_finite_streak + 1 if skipped or not math.isfinite(loss) else 0
        )
        yield StepMetrics(step, loss, lr, grad_norm, skipped, tokens_per_second, val_loss)
        if reason := _divergence(progress, config):
            workload.wait_for_params()
            raise DivergedError(
                f"{reason}; lower lr (now {config.lr:g}) or raise warmup_steps, "
                "and rename any checkpoint from after the trouble began"
            )


def _divergence(progress: Progress, config: AnyConfig) -> str | None:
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
