"""What the first rank shows and writes."""

import io
import json
import math
import sys
import threading
from contextlib import suppress
from typing import Any

import torch
from tqdm import tqdm

from fp8_distopt.optim.memory import MemoryReport, format_memory_report
from fp8_distopt.pretrain import output
from fp8_distopt.pretrain.console import Forgiving, complain, printable, say
from fp8_distopt.pretrain.job import AnyJob
from fp8_distopt.pretrain.metrics import Row, StepMetrics, append_row, rewind


class Report:
    def __init__(
        self, job: AnyJob, corpus: Any, world_size: int, device: torch.device, resumed_step: int = 0
    ) -> None:
        # tqdm's own lock is a semaphore, which an interrupted rank would leak.
        tqdm.set_lock(threading.RLock())
        config = job.config
        self._folder, self._steps = job.out, config.steps
        about = job.introduce(corpus, world_size, device)
        self._entropy, self._unit = about.entropy, about.unit
        self._trains_nothing = resumed_step == config.steps
        self._curves: dict[str, dict[int, float]] = {"loss": {}, "val_loss": {}}

        self._title = printable(about.title)
        self._write_settings(about.settings)
        for row in rewind(job.out, resumed_step):
            self._add_to_curves(row)
        for line in about.lines:
            say(line)
        self._bar = tqdm(
            initial=resumed_step,
            total=config.steps,
            file=Forgiving(sys.stderr),
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10,
            disable=self._trains_nothing,
        )

    def record(self, metrics: StepMetrics) -> None:
        self._add_to_curves(append_row(self._folder, metrics))
        self._bar.set_postfix_str(
            f"loss {metrics.loss:.3f}, {metrics.tokens_per_second:,.0f} tokens/s", refresh=False
        )
        self._bar.update()
        if metrics.val_loss is not None:
            self._bar.clear()
            say(f"step {metrics.step}: {self._describe_validation(metrics.val_loss)}")
            self._bar.refresh()

    def close(self) -> None:
        """End the bar and plot the steps so far, also those of a run that failed."""
        from fp8_distopt.pretrain.plot import loss_figure, save_figure  # spares the other ranks matplotlib

        self._bar.close()
        image = io.BytesIO()
        figure = loss_figure(
            self._curves["loss"], self._curves["val_loss"], self._entropy, self._title, self._unit
        )
        save_figure(figure, image)
        try:
            output.write_whole(self._folder / output.PLOT_FILE, image.getvalue())
        except output.OutputError as error:  # raised, it would hide what ended the run
            complain(f"warning: {error}")

    def conclude(
        self, val_loss: float | None, skipped_steps: int, sample: bytes | None, memory: MemoryReport
    ) -> None:
        if self._trains_nothing:  # the buffers that a step allocates are missing from `memory`
            with suppress(OSError, ValueError, KeyError):
                memory = json.loads((self._folder / output.SUMMARY_FILE).read_bytes())["memory"]
        summary = {
            "steps": self._steps,
            "skipped_steps": skipped_steps,
            "val_loss": val_loss,
            "unigram_entropy": self._entropy,
            "memory": memory,
        }
        self._write(output.SUMMARY_FILE, output.strict_json(summary, indent=2))
        if sample is not None:
            text = printable(sample.decode(errors="replace"))
            self._write(output.SAMPLE_FILE, text + "\n")
            say(f"\nSample:\n{text}")
        say(f"\n{format_memory_report(memory)}\n")
        if skipped_steps:
            say(f"Skipped {skipped_steps} step(s) whose gradients were not finite")
        if val_loss is not None:
            say(f"Final {self._describe_validation(val_loss)}")
        say(f"Results are in {self._folder}")

    def _write_settings(self, settings: dict[str, object]) -> None:
        text = output.strict_json(settings, indent=2)
        with suppress(FileNotFoundError):
            if (self._folder / output.SETTINGS_FILE).read_bytes() != text.encode():
                archive = output.archive_earlier_run(self._folder, output.REWRITTEN_FILES)
                say(f"Moved the earlier settings, and the results under them, to {archive}")
        self._write(output.SETTINGS_FILE, text)

    def _add_to_curves(self, row: Row) -> None:
        for name, curve in self._curves.items():
            if name in row:
                curve[row["step"]] = math.nan if row[name] is None else row[name]

    def _describe_validation(self, val_loss: float) -> str:
        entropy = "" if self._entropy is None else f"unigram entropy {self._entropy:.3f} "
        return f"validation loss {val_loss:.3f} ({entropy}nats per {self._unit})"

    def _write(self, name: str, text: str) -> None:
        output.write_whole(self._folder / name, text.encode())
