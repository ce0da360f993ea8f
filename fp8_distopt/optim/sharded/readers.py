"""The gathers behind some weights, for code that has a model and perhaps no optimizer any more."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim.sharded.gather_sync import GatherSync
from fp8_distopt.optim.sharded.param import is_sharded


def wait_for_readers(params: Iterable[torch.Tensor]) -> None:
    """Collective if any of these weights is sharded. Serve the other ranks until all have called this."""
    for gathers in _gathers_of(params):
        gathers.before_rendezvous()


@contextmanager
def read_timeout(params: Iterable[torch.Tensor], seconds: float) -> Iterator[None]:
    """In the block, a read of these weights raises if the other ranks have not joined it after `seconds`."""
    with ExitStack() as stack:
        for gathers in _gathers_of(params):
            stack.callback(setattr, gathers, "read_timeout", gathers.read_timeout)
            gathers.read_timeout = seconds
        yield


def _gathers_of(params: Iterable[Any]) -> list[GatherSync]:
    if not GatherSync.instances:  # spares a job without shard_params the walk over its model
        return []
    places = ((p.fp8 if isinstance(p, Fp8Weight) else p.elements).place for p in params if is_sharded(p))
    return list(dict.fromkeys(place.bucket.gathers for place in places))  # type: ignore[union-attr]
