"""What a save and a load share: their first checks, and how they name a failure."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fp8_distopt.errors import CheckpointError, ConfigError, DistOptError
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.optim.engine import Engine
from fp8_distopt.optim.grad_sync import Call


def begin(call: Call, optimizer: DistributedAdam) -> Engine:
    """Collective."""
    if not isinstance(optimizer, DistributedAdam):
        raise ConfigError(f"{call.value} takes a DistributedAdam, not a {type(optimizer).__name__}.")
    engine = optimizer._engine
    engine.hooks.meet(call)
    return engine


def folder_path(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ConfigError(f"{folder!r} names no folder. Pass the checkpoint's path first.")
    return Path(folder).expanduser().resolve()


@contextmanager
def failures_named(action: str) -> Iterator[None]:
    """Of the file system, or of the link to a rank that has died."""
    try:
        yield
    except DistOptError:
        raise
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"{action}: {error}") from error
