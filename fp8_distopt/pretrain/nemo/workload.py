"""Megatron's GPT and the config's data, as the loop drives them."""

import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch

from fp8_distopt.checkpoint.background import PendingSave
from fp8_distopt.checkpoint.folder import is_complete
from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.memory import MemoryReport
from fp8_distopt.pretrain.changes import Change, Description
from fp8_distopt.pretrain.errors import RefusedError
from fp8_distopt.pretrain.job import Outcome
from fp8_distopt.pretrain.nemo import changes, checkpoint
from fp8_distopt.pretrain.nemo.batches import open_batches
from fp8_distopt.pretrain.nemo.config import NemoConfig
from fp8_distopt.pretrain.nemo.model import model_parallelism
from fp8_distopt.pretrain.nemo.supply import Supply
from fp8_distopt.pretrain.nemo.trainer import MegatronTrainer
from fp8_distopt.pretrain.progress import Progress

_INDEX_FOLDER = "sample-indices"


class MegatronWorkload:
    def __init__(
        self,
        config: NemoConfig,
        supply: Supply,
        device: torch.device,
        out: Path,
        deadline: float | None,
        surroundings: ExitStack,
    ) -> None:
        """Once built, it takes `surroundings` over, and leaves them when it is closed."""
        self._config, self._supply, self._device, self._deadline = config, supply, device, deadline
        surroundings.enter_context(model_parallelism(config))
        try:
            batches = open_batches(config, supply, out / _INDEX_FOLDER)
            self.trainer = MegatronTrainer(config, supply.vocab_size, batches, device)
        except ConfigError as error:  # every rank has the same config and data
            raise RefusedError(str(error)) from None
        self._surroundings = surroundings.pop_all()

    def step(self, step: int, lr: float) -> Outcome:
        return self.trainer.step(step, lr)

    def validate(self) -> float:
        return self.trainer.validate()

    def is_out_of_time(self) -> bool:
        return self._deadline is not None and time.time() >= self._deadline

    def describe(self, world_size: int) -> Description:
        return changes.describe_run(self._config, self._supply, world_size, self._device)

    def find_changes(self, saved: Description, run: Description) -> list[Change]:
        return changes.find_changes(saved, run)

    def save(self, folder: Path, progress: Progress, run: Description, background: bool) -> PendingSave:
        """Never in the background."""
        skipped = self.trainer.optimizer.skipped_steps
        checkpoint.save(folder, self.trainer, {"progress": asdict(progress), "run": run, "skipped": skipped})
        return PendingSave()

    def read_run(self, folder: Path) -> Description | None:
        return None if is_complete(folder) else checkpoint.read_extra(folder)["run"]

    def load(self, folder: Path) -> Progress:
        extra = checkpoint.load(folder, self.trainer)
        self.trainer.optimizer.skipped_steps = extra["skipped"]
        return Progress(**extra["progress"])

    def results(self) -> tuple[int, bytes | None, MemoryReport]:
        return self.trainer.optimizer.skipped_steps, None, self.trainer.optimizer.memory_report()

    def wait_for_params(self) -> None:
        self.trainer.optimizer.wait_for_params()

    def close(self) -> None:
        self._surroundings.close()
