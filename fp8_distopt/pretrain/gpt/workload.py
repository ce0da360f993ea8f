"""The built-in GPT and its text, as the loop drives them."""

import os
from pathlib import Path

from fp8_distopt.checkpoint.background import PendingSave
from fp8_distopt.checkpoint.load import load_checkpoint
from fp8_distopt.checkpoint.reader import read_extra
from fp8_distopt.checkpoint.save import save_checkpoint
from fp8_distopt.optim.memory import MemoryReport
from fp8_distopt.pretrain.changes import Change, Description, describe_run, find_changes
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.gpt.config import TrainConfig
from fp8_distopt.pretrain.gpt.model import generate
from fp8_distopt.pretrain.gpt.trainer import Trainer
from fp8_distopt.pretrain.job import Outcome
from fp8_distopt.pretrain.output import MEGATRON_RUN_FILE
from fp8_distopt.pretrain.progress import Progress, pack, restore


class ByteWorkload:
    def __init__(self, trainer: Trainer, corpus: Corpus, config: TrainConfig) -> None:
        self._trainer, self._corpus, self._config = trainer, corpus, config
        self._device = trainer.inputs.device
        self._validation_batches = corpus.validation_batches(config.val_batches, config.batch_size)

    def step(self, step: int, lr: float) -> Outcome:
        config, optimizer = self._config, self._trainer.optimizer
        skipped_steps = int(optimizer.skipped_steps)
        loss = self._trainer.step(self._corpus.training_batch(config.seed, step, config.batch_size), lr)
        return Outcome(loss.item(), float(optimizer.grad_norm), int(optimizer.skipped_steps) > skipped_steps)

    def validate(self) -> float:
        return self._trainer.evaluate(self._validation_batches).item()

    def is_out_of_time(self) -> bool:
        return False

    def describe(self, world_size: int) -> Description:
        return describe_run(self._config, self._corpus, world_size, self._device)

    def find_changes(self, saved: Description, run: Description) -> list[Change]:
        return find_changes(saved, run)

    def save(self, folder: Path, progress: Progress, run: Description, background: bool) -> PendingSave:
        trainer, extra = self._trainer, pack(progress, run, self._device)
        return save_checkpoint(folder, trainer.model, trainer.optimizer, extra, background=background)

    def read_run(self, folder: Path) -> Description | None:
        extra = None if (folder / MEGATRON_RUN_FILE).exists() else read_extra(folder)
        is_ours = isinstance(extra, dict) and {"progress", "run", "random"} <= extra.keys()
        return extra["run"] if extra and is_ours else None

    def load(self, folder: Path) -> Progress:
        extra = load_checkpoint(folder, self._trainer.model, self._trainer.optimizer)
        self._trainer.set_hyperparameters(self._config)
        return restore(extra, self._device)

    def results(self) -> tuple[int, bytes | None, MemoryReport]:
        optimizer = self._trainer.optimizer
        return int(optimizer.skipped_steps), self._sample(), optimizer.memory_report()

    def wait_for_params(self) -> None:
        self._trainer.optimizer.wait_for_params()

    def close(self) -> None:
        self._trainer.close()

    def _sample(self) -> bytes | None:
        config = self._config
        if not config.sample_length:
            return None
        prompt, model = os.fsencode(config.prompt), self._trainer.model
        return prompt + generate(model, prompt, config.sample_length, config.temperature, config.seed)
