"""A run's checkpoints in Megatron's `torch_dist` format, which loads at any parallel sizes.

`run.json` adds the trainer's own state, and each file's checksum.
"""

import json
import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies import torch as torch_dist

from fp8_distopt.errors import CheckpointError, DamagedCheckpointError
from fp8_distopt.pretrain.nemo.pickles import require_plain_data
from fp8_distopt.pretrain.nemo.trainer import MegatronTrainer
from fp8_distopt.pretrain.output import MEGATRON_RUN_FILE as RUN_FILE
from fp8_distopt.runtime.files import partial_path

T = TypeVar("T")

_LAYOUT = {
    "distrib_optim_sharding_type": "fully_reshardable",
    "singleton_local_shards": False,
    "chained_optim_avoid_prefix": True,
}


def save(folder: Path, trainer: MegatronTrainer, extra: dict[str, Any]) -> None:
    """Collective. The folder gets its name only when it is whole."""
    draft, is_first = partial_path(folder), dist.get_rank() == 0

    def prepare() -> None:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)

    def commit(checksums: list[dict[str, int]]) -> None:
        files = {name: crc for share in checksums for name, crc in share.items()}
        with (draft / RUN_FILE).open("w", encoding="ascii") as file:
            json.dump({"extra": extra, "metadata": metadata, "files": files}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(folder)

    try:
        _together(lambda: prepare() if is_first else None)
        state, metadata = _sharded_state(trainer, _LAYOUT, is_loading=False)
        with _own_errors():
            dist_checkpointing.save(
                state, str(draft), _InProcessSave("torch_dist", 1), content_metadata=metadata
            )
        names = _together(lambda: sorted(os.listdir(draft)) if is_first else [])[0]
        checksums = _together(lambda: {name: _checksum(draft / name, sync=True) for name in names[_share()]})
        _together(lambda: commit(checksums) if is_first else None)
    except CheckpointError:
        if is_first:
            shutil.rmtree(draft, ignore_errors=True)
        raise


def load(folder: Path, trainer: MegatronTrainer) -> dict[str, Any]:
    """Collective. Nothing is changed until every file has passed its checks."""
    run = _together(lambda: _read_run(folder))[0]
    _together(lambda: _verify(folder, run["files"]))
    _together(lambda: require_plain_data(folder, run["files"], _share()))
    state, _ = _sharded_state(trainer, run["metadata"], is_loading=True)
    with _own_errors():
        loaded = dist_checkpointing.load(state, str(folder))
    for name, chunk in _named_chunks(trainer).items():
        chunk.load_state_dict(loaded[name])
    trainer.optimizer.load_state_dict(loaded["optimizer"])
    return run["extra"]


def read_extra(folder: Path) -> Any:
    return _read_run(folder)["extra"]


class _InProcessSave(torch_dist.TorchDistSaveShardedStrategy):
    """Megatron's writes through helper processes, which the signal that asks for a last save would kill."""

    def save(self, sharded_state_dict: Any, checkpoint_dir: str) -> None:
        by_key, _, _ = torch_dist._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        planner = torch_dist.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        writer = _Writer(checkpoint_dir)
        dcp.save(torch_dist.mcore_to_pyt_state_dict(by_key, False), storage_writer=writer, planner=planner)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would put the draft's path into the metadata, as a pickled object."""


def _named_chunks(trainer: MegatronTrainer) -> dict[str, Any]:
    chunks = [chunk.module for chunk in trainer.chunks]
    return {"model": chunks[0]} if len(chunks) == 1 else {f"model{n}": c for n, c in enumerate(chunks)}


def _sharded_state(
    trainer: MegatronTrainer, metadata: dict[str, Any], is_loading: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Also returns the metadata, to which the optimizer adds what a load must know."""
    trainer.optimizer.wait_for_params()
    for_now = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "distrib_optim_fully_reshardable_mem_efficient": True,
    }
    given = metadata | for_now
    state = {name: chunk.sharded_state_dict(metadata=given) for name, chunk in _named_chunks(trainer).items()}
    state["optimizer"] = trainer.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=given)
    return state, {key: value for key, value in given.items() if key not in for_now}


def _read_run(folder: Path) -> dict[str, Any]:
    try:
        run = json.loads((folder / RUN_FILE).read_bytes())
        if (
            all(PurePosixPath(name).name == name for name in run["files"])
            and {"extra", "metadata"} <= run.keys()
        ):
            return run
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    raise DamagedCheckpointError(f"'{folder / RUN_FILE}' is missing, or is not as it was written.")


def _verify(folder: Path, files: dict[str, int]) -> None:
    for name in sorted(files)[_share()]:
        if not (folder / name).is_file() or _checksum(folder / name) != files[name]:
            raise DamagedCheckpointError(f"'{folder / name}' is missing, or is not as it was written.")


def _share() -> slice:
    """This rank's part of a list that all ranks have."""
    return slice(dist.get_rank(), None, dist.get_world_size())


def _checksum(path: Path, sync: bool = False) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            crc = zlib.crc32(block, crc)
        if sync:
            os.fsync(file.fileno())
    return crc


def _together(action: Callable[[], T]) -> list[T]:
    """Every rank's result, or on every rank the first error."""
    outcome: Any
    try:
        outcome = action()
    except CheckpointError as error:
        outcome = error
    except OSError as error:
        outcome = CheckpointError(str(error))
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    for outcome in outcomes:
        if isinstance(outcome, CheckpointError):
            raise outcome
    return outcomes


@contextmanager
def _own_errors() -> Iterator[None]:
    """torch raises its CheckpointException on every rank."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Megatron calls functions that torch has deprecated
            yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"rank {rank}: {cause.__context__ or cause}") from None
