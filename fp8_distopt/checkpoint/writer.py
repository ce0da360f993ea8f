"""Writing one rank's shards into its data file, through torch.distributed.checkpoint."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter, WriteItem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from fp8_distopt.checkpoint import local_dcp
from fp8_distopt.checkpoint.manifest import BLOCK_BYTES, CRC_DIGITS, Extent
from fp8_distopt.checkpoint.values import dtype_name
from fp8_distopt.optim.state.parts import Piece
from fp8_distopt.runtime.tensors import host_bytes


class DataFile(NamedTuple):
    size: int
    index_position: int
    index_checksum: int


def write_pieces(path: Path, pieces: Mapping[str, Piece]) -> DataFile:
    """Write the pieces back to back, and then their index."""
    writer = _FileWriter(path)
    local_dcp.save(_PiecePlanner(pieces), writer)
    return writer.written


class _PiecePlanner(SavePlanner):
    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        self._pieces = pieces

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        """Ignore the state dict: the constructor was given the pieces."""

    def create_local_plan(self) -> SavePlan:
        items = []
        for key, (span, total, dtype, _) in self._pieces.items():
            if span.start < span.stop:
                chunk = ChunkStorageMetadata(torch.Size([span.start]), torch.Size([span.stop - span.start]))
                data = TensorWriteData(chunk, TensorProperties(dtype), torch.Size([total]))
                items.append(
                    WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
                )
        return SavePlan(items)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        return all_plans, Metadata({})  # the manifest replaces DCP's metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._pieces[write_item.index.fqn].get()


class _FileWriter(StorageWriter):
    """Replaces `FileSystemWriter`, which pickles its metadata and writes no checksums."""

    def __init__(self, path: Path) -> None:
        self._path, self.written = path, DataFile(0, 0, 0)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        with self._path.open("wb") as file:
            for item in plan.items:
                tensor = planner.resolve_data(item)
                assert isinstance(tensor, torch.Tensor) and item.index.offset is not None
                raw = host_bytes(tensor)
                blocks = (raw[start : start + BLOCK_BYTES] for start in range(0, len(raw), BLOCK_BYTES))
                checksums = "".join(f"{zlib.crc32(block):0{CRC_DIGITS}x}" for block in blocks)
                start, dtype = item.index.offset[0], dtype_name(tensor.dtype)
                extent = Extent(dtype, start, tensor.numel(), file.tell(), checksums)
                results.append(WriteResult(item.index, file.write(raw), extent))
            index = json.dumps({r.index.fqn: r.storage_data for r in results}, separators=(",", ":")).encode()
            self.written = DataFile(file.tell() + len(index), file.tell(), zlib.crc32(index))
            file.write(index)
            file.flush()
            os.fsync(file.fileno())
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Rank 0 commits the save, once every rank has written."""

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """No setup is needed."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """It writes one file, once."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False
