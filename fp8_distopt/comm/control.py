"""Agreement between the ranks' Python programs, which never waits for an accelerator."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from fp8_distopt.comm.worker import Worker

Gloo = Any  # dist.ProcessGroupGloo, whose type stub lacks its methods

_channels_opened: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()
# A wait that times out closes the connections, which training shares with a background save.
_BACKGROUND_TIMEOUTS = 10


class Tag(IntEnum):
    """Messages pair up in order within a lane, however the lanes interleave on each rank."""

    CONTROL = 0
    REDUCE = 1
    GATHER = 2
    BACKGROUND = 3
    SMALL = 4


def message_tag(kind: Tag, number: int) -> int:
    return number % 2**28 * len(Tag) + kind


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    if not group._device_types:  # a group written in Python, as XLA's is
        return getattr(group, "timeout", dist.default_pg_timeout)
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def open_private_gloo(group: dist.ProcessGroup, members: range) -> Gloo:
    """A gloo group over some of the ranks, with the same timeout. Each rank of `group` opens one.

    `dist.new_group` would need every rank of the job, and would live until the job ends.
    """
    number = _channels_opened[group] = _channels_opened.get(group, 0) + 1
    prefix = f"fp8_distopt/{number}/{members[0]}"
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_process_group_store(group))
    with _new_threads_never_preempt():
        return join_gloo(store, members.index(group.rank()), len(members), timeout_of(group))


def join_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Gloo:
    """Returns once all have joined: a rank that closed sooner would fail those that still connect."""
    gloo: Gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    gloo.barrier().wait()
    return gloo


@contextmanager
def _new_threads_never_preempt() -> Iterator[None]:
    """On a busy core, gloo's thread would preempt the sender that holds its lock, and then spin on it."""
    try:
        if changed := os.sched_getscheduler(0) == os.SCHED_OTHER:  # 0 is this thread, and new ones inherit
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    except (AttributeError, OSError):
        changed = False
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class ControlGroup(Protocol):
    rank: int
    size: int

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """The elementwise maximum over the ranks."""

    def start_all_reduce_max(self, values: Sequence[int]) -> None:
        """Takes part in a `all_reduce_max` without waiting for its result."""

    def wait_for_pending(self, seconds: float) -> bool:
        """Whether every rank takes part in all that this one announced, within that time."""

    def broadcast_text(self, rank: int, text: str) -> str:
        """The text that `rank` passed."""

    def gather_text(self, text: str) -> list[str]:
        """Every rank's text on the first rank, and nothing on the others."""

    def for_background_thread(self) -> ControlGroup:
        """The same ranks, for one other thread. It outlives `close`."""

    def close(self) -> None: ...


class LocalControlGroup:
    """A rank with nobody to disagree with."""

    rank = 0
    size = 1

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        return list(values)

    def start_all_reduce_max(self, values: Sequence[int]) -> None:
        pass

    def wait_for_pending(self, seconds: float) -> bool:
        return True

    def broadcast_text(self, rank: int, text: str) -> str:
        return text

    def gather_text(self, text: str) -> list[str]:
        return [text]

    def for_background_thread(self) -> ControlGroup:
        return self

    def close(self) -> None:
        pass


class GlooControlGroup:
    def __init__(self, gloo: Gloo, kind: Tag = Tag.CONTROL) -> None:
        self._gloo, self.rank, self.size = gloo, gloo.rank(), gloo.size()
        self._timeout = gloo.options._timeout * (_BACKGROUND_TIMEOUTS if kind is Tag.BACKGROUND else 1)
        self._tags = map(partial(message_tag, kind), itertools.count())
        self._announced: list[Future[list[int]]] = []
        self._worker: Worker | None = None
        self._background: ControlGroup | None = None

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        while self._announced:
            self._announced.pop(0).result()
        with _disable_current_modes():  # these are Python's values, not part of a traced or faked step
            return self._spread(values)

    def start_all_reduce_max(self, values: Sequence[int]) -> None:
        while self._announced and self._announced[0].done():
            self._announced.pop(0).result()
        self._worker = self._worker or Worker("fp8_distopt-vote")
        self._announced.append(self._worker.submit(partial(self._spread, values)))

    def wait_for_pending(self, seconds: float) -> bool:
        return not wait(self._announced[-1:], seconds).not_done

    def broadcast_text(self, rank: int, text: str) -> str:
        encoded = text.encode(errors="surrogatepass") if self.rank == rank else b""
        (length,) = self.all_reduce_max([len(encoded)])
        return bytes(self.all_reduce_max(encoded.ljust(length, b"\0"))).decode(errors="surrogatepass")

    def gather_text(self, text: str) -> list[str]:
        encoded = text.encode(errors="surrogatepass")
        lengths = self.all_reduce_max([len(encoded) * (rank == self.rank) for rank in range(self.size)])
        tag, texts = next(self._tags), [text]
        if self.rank:  # one byte more, since a tensor cannot be made of none
            message = torch.frombuffer(bytearray(encoded + b" "), dtype=torch.uint8)
            self._gloo.send([message], 0, tag).wait(self._timeout)
            return []
        for rank in range(1, self.size):
            buffer = bytearray(lengths[rank] + 1)
            self._gloo.recv([torch.frombuffer(buffer, dtype=torch.uint8)], rank, tag).wait(self._timeout)
            texts.append(buffer[:-1].decode(errors="surrogatepass"))
        return texts

    def for_background_thread(self) -> ControlGroup:
        self._background = self._background or GlooControlGroup(self._gloo, Tag.BACKGROUND)
        return self._background

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def _spread(self, values: Sequence[int]) -> list[int]:
        """Dissemination takes log2(ranks) hops, where gloo's ring would take 2 * ranks."""
        rank, size = self.rank, self.size
        known = torch.tensor(list(values), dtype=torch.int64, device="cpu")
        heard = torch.empty_like(known)
        for hop in range((size - 1).bit_length()):
            tag = next(self._tags)
            receive = self._gloo.recv([heard], (rank - 2**hop) % size, tag)
            self._gloo.send([known], (rank + 2**hop) % size, tag).wait(self._timeout)
            receive.wait(self._timeout)
            torch.maximum(known, heard, out=known)
        return known.tolist()
