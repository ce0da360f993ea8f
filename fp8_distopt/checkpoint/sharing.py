"""Arrays that every rank needs whole: each file is read by one rank, which sends the bytes to the others.

Such arrays are FP8 scales, buffers and weights without optimizer state. They are spread over all the files,
and every rank opening every file would overwhelm a metadata server.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import torch

from fp8_distopt.checkpoint.reader import CheckpointReader
from fp8_distopt.checkpoint.resharding import ReshardedReader
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.optim.state.sharded_state import ShardedState
from fp8_distopt.runtime.tensors import host_bytes

BATCH_BYTES = 2**25
_ALIGNMENT = 16  # of any dtype

FileIo = Callable[[], AbstractContextManager[object]]


class SharedArrays:
    """Building it reads the indexes of this rank's share of the files.

    Without the `state` of an optimizer on several ranks, it sends nothing, and the reader reads every array.
    """

    def __init__(self, reader: CheckpointReader, control: ControlGroup, state: ShardedState | None) -> None:
        self._reader, self._files = reader, range(control.rank, len(reader.manifest.file_bytes), control.size)
        self._state = state if state and state.mesh.world.size == state.control.size > 1 else None
        self._own: defaultdict[str, list[tuple[int, slice]]] = defaultdict(list)
        if self._state is not None:
            for rank in self._files:
                for key, extent in reader.files.index(rank).items():
                    self._own[key].append((rank, extent.span))

    def verify(self, wanted: Mapping[str, slice], shared: Sequence[str]) -> None:
        """Verify the `wanted` ranges, and what this rank will read of the `shared` arrays."""
        reader = self._reader
        whole = (key for key in shared if self._state is None or reader.own_version(key))
        own = [(rank, key, span) for key in shared for rank, span in self._own.get(key, ())]
        reader.verify({**wanted, **dict.fromkeys(whole, slice(None))}, own)
        for rank in self._files:
            reader.files.require(rank)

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
                for rank, span in self._own.get(key, ()):
                    reader.files.read(rank, key, span, host_bytes(views[key][span]))
                start += self._padded_bytes(key)
        # One rank has each byte and the others have zero, so a sum of integers gathers ranges of any sizes.
        for words in flat.view(torch.int32).split(BATCH_BYTES // 4) if size else ():
            self._state.mesh.world.all_reduce(sent := words.to(self._state.params.device), "sum")
            words.copy_(sent)
        # A model may keep a tensor that it is given, and a view would keep the whole batch.
        reader.received |= {key: view.clone() if len(views) > 1 else view for key, view in views.items()}


class OwnArrays:
    """Takes the place of `SharedArrays` for another partition's arrays, which each rank reads itself."""

    def __init__(self, reader: ReshardedReader) -> None:
        self._reader = reader

    def verify(self, wanted: Mapping[str, slice], shared: Sequence[str]) -> None:
        self._reader.verify({**wanted, **dict.fromkeys(shared, slice(None))})

    def receive(self, keys: Mapping[str, Sequence[str]], file_io: FileIo) -> Iterator[list[str]]:
        yield list(keys)


def shared_arrays(
    reader: CheckpointReader | ReshardedReader, control: ControlGroup, state: ShardedState | None
) -> SharedArrays | OwnArrays:
    return OwnArrays(reader) if isinstance(reader, ReshardedReader) else SharedArrays(reader, control, state)
