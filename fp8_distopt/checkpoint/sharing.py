"""Arrays that every rank needs whole: each byte is read by one rank, which sends it to the others.

Such arrays are FP8 scales, buffers and weights without optimizer state. They are spread over all the files,
and every rank opening every file would overwhelm a metadata server.
"""

from __future__ import annotations

import heapq
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch

from fp8_distopt.checkpoint.manifest import split_key
from fp8_distopt.checkpoint.reader import CheckpointReader
from fp8_distopt.checkpoint.resharding import ReshardedReader
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.optim.state.sharded_state import ShardedState
from fp8_distopt.runtime.tensors import host_bytes

BATCH_BYTES = 2**25
_ALIGNMENT = 16  # of any dtype

FileIo = Callable[[], AbstractContextManager[object]]
Reader = TypeVar("Reader", CheckpointReader, ReshardedReader)


class SharedArrays(ABC, Generic[Reader]):
    """Without the `state` of an optimizer on several ranks, it sends nothing, and the reader reads all."""

    def __init__(self, reader: Reader, control: ControlGroup, state: ShardedState | None) -> None:
        self._reader: Reader = reader
        self._control = control
        self._state = state if state and state.mesh.world.size == state.control.size > 1 else None

    @abstractmethod
    def verify(self, wanted: Mapping[str, slice], shared: Sequence[str]) -> None:
        """Verify the `wanted` ranges, and what this rank will read of the `shared` arrays. Call it first."""

    @abstractmethod
    def _read_share(self, key: str, array: torch.Tensor) -> None:
        """Fill in what this rank sends of an array."""

    def _read_alone(self, shared: Sequence[str]) -> dict[str, slice]:
        return {key: slice(None) for key in shared if self._state is None or self._reader.own_version(key)}

    def receive(self, keys: Mapping[str, Sequence[str]], file_io: FileIo) -> Iterator[list[str]]:
        """Collective. Given each tensor's keys, put a batch in `reader.received` and yield its tensors."""
        if self._state is None:
            yield list(keys)
            return
        batch, size = list[str](), 0
        for number, name in enumerate(keys, 1):
            batch.append(name)
            size += sum(map(self._padded_bytes, keys[name]))
            if size >= BATCH_BYTES or number == len(keys):
                self._exchange(itertools.chain.from_iterable(keys[name] for name in batch), size, file_io)
                yield batch
                batch, size = [], 0

    def _padded_bytes(self, key: str) -> int:
        dtype, length = self._reader.describe(key)
        return -(-length * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT

    def _exchange(self, keys: Iterable[str], size: int, file_io: FileIo) -> None:
        assert self._state is not None
        reader, views, start = self._reader, {}, 0
        with file_io():
            flat = torch.zeros(size, dtype=torch.uint8, device="cpu")
            for key in keys:
                dtype, length = reader.describe(key)
                views[key] = flat[start : start + length * dtype.itemsize].view(dtype)
                self._read_share(key, views[key])
                start += self._padded_bytes(key)
        # One rank has each byte and the others have zero, so a sum of integers gathers ranges of any sizes.
        for words in flat.view(torch.int32).split(BATCH_BYTES // 4) if size else ():
            self._state.mesh.world.all_reduce(sent := words.to(self._state.params.device), "sum")
            words.copy_(sent)
        # A model may keep a tensor that it is given, and a view would keep the whole batch.
        reader.received |= {key: view.clone() if len(views) > 1 else view for key, view in views.items()}


class _SharedByFile(SharedArrays[CheckpointReader]):
    """Each rank reads its share of the files."""

    def verify(self, wanted: Mapping[str, slice], shared: Sequence[str]) -> None:
        reader, control = self._reader, self._control
        files = range(control.rank, len(reader.manifest.file_bytes), control.size)
        self._own = defaultdict[str, list[tuple[int, slice]]](list)
        for rank in files if self._state is not None else ():
            for key, extent in reader.files.index(rank).items():
                self._own[key].append((rank, extent.span))
        own = [(rank, key, span) for key in shared for rank, span in self._own.get(key, ())]
        reader.verify({**wanted, **self._read_alone(shared)}, own)
        for rank in files:
            reader.files.require(rank)

    def _read_share(self, key: str, array: torch.Tensor) -> None:
        for rank, span in self._own.get(key, ()):
            self._reader.files.read(rank, key, span, host_bytes(array[span]))


class _SharedByArray(SharedArrays[ReshardedReader]):
    """Each rank reads its share of the arrays, since one may be assembled from several partitions' files."""

    def verify(self, wanted: Mapping[str, slice], shared: Sequence[str]) -> None:
        loads, self._own = [(0, rank) for rank in range(self._control.size)], set[str]()
        for key in shared:
            reader = 0  # of a buffer, since only that rank has no version of its own
            if self._reader.manifest.tensors[split_key(key)[0]].is_parameter:
                load, reader = loads[0]
                heapq.heapreplace(loads, (load + self._padded_bytes(key), reader))
            if reader == self._control.rank:
                self._own.add(key)
        own = {key: slice(None) for key in shared if key in self._own}
        self._reader.verify({**wanted, **own, **self._read_alone(shared)})

    def _read_share(self, key: str, array: torch.Tensor) -> None:
        if key in self._own:
            array.copy_(self._reader.read_whole(key))


def shared_arrays(
    reader: CheckpointReader | ReshardedReader, control: ControlGroup, state: ShardedState | None
) -> SharedArrays[Any]:
    if isinstance(reader, ReshardedReader):
        return _SharedByArray(reader, control, state)
    return _SharedByFile(reader, control, state)
