"""What a save and a load share: their first checks, and how they name a failure."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fp8_distopt.errors import CheckpointError, ConfigError, DistOptError
from fp8_distopt.optim.engine import CollectiveCall, Engine
from fp8_distopt.optim.optimizer import DistributedOptimizer


def check_call_and_get_engine(call: CollectiveCall, optimizer: DistributedOptimizer) -> Engine:
    """Collective. Check that every rank is making this call, and return the optimizer's engine."""
    if not isinstance(optimizer, DistributedOptimizer):
        raise ConfigError(f"{call.value} takes a DistributedAdam, not a {type(optimizer).__name__}.")
    engine = optimizer._engine
    engine.rendezvous(call)
    return engine


def folder_path(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ConfigError(f"{folder!r} is not a folder name. Pass the checkpoint's path first.")
    return Path(folder).expanduser().resolve()


@contextmanager
def failures_named(action: str) -> Iterator[None]:
    """Turn an error of the file system, or of the link to a rank that has died, into a CheckpointError."""
    try:
        yield
    except DistOptError:
        raise
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"{action}: {error}") from error
