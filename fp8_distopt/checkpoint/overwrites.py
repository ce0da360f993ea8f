"""Notices a rank that saves its pipeline stages one after the other, each replacing the one before.

The files cannot show it, since the same ranks may well replace a checkpoint with another model's. What gives
it away is that both models were training side by side. `folder.py` guards against the stages of other ranks.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from fp8_distopt import ownership
from fp8_distopt.checkpoint.folder import is_complete
from fp8_distopt.errors import CheckpointError
from fp8_distopt.optim.engine import Engine
from fp8_distopt.optim.optimizer import DistributedOptimizer


class _Save(NamedTuple):
    folder: Path
    step: int
    modules: WeakSet[nn.Module]
    others: WeakSet[ownership.Owner]  # the engines that this process had then


class _History(threading.local):  # XLA's replicas can be threads
    def __init__(self) -> None:
        self.last_saves = WeakKeyDictionary[Engine, _Save]()


_history = _History()


def record_save(
    folder: Path, modules: Sequence[nn.Module], optimizers: Sequence[DistributedOptimizer]
) -> None:
    forget_saves(folder)
    for engine in (optimizer._engine for optimizer in optimizers):
        _history.last_saves[engine] = _Save(
            folder, _step(engine), WeakSet(modules), WeakSet(ownership.all_owners())
        )


def forget_saves(folder: Path) -> None:
    """Whatever has loaded a checkpoint carries on from it, and may replace it."""
    for engine, save in list(_history.last_saves.items()):
        if save.folder == folder:
            _history.last_saves.pop(engine, None)


def require_same_model(
    folder: Path, modules: Sequence[nn.Module], optimizers: Sequence[DistributedOptimizer]
) -> None:
    """Raise if this save would replace another stage's, or warn if it may as well be another run's."""
    engine, ours = optimizers[0]._engine, _parameters(modules)
    for earlier, save in list(_history.last_saves.items()):
        if save.folder != folder or not earlier.is_alive or engine not in save.others:
            continue
        theirs = _parameters(save.modules)
        if save.step != _step(engine) or theirs.keys() <= ours.keys() or not is_complete(folder):
            continue
        message = (
            f"'{folder}' holds what this rank has just saved of another model, at the same step. If the two "
            "are stages of one model, save them in one call: save_checkpoint(folder, [stage, other_stage], "
            "optimizers). Otherwise give each a folder of its own."
        )
        if set(theirs.values()) != set(ours.values()) or engine.state.mesh.pipeline.size > 1:
            raise CheckpointError(message)
        warnings.warn(f"{message} It is being replaced.", stacklevel=4)


def _parameters(modules: Iterable[nn.Module]) -> dict[int, tuple[str, tuple[int, ...]]]:
    return {id(p): (name, tuple(p.shape)) for module in modules for name, p in module.named_parameters()}


def _step(engine: Engine) -> int:
    return int(engine.state.steps.max())
