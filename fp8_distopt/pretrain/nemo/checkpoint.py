"""Checkpoints in Megatron's `torch_dist` format, which loads at any parallel sizes.

Each checkpoint also has a `run.json`, with the trainer's own state and a CRC of every other file.
"""

import json
import os
import shutil
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies import torch as torch_dist

from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.errors import CheckpointError, DamagedCheckpointError
from fp8_distopt.pretrain.nemo.pickles import require_plain_data
from fp8_distopt.pretrain.nemo.trainer import MegatronTrainer
from fp8_distopt.pretrain.output import MEGATRON_RUN_FILE as RUN_FILE
from fp8_distopt.runtime.files import atomic_write, durable_rename, fsync, partial_path

_LAYOUT = {
    "distrib_optim_sharding_type": "fully_reshardable",
    "singleton_local_shards": False,
    "chained_optim_avoid_prefix": True,
}


def save(folder: Path, trainer: MegatronTrainer, extra: dict[str, Any], control: ControlGroup) -> None:
    """Write a checkpoint under a temporary name, and rename it when it is complete. Collective."""
    partial, is_rank0 = partial_path(folder), control.rank == 0
    try:
        with _file_io(control):
            if is_rank0:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
        state, metadata = _sharded_state(trainer, _LAYOUT, is_loading=False)
        with _torch_dist_errors():
            strategy = _InProcessSave("torch_dist", 1)
            dist_checkpointing.save(state, str(partial), strategy, content_metadata=metadata)
        with _file_io(control):
            listing = sorted(os.listdir(partial)) if is_rank0 else []
        names = json.loads(control.broadcast_text(0, json.dumps(listing)))
        with _file_io(control):
            checksums = {name: _checksum(partial / name) for name in names[_local_slice(control)]}
            for name in checksums:
                fsync(partial / name)
        gathered = map(json.loads, control.gather_text(json.dumps(checksums)))
        with _file_io(control):
            if is_rank0:
                files = {name: crc for part in gathered for name, crc in part.items()}
                run = {"extra": extra, "metadata": metadata, "files": files}
                with atomic_write(partial / RUN_FILE) as path:
                    path.write_text(json.dumps(run, indent=1))
                durable_rename(partial, folder)
    except CheckpointError:
        if is_rank0:
            shutil.rmtree(partial, ignore_errors=True)
        raise


def load(folder: Path, trainer: MegatronTrainer, control: ControlGroup) -> dict[str, Any]:
    """Verify every file, then load the checkpoint and return its `extra`. Collective."""
    with _file_io(control):
        run = read_run_file(folder)
        paths = [folder / name for name in sorted(run["files"])[_local_slice(control)]]
        damaged = [path for path in paths if not path.is_file() or _checksum(path) != run["files"][path.name]]
    with fail_together(control):  # a separate block, so that all ranks raise the same class of error
        if damaged:
            raise DamagedCheckpointError(f"'{damaged[0]}' is missing or corrupt.")
    with _file_io(control):
        require_plain_data(folder, run["files"], _local_slice(control))
    state, _ = _sharded_state(trainer, run["metadata"], is_loading=True)
    with _torch_dist_errors():
        loaded = dist_checkpointing.load(state, str(folder))
    for name, chunk in _named_chunks(trainer).items():
        chunk.load_state_dict(loaded[name])
    trainer.optimizer.load_state_dict(loaded["optimizer"])
    return run["extra"]


def read_run_file(folder: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        run = json.loads((folder / RUN_FILE).read_bytes())
        if all(Path(name).name == name for name in run["files"]) and {"extra", "metadata"} <= run.keys():
            return run
    raise DamagedCheckpointError(f"'{folder / RUN_FILE}' is missing or corrupt.")


class _InProcessSave(torch_dist.TorchDistSaveShardedStrategy):
    """Writes in this process. Megatron's strategy forks writers, which a stop signal would kill mid-save."""

    def save(self, sharded_state_dict: Any, checkpoint_dir: str) -> None:
        by_key, _, _ = torch_dist._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        planner = torch_dist.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        writer = _Writer(checkpoint_dir)
        dcp.save(torch_dist.mcore_to_pyt_state_dict(by_key, False), storage_writer=writer, planner=planner)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Leave out torch's storage metadata, which would pickle the temporary path."""


def _named_chunks(trainer: MegatronTrainer) -> dict[str, Any]:
    chunks = [chunk.module for chunk in trainer.chunks]
    return {"model": chunks[0]} if len(chunks) == 1 else {f"model{n}": c for n, c in enumerate(chunks)}


def _sharded_state(
    trainer: MegatronTrainer, metadata: dict[str, Any], is_loading: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the sharded state dict, and `metadata` with what the optimizer has added for loading."""
    trainer.optimizer.wait_for_params()
    transient = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "distrib_optim_fully_reshardable_mem_efficient": True,
    }
    full = metadata | transient
    state = {name: chunk.sharded_state_dict(metadata=full) for name, chunk in _named_chunks(trainer).items()}
    state["optimizer"] = trainer.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=full)
    return state, {key: value for key, value in full.items() if key not in transient}


def _local_slice(control: ControlGroup) -> slice:
    return slice(control.rank, None, control.size)


def _checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            crc = zlib.crc32(block, crc)
    return crc


@contextmanager
def _file_io(control: ControlGroup) -> Iterator[None]:
    """Raise `CheckpointError` on every rank if the block raises `OSError` on any rank."""
    with fail_together(control):
        try:
            yield
        except OSError as error:
            raise CheckpointError(str(error)) from error


@contextmanager
def _torch_dist_errors() -> Iterator[None]:
    """Convert torch's CheckpointException, which it raises on every rank."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Megatron calls functions that torch has deprecated
            yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"rank {rank}: {cause.__context__ or cause}") from None
