"""`save_checkpoint`."""

from __future__ import annotations

import json
import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt.checkpoint.folder import Draft, hidden
from fp8_distopt.checkpoint.inventory import begin, failures_named, folder_path
from fp8_distopt.checkpoint.manifest import Array, Manifest, Stretch, data_file
from fp8_distopt.checkpoint.snapshot import Snapshot, take_snapshot
from fp8_distopt.checkpoint.writer import write_pieces
from fp8_distopt.comm.agreement import together
from fp8_distopt.comm.host import Host
from fp8_distopt.errors import CheckpointError
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.optim.grad_sync import Call

logger = logging.getLogger(__name__)


class PendingSave:
    """A save that may still be writing. Python waits for it before it exits."""

    def __init__(self, write: Callable[[], None] | None = None) -> None:
        self._error: Exception | None = None
        self._thread = threading.Thread(
            target=self._run, args=(write,), name="fp8_distopt-save", daemon=False
        )
        if write is not None:
            _unawaited.append(self)
            self._thread.start()

    def done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Returns once the checkpoint is complete, or raises why it is not."""
        if not self.done():
            self._thread.join()
        with suppress(ValueError):  # XLA's replicas may be threads, which wait for each other's too
            _unawaited.remove(self)
        if self._error is not None:
            raise self._error

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            logger.error("A background save failed. %s", error)
            # Its traceback would keep the copy of the state alive.
            self._error = CheckpointError(str(error))


_unawaited: list[PendingSave] = []


def finish_background_saves() -> CheckpointError | None:
    """Returns a failure that no `wait()` has reported."""
    failure = None
    for pending in list(_unawaited):
        try:
            pending.wait()
        except CheckpointError as error:
            failure = CheckpointError(f"An earlier background save failed. {error}")
    return failure


@torch.no_grad()
def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: DistributedAdam,
    extra: Any = None,
    *,
    background: bool = False,
) -> PendingSave:
    """Collective. Saves the model's state, the optimizer's and `extra`, but no gradients.

    A checkpoint that is already in `folder` is replaced, and stays loadable until then. With `background`,
    this rank's share is copied to host memory and written while training goes on.
    """
    engine = begin(Call.SAVE, optimizer)
    host = engine.mesh.host
    background = not host.maximum([not background])[0]  # one rank may have been told to stop
    with together(host):
        path = folder_path(folder)
        # A save that blocks can make up for an earlier one, and reports its own failure.
        if (failure := finish_background_saves()) and background:
            raise failure
        optimizer._require_untouched_containers()
    snapshot = take_snapshot(model, engine, optimizer.param_groups, extra, copy=background)
    saved_by = [dist.get_rank(), dist.get_world_size()] if dist.is_initialized() else [0, 1]
    if background:
        return PendingSave(partial(_write, host.in_background(), path, snapshot, saved_by))
    _write(host, path, snapshot, saved_by)
    return PendingSave()


def _write(host: Host, folder: Path, snapshot: Snapshot, saved_by: list[int]) -> None:
    named = partial(failures_named, f"Saving '{folder}' failed, and earlier checkpoints are as they were")
    with named(), ExitStack() as cleanup:
        draft = None
        with together(host), named():
            if host.rank == 0:
                draft = Draft(folder, saved_by)
                cleanup.callback(draft.close)
        token, is_new = json.loads(host.text_of(0, json.dumps(draft and [draft.token, draft.is_new])))
        work = hidden(folder) if is_new else folder
        with together(host), named():
            if not (work / data_file(0, token)).exists():
                raise CheckpointError(
                    f"'{folder}' is not the folder that the first rank is saving into. "
                    "Give every rank the same path, on a file system that all of them share."
                )
            written = write_pieces(work / data_file(host.rank, token), host.rank, snapshot.pieces)
        reports = host.collect(json.dumps(written))
        with together(host), named():
            if draft is not None:
                draft.commit(_manifest(token, saved_by, snapshot, reports))


def _manifest(token: str, saved_by: list[int], snapshot: Snapshot, reports: list[str]) -> Manifest:
    sizes, arrays = [], dict[str, Array]()
    for size, written in map(json.loads, reports):
        sizes.append(size)
        for key, (dtype, length, stretches) in written.items():
            arrays.setdefault(key, Array(dtype, length, [])).stretches.extend(Stretch(*s) for s in stretches)
    for array in arrays.values():
        array.stretches.sort()
    manifest = Manifest(token, sizes, saved_by, snapshot.groups, snapshot.counters, snapshot.tensors, arrays)
    if gap := manifest.first_gap():
        raise CheckpointError(
            f"The ranks that took part do not hold all of '{gap}'. Saving needs a real process group."
        )
    return manifest
