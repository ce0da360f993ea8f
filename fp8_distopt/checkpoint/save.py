"""`save_checkpoint`."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt.checkpoint.background import (
    PendingSave,
    finish_background_saves,
    finish_before_blocking_save,
)
from fp8_distopt.checkpoint.common import Optimizers, check_call, failures_named, file_io, folder_path
from fp8_distopt.checkpoint.folder import SaveTransaction, hidden_path, is_manifest_of
from fp8_distopt.checkpoint.heartbeat import slow_io
from fp8_distopt.checkpoint.manifest import MANIFEST, Array, Manifest, Run, data_file, extra_key
from fp8_distopt.checkpoint.snapshot import Snapshot, take_snapshot
from fp8_distopt.checkpoint.values import dtype_name
from fp8_distopt.checkpoint.visibility import visible_to_all
from fp8_distopt.checkpoint.writer import DataFile, write_pieces
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.errors import CheckpointError, DistOptError
from fp8_distopt.optim.engine import CollectiveCall
from fp8_distopt.optim.state.parts import span_of


class _Report(NamedTuple):
    """What a rank tells rank 0. A tensor's fragments begin at most three runs if the shards are equal."""

    file: DataFile
    shared_bytes: int  # of the arrays that the manifest lists
    has_own_extra: bool
    slots: list[int]
    run_starts: list[tuple[int, int, int, int]]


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
    with slow_io(control):
        path = folder_path(folder)
        target = path.resolve() if control.rank == 0 else None
        finish_background_saves() if background else finish_before_blocking_save(path)
        for each in optimizers:
            each._require_unedited()
    snapshot = take_snapshot(
        model, states, [each.param_groups for each in optimizers], extra, copy=background
    )
    saved_by = [dist.get_rank(), dist.get_world_size()] if dist.is_initialized() else [0, 1]
    write = partial(_write, path, target, snapshot, saved_by)
    if background:
        return PendingSave(partial(write, control.for_background_thread()), path)
    write(control)
    return PendingSave()


def _write(
    folder: Path, target: Path | None, snapshot: Snapshot, saved_by: list[int], control: ControlGroup
) -> None:
    """Collective. `target` is rank 0's `folder` without its links, and None on the other ranks."""
    action, transaction = f"Saving '{folder}' failed, and earlier checkpoints are as they were", None
    together = partial(file_io, control, action, (Exception,))  # so that all ranks raise a `DistOptError`
    try:
        with failures_named(action):
            try:
                with together():
                    transaction = SaveTransaction(target, saved_by, control.size) if target else None
                opened = transaction and [transaction.token, str(folder), str(target), str(transaction.work)]
                token, *paths = json.loads(control.broadcast_text(0, json.dumps(opened)))
                with together():
                    final, work = _own_paths(folder, token, *map(Path, paths))
                if not visible_to_all(control, work / data_file(0, token), os.path.exists):
                    raise CheckpointError(
                        f"'{folder}' is not the folder that rank 0 is saving into. "
                        "Give every rank the same path, on a file system that all of them share."
                    )
                with together():
                    file = write_pieces(work / data_file(control.rank, token), snapshot.pieces)
                reports = control.gather_text(_report(file, snapshot, control.rank))
                # If a rank dies now, the others cannot know whether the rename has happened.
                with (
                    failures_named(
                        f"Saving '{folder}' was cut short. It holds this checkpoint or the one before"
                    ),
                    together(),
                ):
                    if transaction is not None:
                        transaction.commit(_manifest(token, saved_by, snapshot, reports))
            except DistOptError:
                with together():
                    if transaction is not None:
                        with closing(transaction):
                            transaction.require_open()  # the cause of whatever a rank then found missing
                raise
        with failures_named(action := f"'{folder}' was saved, but the call could not end"):
            visible_to_all(control, final / MANIFEST, partial(is_manifest_of, token))  # any rank may load it
            with file_io(control, action):
                if transaction is not None:
                    transaction.close()
    finally:
        if transaction is not None:
            transaction.close()


def _own_paths(folder: Path, token: str, first_folder: Path, target: Path, work: Path) -> tuple[Path, Path]:
    """Return rank 0's final and working directories as this rank names them. Its mount may be elsewhere."""
    if folder == first_folder:
        return target, work
    own = folder.resolve()
    return own, own if work == target else hidden_path(own, token)


def _report(file: DataFile, snapshot: Snapshot, rank: int) -> str:
    shared = (piece for key, piece in snapshot.pieces.items() if key in snapshot.arrays)
    shared_bytes = sum((piece.span.stop - piece.span.start) * piece.dtype.itemsize for piece in shared)
    has_own_extra = rank > 0 and extra_key(rank) in snapshot.pieces
    report = _Report(file, shared_bytes, has_own_extra, snapshot.slots, snapshot.run_starts)
    return json.dumps(report, separators=(",", ":"))


def _manifest(token: str, saved_by: list[int], snapshot: Snapshot, texts: list[str]) -> Manifest:
    reports = [_Report(*json.loads(text)) for text in texts]
    writers = {slot: rank for rank, report in enumerate(reports) for slot in report.slots}
    starts = defaultdict(list)
    for report in reports:
        for tensor, optimizer, start, count in report.run_starts:
            starts[tensor].append((slice(start, start + count), report.slots[optimizer]))
    arrays = {}
    for key, (dtype, length, writer, tensor, part) in snapshot.arrays.items():
        if writer is None:
            spans = ((span_of(part, elements), slot) for elements, slot in starts[tensor])
            runs = sorted(Run(span.start, span.stop - span.start, slot) for span, slot in spans)
        else:
            runs = [Run(0, length, reports[writer].slots[0])] if length else []
        arrays[key] = Array(dtype_name(dtype), length, runs)
    manifest = Manifest(
        token=token,
        file_bytes=[report.file[0] for report in reports],
        indexes=[list(report.file[1:]) for report in reports],
        writers=[writers.get(slot, -1) for slot in range(len(reports) * len(snapshot.slots))],
        saved_by=saved_by,
        groups=snapshot.groups,
        counters=snapshot.counters,
        extras_differ=any(report.has_own_extra for report in reports),
        tensors=snapshot.tensors,
        arrays=arrays,
    )
    needed = sum(array.length * array.dtype.itemsize for array in snapshot.arrays.values())
    if manifest.inconsistency() or sum(report.shared_bytes for report in reports) != needed:
        raise CheckpointError(
            "The ranks that took part do not hold all of the state. Saving needs a real process group."
        )
    return manifest
