"""How a config differs from that of the run whose checkpoint it finds."""

import json
import shlex
from typing import Any

import torch

from fp8_distopt.pretrain.changes import Change, Description
from fp8_distopt.pretrain.gpt.config import Role
from fp8_distopt.pretrain.nemo import catalog
from fp8_distopt.pretrain.nemo.config import NemoConfig
from fp8_distopt.pretrain.nemo.supply import Supply

_SAID_OTHERWISE = ("trainer.max_steps", "trainer.accelerator", "exp_manager.resume_if_exists")


class KeyChange(Change):
    def __str__(self) -> str:
        return f"{self.key} (was {_as_typed(self.saved)}, now {_as_typed(self.wanted)})"

    @property
    def role(self) -> Role:
        if self.key in catalog.SHAPING:
            return Role.SHAPE
        return Role.FREE if any(catalog.covers(free, self.key) for free in catalog.FREE) else Role.COURSE


def describe_run(config: NemoConfig, supply: Supply, world_size: int, device: torch.device) -> Description:
    """The vocabulary counts as padded, which depends on the tensor-parallel size: padding is trained too."""
    keys = {key: value for key, value in config.settings.items() if key not in _SAID_OTHERWISE}
    return keys | {
        "model.override_vocab_size": supply.vocab_size,
        "steps": config.steps,
        "data": f"CRC {supply.checksum:08x}",
        "device": device.type,
        "ranks": world_size,
    }


def find_changes(saved: Description, wanted: Description) -> list[Change]:
    """A key that only one side reads hangs on another that differs, as FP8's margin does on `model.fp8`."""
    return [KeyChange(key, saved[key], now) for key, now in wanted.items() if saved.get(key, now) != now]


def _as_typed(value: Any) -> str:
    return shlex.quote(value) if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
