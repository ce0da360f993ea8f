"""What a save and a load share: their first checks, and how they name a failure."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fp8_distopt.checkpoint.heartbeat import slow_io
from fp8_distopt.checkpoint.stages import Model, modules_of
from fp8_distopt.comm.agreement import first_difference
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.errors import CheckpointError, ConfigError, DistOptError, RankMismatchError
from fp8_distopt.optim.engine import CollectiveCall
from fp8_distopt.optim.optimizer import DistributedOptimizer

Optimizers = DistributedOptimizer | Sequence[DistributedOptimizer]
Kinds = tuple[type[Exception], ...]


def check_call(call: CollectiveCall, model: Model, given: Optimizers) -> list[DistributedOptimizer]:
    """Collective. Check that every rank is making this call, and return the optimizers in a fixed order."""
    optimizers: list[Any] = list(given) if isinstance(given, list | tuple) and given else [given]
    for optimizer in optimizers:
        if not isinstance(optimizer, DistributedOptimizer):
            raise ConfigError(
                f"{call.value} takes a DistributedAdam or a DistributedMuon, not a "
                f"{type(optimizer).__name__}. Pass one or a list of them, and keep the state_dict() of any "
                "other optimizer in extra."
            )
    if len(set(map(id, optimizers))) < len(optimizers):
        raise ConfigError(f"{call.value} was given one optimizer twice. List each once.")
    if len(optimizers) > 1:
        params = (param for module in modules_of(model, check=False) for param in module.parameters())
        places = {id(param): place for place, param in enumerate(params)}
        optimizers.sort(key=lambda o: min(places.get(key, len(places)) for key in o._engine.params.by_id))
        optimizers.sort(key=lambda o: -o._engine.ranks)  # the largest group has any rank that differs

    first, *others = (optimizer._engine for optimizer in optimizers)
    first.rendezvous(call)
    sizes = [f"an optimizer with process group size {engine.ranks}" for engine in (first, *others)]
    if difference := first_difference(first.state.control, sizes):
        raise RankMismatchError(f"{difference} Pass the same optimizers to {call.value} on every rank.")
    for engine in others:
        engine.rendezvous(call)
    if others and len({_members(engine.state.control) for engine in (first, *others)}) > 1:
        raise ConfigError(
            "The optimizers' process groups have different ranks, and a checkpoint holds one copy of the "
            f"model. Call {call.value} for each optimizer, with its part of the model and a folder for each "
            "process group."
        )
    return optimizers


def _members(control: ControlGroup) -> frozenset[int]:
    """Collective. Return the group's global ranks."""
    own = dist.get_rank() if dist.is_initialized() else control.rank
    return frozenset(control.all_reduce_max([own * (rank == control.rank) for rank in range(control.size)]))


def folder_path(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ConfigError(f"{folder!r} is not a folder name. Pass the checkpoint's path first.")
    # No lookup: a host would remember that the folder is missing, and not see it once rank 0 has made it.
    return Path(folder).expanduser().absolute()


@contextmanager
def failures_named(action: str, kinds: Kinds = (OSError, RuntimeError)) -> Iterator[None]:
    """Turn an error of the file system, or of the link to a rank that has died, into a CheckpointError."""
    try:
        yield
    except DistOptError:
        raise
    except kinds as error:
        raise CheckpointError(f"{action}: {error}") from error


@contextmanager
def file_io(control: ControlGroup, action: str, kinds: Kinds = (OSError, RuntimeError)) -> Iterator[None]:
    """Collective. A block that may be slow, or fail, on any rank. It must not communicate."""
    with slow_io(control), failures_named(action, kinds):
        yield
