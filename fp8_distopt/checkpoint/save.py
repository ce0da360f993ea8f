"""`save_checkpoint`."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt.checkpoint.background import (
    PendingSave,
    finish_background_saves,
    finish_before_blocking_save,
)
from fp8_distopt.checkpoint.common import Optimizers, check_call, failures_named, folder_path
from fp8_distopt.checkpoint.folder import SaveTransaction
from fp8_distopt.checkpoint.manifest import Array, Extent, Manifest, data_file
from fp8_distopt.checkpoint.snapshot import Snapshot, take_snapshot
from fp8_distopt.checkpoint.writer import write_pieces
from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.errors import CheckpointError
from fp8_distopt.optim.engine import CollectiveCall
from fp8_distopt.runtime.files import partial_path


@torch.no_grad()
def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers,
    extra: Any = None,
    *,
    background: bool = False,
) -> PendingSave:
    """Collective. Save the model's state, the optimizer's and `extra`, but no gradients.

    `optimizer` may be a list of optimizers that have the same ranks. A checkpoint that is already in `folder`
    is replaced, and stays loadable until then. With `background`, this rank's share is copied to host memory
    and written while training goes on.
    """
    optimizers = check_call(CollectiveCall.SAVE, model, optimizer)
    states = [each._engine.state for each in optimizers]
    control = states[0].control
    background = not control.all_reduce_max([not background])[0]  # one rank may have been told to stop
    with fail_together(control):
        path = folder_path(folder)
        finish_background_saves() if background else finish_before_blocking_save(path)
        for each in optimizers:
            each._require_unedited()
    snapshot = take_snapshot(
        model, states, [each.param_groups for each in optimizers], extra, copy=background
    )
    saved_by = [dist.get_rank(), dist.get_world_size()] if dist.is_initialized() else [0, 1]
    if background:
        return PendingSave(partial(_write, control.for_background_thread(), path, snapshot, saved_by), path)
    _write(control, path, snapshot, saved_by)
    return PendingSave()


def _write(control: ControlGroup, folder: Path, snapshot: Snapshot, saved_by: list[int]) -> None:
    named = partial(failures_named, f"Saving '{folder}' failed, and earlier checkpoints are as they were")
    with named(), ExitStack() as cleanup:
        transaction = None
        with fail_together(control), named():
            if control.rank == 0:
                transaction = SaveTransaction(folder, saved_by)
                cleanup.callback(transaction.close)
        token, is_new = json.loads(
            control.broadcast_text(0, json.dumps(transaction and [transaction.token, transaction.is_new]))
        )
        work = partial_path(folder) if is_new else folder
        with fail_together(control), named():
            if not (work / data_file(0, token)).exists():
                raise CheckpointError(
                    f"'{folder}' is not the folder that rank 0 is saving into. "
                    "Give every rank the same path, on a file system that all of them share."
                )
            written = write_pieces(work / data_file(control.rank, token), control.rank, snapshot.pieces)
        reports = control.gather_text(json.dumps(written))
        with fail_together(control), named():
            if transaction is not None:
                transaction.commit(_manifest(token, saved_by, snapshot, reports))


def _manifest(token: str, saved_by: list[int], snapshot: Snapshot, reports: list[str]) -> Manifest:
    sizes, arrays = [], dict[str, Array]()
    for size, written in map(json.loads, reports):
        sizes.append(size)
        for key, (dtype, length, extents) in written.items():
            arrays.setdefault(key, Array(dtype, length, [])).extents.extend(Extent(*s) for s in extents)
    for array in arrays.values():
        array.extents.sort()
    manifest = Manifest(token, sizes, saved_by, snapshot.groups, snapshot.counters, snapshot.tensors, arrays)
    if gap := manifest.incomplete_key():
        raise CheckpointError(
            f"The ranks that took part do not hold all of '{gap}'. Saving needs a real process group."
        )
    return manifest
