"""What the first rank shows and writes."""

import re
import sys
import threading
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from fp8_distopt.optim.memory import MemoryReport, format_memory_report
from fp8_distopt.pretrain import output
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.job import Job

# An untrained model emits terminal escapes, and a file name may hold bytes that are not text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


@dataclass(frozen=True)
class StepMetrics:
    """A row of metrics.jsonl."""

    step: int
    loss: float
    lr: float
    grad_norm: float
    skipped: bool
    tokens_per_second: float
    val_loss: float | None = None


class Report:
    def __init__(self, job: Job, corpus: Corpus, world_size: int, device: torch.device) -> None:
        # tqdm's own lock is a semaphore, which an interrupted rank would leak.
        tqdm.set_lock(threading.RLock())
        config = job.config
        self._folder = job.out
        self._entropy = corpus.unigram_entropy()
        self._losses: dict[int, float] = {}
        self._val_losses: dict[int, float] = {}
        self._skipped_steps = 0

        weights = f"FP8 weights ({config.recipe} scaling)" if config.fp8 else "no FP8"
        setup = f"{weights}, {world_size} {device.type} rank{'s' if world_size > 1 else ''}"
        self._title = printable(f"{Path(corpus.name).name}: {setup}")
        if archive := output.set_aside_earlier_run(job.out):
            _say(f"Moved the earlier run's results to {archive}")
        _say(f"Text: {corpus.name}, {len(corpus.tokens):,} bytes, the last tenth held out")
        _say(f"GPT: {config.layers} layers of width {config.width}, {setup}")

        settings = {**asdict(config), "data": corpus.name, "ranks": world_size}
        self._write(output.SETTINGS_FILE, output.strict_json(settings, indent=2))
        self._metrics = (job.out / output.METRICS_FILE).open("x", encoding="utf-8")
        self._bar = tqdm(
            total=config.steps,
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )

    def record(self, metrics: StepMetrics) -> None:
        row = {key: value for key, value in asdict(metrics).items() if value is not None}
        self._metrics.write(output.strict_json(row))
        self._metrics.flush()
        self._losses[metrics.step] = metrics.loss
        self._skipped_steps += metrics.skipped
        self._bar.set_postfix_str(
            f"loss {metrics.loss:.3f}, {metrics.tokens_per_second:,.0f} tokens/s", refresh=False
        )
        self._bar.update()
        if metrics.val_loss is not None:
            self._val_losses[metrics.step] = metrics.val_loss
            _say(f"step {metrics.step}: {self._describe_validation(metrics.val_loss)}")

    def close(self) -> None:
        """End the bar and plot the steps so far, also those of a run that failed."""
        from fp8_distopt.pretrain.plot import loss_figure, save_figure  # spares the other ranks matplotlib

        self._bar.close()
        self._metrics.close()
        figure = loss_figure(self._losses, self._val_losses, self._entropy, self._title)
        save_figure(figure, self._folder / output.PLOT_FILE)

    def conclude(self, sample: bytes | None, memory: MemoryReport) -> None:
        step, val_loss = max(self._val_losses.items())
        summary = {
            "steps": step,
            "skipped_steps": self._skipped_steps,
            "val_loss": val_loss,
            "unigram_entropy": self._entropy,
            "memory": memory,
        }
        self._write(output.SUMMARY_FILE, output.strict_json(summary, indent=2))
        if sample is not None:
            text = printable(sample.decode(errors="replace"))
            self._write(output.SAMPLE_FILE, text + "\n")
            _say(f"\nSample:\n{text}")
        _say(f"\n{format_memory_report(memory)}\n")
        if self._skipped_steps:
            _say(f"Skipped {self._skipped_steps} step(s) whose gradients were not finite")
        _say(f"Final {self._describe_validation(val_loss)}")
        _say(f"Results are in {self._folder}")

    def _describe_validation(self, val_loss: float) -> str:
        return f"validation loss {val_loss:.3f} (unigram entropy {self._entropy:.3f} nats per byte)"

    def _write(self, name: str, text: str) -> None:
        (self._folder / name).write_text(text, encoding="utf-8")


def _say(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    tqdm.write(printable(line).encode(encoding, "replace").decode(encoding))
    sys.stdout.flush()
