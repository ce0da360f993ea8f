"""The rendezvous around a framework's save, where only rank 0 may have called it, or may be slow to write."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Any

import torch.distributed as dist
from torch import nn

from fp8_distopt.checkpoint.background import finish_before_blocking_save
from fp8_distopt.checkpoint.heartbeat import heartbeat
from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.optim.optimizer import DistributedOptimizer
from fp8_distopt.optim.sharded.readers import read_timeout
from fp8_distopt.runtime.torch_private import default_store

SAVE_TIMEOUT = 60.0
_ARRIVALS = "fp8_distopt/ranks waiting to save"


def checked_timeout(seconds: Any) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) > 0:
        raise ConfigError(f"save_timeout={seconds!r} is invalid. Pass a number of seconds above 0.")
    return float(seconds)


def wait_for_all_ranks(call: str, seconds: float) -> None:
    """Raise on rank 0 unless all other ranks arrive within `seconds`.

    Scripts written for DDP often save on rank 0 alone while the others wait in a barrier. Arrivals are
    counted in the job's store, because a collective that times out would break its process group.
    """
    if not dist.is_initialized() or (others := dist.get_world_size() - 1) == 0:
        return
    store = default_store()
    if dist.get_rank() != 0:
        store.add(_ARRIVALS, 1)
        return
    deadline = time.monotonic() + seconds
    while (arrived := store.add(_ARRIVALS, 0)) < others:
        if time.monotonic() > deadline:
            raise UsageError(
                f"Rank 0 called {call}, but {others - arrived} of the other ranks did not within "
                f"{seconds:g} s. Each holds a shard of the optimizer's state, so call it on every rank; only "
                "one of them writes. If they are merely slow, pass a longer save_timeout."
            )
        time.sleep(0.01)
    store.add(_ARRIVALS, -others)


def reading_to_save(model: nn.Module, seconds: float) -> AbstractContextManager[None]:
    """In the block, rank 0 raises if no other rank has joined its read of a sharded weight in `seconds`."""
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    return read_timeout(model.parameters(), seconds if is_first else math.inf)


@contextmanager
def waiting_for_writers(optimizer: DistributedOptimizer) -> Iterator[None]:
    """Collective. Hold every rank until all have left the block, so that a slow write times nothing out.

    It takes the background saves' control group, since a hook in the block may call the optimizer.
    """
    finish_before_blocking_save(None)
    with heartbeat(optimizer._engine.state.control.for_background_thread()):
        yield
