"""Runs `torch.distributed.checkpoint` on this rank alone.

Its own collectives would pickle, and would share a process group with the training that a background save
overlaps. Its public entry points warn on every call that has none.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed.checkpoint import (
    CheckpointException,
    LoadPlanner,
    SavePlanner,
    StorageReader,
    StorageWriter,
)
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict


def save(planner: SavePlanner, writer: StorageWriter) -> None:
    with _own_errors():
        _save_state_dict({}, writer, no_dist=True, planner=planner)


def load(planner: LoadPlanner, reader: StorageReader) -> None:
    with _own_errors():
        _load_state_dict({}, reader, no_dist=True, planner=planner)


@contextmanager
def _own_errors() -> Iterator[None]:
    """It wraps them in a BaseException, which no `except Exception` would see."""
    try:
        yield
    except CheckpointException as wrapper:
        raise next(iter(wrapper.failures.values()))[0] from None
