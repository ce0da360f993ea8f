"""Reading any extent of a checkpoint's arrays, with every byte checked."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    LoadPlan,
    LoadPlanner,
    Metadata,
    ReadItem,
    StorageReader,
)
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from fp8_distopt.checkpoint import local_dcp, manifest
from fp8_distopt.checkpoint.folder import is_complete
from fp8_distopt.checkpoint.manifest import BLOCK_BYTES, CRC_DIGITS, Manifest, damaged, part_key, rank_key
from fp8_distopt.checkpoint.values import from_json, parse_dtype
from fp8_distopt.errors import CheckpointError
from fp8_distopt.optim.state.parts import Parts, SavedState
from fp8_distopt.runtime.tensors import host_bytes


class CheckpointReader(StorageReader):
    """Reads and verifies a checkpoint's arrays. It works as a `storage_reader` for torch's DCP too."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._rank = 0
        self.reset(folder)

    def read_as(self, rank: int, ranks: int) -> None:
        """Read per-rank arrays as `rank` if `ranks` ranks saved the checkpoint, and otherwise as rank 0."""
        self._rank = rank if ranks == len(self.manifest.file_bytes) else 0

    def saved(self, name: str) -> SavedState:
        record = self.manifest.tensors[name]

        def read(wanted: Mapping[str, slice]) -> Parts:
            found = self.read({part_key(name, part): span for part, span in wanted.items()})
            return dict(zip(wanted, found.values(), strict=True))

        dtypes = {part: self._arrays[part_key(name, part)].properties.dtype for part in record.parts}
        return SavedState(
            tuple(record.shape), tuple(record.strides), record.step, record.scaling, dtypes, read
        )

    def value(self, key: str) -> Any:
        """Read an array that holds a Python value."""
        (raw,) = self.read({key: slice(None)}).values()
        try:
            return from_json(json.loads(bytes(host_bytes(raw))))
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise damaged(self.folder, f"holds an unreadable '{key}' ({error!r})") from error

    def read(self, wanted: Mapping[str, slice]) -> Parts:
        chunks = self._chunks(wanted)
        tensors = {
            key: torch.empty(chunk.sizes, dtype=self._arrays[key].properties.dtype, device="cpu")
            for key, chunk in chunks.items()
        }
        local_dcp.load(_ExtentPlanner(self._items(chunks), tensors), self)
        return dict(zip(wanted, tensors.values(), strict=True))

    def verify(self, wanted: Mapping[str, slice]) -> None:
        """Raise what `read` would, but keep no data."""
        for item in self._items(self._chunks(wanted)):
            for _ in self._checked_bytes(item):
                pass

    def require_files(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._open(rank).close()

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for item in plan.items:
            target = planner.resolve_tensor(item)
            dtype = self._arrays[item.storage_index.fqn].properties.dtype
            is_direct = target.is_cpu and target.is_contiguous() and target.dtype == dtype
            landing = target if is_direct else torch.empty(item.lengths, dtype=dtype, device="cpu")
            raw, filled = host_bytes(landing), 0
            for block in self._checked_bytes(item):
                raw[filled : filled + len(block)] = block
                filled += len(block)
            if not is_direct:
                target.detach().copy_(landing)
            planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is None:
            return
        self.folder = Path(checkpoint_id)
        self.manifest = Manifest.read(self.folder)
        self._arrays = {
            key: TensorStorageMetadata(
                TensorProperties(parse_dtype(dtype)),
                torch.Size([length]),
                [ChunkStorageMetadata(torch.Size([s.start]), torch.Size([s.length])) for s in extents],
            )
            for key, (dtype, length, extents) in self.manifest.arrays.items()
        }

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata(self._arrays)  # type: ignore[arg-type]

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Nothing to do: the manifest was read already."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_complete(Path(checkpoint_id))

    def _chunks(self, wanted: Mapping[str, slice]) -> dict[str, ChunkStorageMetadata]:
        keys = (own if (own := rank_key(key, self._rank)) in self._arrays else key for key in wanted)
        return {key: self._chunk(key, span) for key, span in zip(keys, wanted.values(), strict=True)}

    def _chunk(self, key: str, span: slice) -> ChunkStorageMetadata:
        length = self._arrays[key].size[0]
        start, stop = span.start or 0, length if span.stop is None else span.stop
        if stop > length:
            raise damaged(self.folder, f"holds only {length} of the {stop} elements of '{key}'")
        return ChunkStorageMetadata(torch.Size([start]), torch.Size([stop - start]))

    def _items(self, chunks: Mapping[str, ChunkStorageMetadata]) -> list[ReadItem]:
        return [
            item
            for key, chunk in chunks.items()
            if chunk.sizes[0]
            for item in create_read_items_for_chunk_list(key, self._arrays[key], [chunk])
        ]

    def _path(self, rank: int) -> Path:
        return self.folder / manifest.data_file(rank, self.manifest.token)

    def _open(self, rank: int) -> Any:
        path, expected = self._path(rank), self.manifest.file_bytes[rank]
        try:
            if (size := path.stat().st_size) != expected:
                change = "truncated" if size < expected else "damaged"
                raise damaged(path, f"is {change}: it has {size} bytes, not {expected}")
            return path.open("rb")
        except FileNotFoundError:
            raise damaged(path, "is missing") from None
        except OSError as error:
            raise CheckpointError(f"Cannot read '{path}': {error.strerror}.") from error

    def _checked_bytes(self, item: ReadItem) -> Iterator[memoryview]:
        key, number = item.storage_index.fqn, item.storage_index.index
        assert number is not None
        extent = self.manifest.arrays[key].extents[number]
        width = self._arrays[key].properties.dtype.itemsize
        start = item.storage_offsets[0] * width
        stop, end = start + item.lengths[0] * width, extent.length * width
        with self._open(extent.rank) as file:
            for block in range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)):
                first = block * BLOCK_BYTES
                raw = os.pread(file.fileno(), min(BLOCK_BYTES, end - first), extent.position + first)
                if not extent.checksums.startswith(f"{zlib.crc32(raw):0{CRC_DIGITS}x}", block * CRC_DIGITS):
                    problem = f"is damaged: the checksum of '{key}' does not match"
                    raise damaged(self._path(extent.rank), problem)
                yield memoryview(raw)[max(start - first, 0) : stop - first]


class _ExtentPlanner(DefaultLoadPlanner):
    """Fills tensors that each stand for one extent of their array."""

    def __init__(self, items: list[ReadItem], tensors: Parts) -> None:
        super().__init__()
        self._items, self._tensors = items, tensors

    def create_local_plan(self) -> LoadPlan:
        return LoadPlan(self._items)

    def lookup_tensor(self, index: Any) -> torch.Tensor:
        return self._tensors[index.fqn]


def read_extra(folder: str | os.PathLike[str]) -> Any:
    """Read rank 0's `extra`. It needs no model and no other rank."""
    return CheckpointReader(folder).value(manifest.extra_key(0))
