"""What a checkpoint holds besides the model and the optimizer."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

from fp8_distopt.pretrain.changes import Description
from fp8_distopt.runtime import devices


@dataclass
class Progress:
    """The step is the data position too: a batch depends on it and the seed alone."""

    step: int = 0
    non_finite_streak: int = 0
    val_loss: float | None = None  # of this step, if it validated

    def looks_sound(self) -> bool:
        return not self.non_finite_streak and math.isfinite(self.val_loss or 0.0)


def pack(progress: Progress, run: Description, device: torch.device) -> dict[str, Any]:
    random = {"cpu": torch.get_rng_state()}
    if not devices.is_host(device):
        random[device.type] = devices.random_state(device)
    return {"progress": asdict(progress), "run": run, "random": random}


def restore(extra: dict[str, Any], device: torch.device) -> Progress:
    random = extra["random"]
    torch.set_rng_state(random["cpu"])
    if not devices.is_host(device) and device.type in random:
        devices.set_random_state(random[device.type], device)
    return Progress(**extra["progress"])
