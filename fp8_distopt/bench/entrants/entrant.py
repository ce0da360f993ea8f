"""What a contest needs to know of a contender."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fp8_distopt.runtime import devices

Settings = Mapping[str, Any]


class Training(NamedTuple):
    """`iterate` is forward, backward, clipping and step. It returns the loss and the gradient norm."""

    iterate: Callable[[torch.Tensor], tuple[torch.Tensor, Any]]
    settle: Callable[[], object] = lambda: None  # ends communication that has outlasted the step


@dataclass(frozen=True)
class Entrant:
    """`build(task, device, **settings)` runs on every rank, and must pickle. The likely best come first."""

    name: str
    build: Callable[..., Training]
    fast: Sequence[Settings]
    lean: Sequence[Settings]
    rounds_values: bool = False  # so its losses may stray further from those of FP32 AdamW
    package: str | None = None
    needs_gpu: bool = False
    compiles: bool = False
    is_ours: bool = False

    def obstacle(self, device: torch.device) -> str | None:
        if self.needs_gpu and devices.is_host(device):
            return "needs a GPU"
        try:
            found = self.package is None or importlib.util.find_spec(self.package) is not None
        except ImportError:
            found = False
        mend = "; see the bench extra" if self.package in ("torchao", "deepspeed", "megatron.core") else ""
        return None if found else f"{self.package} is not installed{mend}"


def describe(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items()) or "defaults"
