"""How a job differs from the run whose checkpoint it finds, and whether it may continue that run."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch

from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.gpt.config import Role, TrainConfig
from fp8_distopt.pretrain.gpt.settings import format_value
from fp8_distopt.pretrain.gpt.trainer import resolve_dtype

Description = dict[str, Any]

_ROLES = {setting.name: setting.metadata["role"] for setting in fields(TrainConfig)} | {"data": Role.COURSE}
_ABOUT_THIS_START = ("resume", "may_change")


def describe_run(config: TrainConfig, corpus: Corpus, world_size: int, device: torch.device) -> Description:
    """The text counts by its contents, so its file may move. `dtype=auto` counts as what it meant."""
    keys = {name: value for name, value in asdict(config).items() if name not in _ABOUT_THIS_START}
    return keys | {
        "dtype": str(resolve_dtype(config.dtype, device)).removeprefix("torch."),
        "device": device.type,
        "data": f"{len(corpus.tokens)} bytes with CRC {corpus.checksum:08x}",
        "ranks": world_size,
    }


@dataclass(frozen=True)
class Change:
    key: str
    saved: Any
    wanted: Any

    def __str__(self) -> str:
        return f"{self.key} (was {format_value(self.saved)}, now {format_value(self.wanted)})"

    @property
    def role(self) -> Role:
        return _ROLES.get(self.key, Role.FREE)

    def can_be_permitted(self, step: int) -> bool:
        return self.role is Role.COURSE and (self.key != "steps" or self.wanted > step)

    def extends(self, step: int) -> bool:
        """A finished run has no schedule left that more steps could alter."""
        return self.key == "steps" and self.saved == step < self.wanted


def find_changes(saved: Mapping[str, Any], wanted: Description) -> list[Change]:
    """A key that is newer than the checkpoint had its default."""
    before = asdict(TrainConfig()) | dict(saved)
    return [Change(key, before.get(key), now) for key, now in wanted.items() if before.get(key) != now]


def find_obstacles(changes: list[Change], permitted: Collection[str], step: int) -> list[Change]:
    """The changes that keep a job from continuing after `step`."""
    return [
        change
        for change in changes
        if change.role is not Role.FREE
        and not (change.can_be_permitted(step) and (change.key in permitted or change.extends(step)))
    ]


def list_changes(changes: list[Change]) -> str:
    return ", ".join(map(str, changes))


def describe_mends(obstacles: list[Change], step: int) -> str:
    mends = ["use the earlier values to resume it"]
    if all(change.can_be_permitted(step) for change in obstacles):
        mends.append(
            f"add may_change={','.join(change.key for change in obstacles)} to resume it with the new"
        )
    return f"{', '.join(mends)}, or start afresh with resume=false or another --out"
