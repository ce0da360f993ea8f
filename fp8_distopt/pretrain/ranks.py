"""A process's place among the ranks, and the trainer's own few collectives."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from fp8_distopt.errors import ConfigError
from fp8_distopt.runtime import devices


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> "Placement | None":
        """The place that a launcher such as torchrun gave this process, if one started it."""
        if "RANK" not in os.environ:
            return None
        missing = [name for name in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
        if missing:
            raise ConfigError(f"RANK is set but {', '.join(missing)} is not; use torchrun, or unset RANK")
        values = {name: os.environ.get(name, "0") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")}
        if all(value.isdecimal() for value in values.values()):
            placement = cls(*map(int, values.values()))
            if placement.rank < placement.world_size:
                return placement
        found = ", ".join(f"{name}={value!r}" for name, value in values.items())
        raise ConfigError(f"the environment names no possible rank ({found}); use torchrun, or unset RANK")

    @classmethod
    def from_process_group(cls) -> "Placement":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()


def mean_over_ranks(value: torch.Tensor) -> torch.Tensor:
    """In place."""
    if dist.is_initialized():
        devices.run_traced(value.device)  # else reading it would run its part of the program twice
        reduced = value.cpu() if devices.collective_backend(value.device) == "gloo" else value
        dist.all_reduce(reduced)
        value.copy_(reduced.div_(dist.get_world_size()))
    return value
