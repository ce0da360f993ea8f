"""What the launcher and the loop ask of a job: the built-in GPT's, or a NeMo config's."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Union

import torch

from fp8_distopt.pretrain.gpt.config import TrainConfig

if TYPE_CHECKING:
    from fp8_distopt.checkpoint.background import PendingSave
    from fp8_distopt.optim.memory import MemoryReport
    from fp8_distopt.pretrain.changes import Change, Description
    from fp8_distopt.pretrain.nemo.config import NemoConfig
    from fp8_distopt.pretrain.progress import Progress
    from fp8_distopt.pretrain.ranks import Placement

AnyConfig = Union[TrainConfig, "NemoConfig"]  # reading the second needs an optional package


@dataclass(frozen=True)
class Introduction:
    title: str  # of the plot
    lines: list[str]
    settings: dict[str, Any]
    entropy: float | None  # of the data's unigrams, where that is known
    unit: str


def describe_setup(recipe: str | None, world_size: int, device: torch.device) -> str:
    weights = f"FP8 weights ({recipe} scaling)" if recipe else "no FP8"
    return f"{weights}, {world_size} {device.type} rank{'s' if world_size > 1 else ''}"


class Outcome(NamedTuple):
    """Of one step. The same on every rank."""

    loss: float
    grad_norm: float
    skipped: bool


class Workload(Protocol):
    """One rank's model, optimizer and data. What moves or measures the model is collective."""

    def step(self, step: int, lr: float) -> Outcome: ...

    def validate(self) -> float: ...

    def is_out_of_time(self) -> bool: ...

    def describe(self, world_size: int) -> Description: ...

    def find_changes(self, saved: Description, run: Description) -> list[Change]: ...

    def save(self, folder: Path, progress: Progress, run: Description, background: bool) -> PendingSave: ...

    def read_run(self, folder: Path) -> Description | None:
        """None for a checkpoint that this kind of job did not save."""

    def load(self, folder: Path) -> Progress: ...

    def results(self) -> tuple[int, bytes | None, MemoryReport]:
        """On the first rank alone: the count of skipped steps, a sample, and the memory held."""

    def wait_for_params(self) -> None: ...

    def close(self) -> None: ...


class AnyJob(Protocol):
    @property
    def config(self) -> AnyConfig: ...

    @property
    def out(self) -> Path: ...

    def device(self, local_rank: int) -> torch.device: ...

    def check(self, placement: Placement) -> None: ...

    def load_corpus(self) -> Any:
        """It has a `checksum`, and otherwise only returns to the two methods below."""

    def introduce(self, corpus: Any, world_size: int, device: torch.device) -> Introduction: ...

    def start(self, corpus: Any, device: torch.device) -> Workload: ...
