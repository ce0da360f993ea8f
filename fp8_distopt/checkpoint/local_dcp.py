"""Runs `torch.distributed.checkpoint` (DCP) on one rank, without collectives.

DCP's collectives pickle their arguments, and a background save would share their group with training.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed.checkpoint as dcp

from fp8_distopt.runtime import torch_private


def save(planner: dcp.SavePlanner, writer: dcp.StorageWriter) -> None:
    with _unwrap_errors():
        torch_private.dcp_save(planner, writer)


@contextmanager
def _unwrap_errors() -> Iterator[None]:
    """Re-raise the original error. DCP wraps it in a BaseException, which `except Exception` would miss."""
    try:
        yield
    except dcp.CheckpointException as wrapper:
        raise next(iter(wrapper.failures.values()))[0] from None
