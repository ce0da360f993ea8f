"""The control group: small host-side collectives by which the ranks agree on what to do next.

It runs on a private gloo group, so it never waits for an accelerator and never interleaves with the program's
own collectives. Every operation is built from point-to-point sends.

A message's tag is its kind (`Tag`) plus a sequence number counted per kind. A pending all-reduce is one that
`start_all_reduce_max` has launched on the communication thread and that has not finished.

Invariants:
- All ranks issue the operations of one kind in the same order. Different kinds may interleave freely.
- A blocking operation first finishes the pending ones, so sequence numbers follow the order of the calls.
- One thread uses each `ControlGroup` object. A background save has its own, with its own kind of tag.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from fp8_distopt.comm import watchdog
from fp8_distopt.comm.store import Members, meet
from fp8_distopt.comm.thread import CommThread
from fp8_distopt.runtime.torch_private import group_timeout, no_dispatch_modes

Gloo = Any  # dist.ProcessGroupGloo, whose type stub lacks its methods

# A timeout closes the gloo connections, which training shares with a background save.
_BACKGROUND_TIMEOUT_FACTOR = 10


class Tag(IntEnum):
    """The kinds of message that share one gloo group."""

    CONTROL = 0
    REDUCE = 1
    GATHER = 2
    BACKGROUND = 3
    SMALL = 4


def message_tag(kind: Tag, number: int) -> int:
    return number % 2**28 * len(Tag) + kind


def open_private_gloo(group: dist.ProcessGroup, part: Sequence[int]) -> Gloo:
    """Collective over `part`. Create a gloo group of those ranks of `group`, with the same timeout."""
    members = Members.of(group, part)
    store = meet(members)
    with batch_scheduling():
        return join_gloo(store, members.rank, members.size, members.timeout)


def join_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Gloo:
    """Return once every rank has connected. A rank that closed earlier would fail those still connecting."""
    gloo: Gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    gloo.barrier().wait()
    return gloo


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Start new threads under SCHED_BATCH, where waking does not preempt.

    On a busy core, gloo's thread would otherwise preempt the sender that holds its lock, and spin on the
    lock.
    """
    try:
        if changed := os.sched_getscheduler(0) == os.SCHED_OTHER:  # 0 is this thread; new threads inherit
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
        """Return the elementwise maximum over the ranks."""

    def all_reduce_max_within(self, values: Sequence[int], seconds: float) -> list[int] | str:
        """As `all_reduce_max`, but give up at a deadlock, or `seconds` after the pending ones end.

        It then returns the reason, and leaves the all-reduce pending.
        """

    def start_all_reduce_max(self, values: Sequence[int]) -> Future[list[int]]:
        """Launch an `all_reduce_max`. Other ranks may use the blocking call."""

    def wait_for_pending(self, seconds: float) -> bool:
        """Wait up to `seconds` for the pending all-reduces, and return whether they finished."""

    def broadcast_text(self, rank: int, text: str) -> str:
        """Return the text that `rank` passed."""

    def gather_text(self, text: str) -> list[str]:
        """Return every rank's text on rank 0, and an empty list on the others."""

    def for_background_thread(self) -> ControlGroup:
        """Return a group of the same ranks for use by one other thread. It stays usable after `close`."""

    def close(self) -> None: ...


class LocalControlGroup:
    """The control group of a single rank."""

    rank = 0
    size = 1

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        return list(values)

    def all_reduce_max_within(self, values: Sequence[int], seconds: float) -> list[int] | str:
        return list(values)

    def start_all_reduce_max(self, values: Sequence[int]) -> Future[list[int]]:
        done: Future[list[int]] = Future()
        done.set_result(list(values))
        return done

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
        self._watchdog: watchdog.Watchdog | None = None
        self._gloo, self.rank, self.size = gloo, gloo.rank(), gloo.size()
        self._timeout = group_timeout(gloo) * (_BACKGROUND_TIMEOUT_FACTOR if kind is Tag.BACKGROUND else 1)
        self._tags = map(partial(message_tag, kind), itertools.count())
        self._pending: list[Future[list[int]]] = []
        self._thread: CommThread | None = None
        self._background: ControlGroup | None = None

    def watch(self, group: dist.ProcessGroup, is_host: bool) -> None:
        """Let `all_reduce_max_within` find deadlocks. Collective."""
        store = meet(Members.of(group))
        self._watchdog = watchdog.Watchdog(group, store, is_host)

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        while self._pending:
            self._pending.pop(0).result()
        with no_dispatch_modes():  # control values are not part of a traced or fake step
            return self._disseminate(values)

    def all_reduce_max_within(self, values: Sequence[int], seconds: float) -> list[int] | str:
        self.start_all_reduce_max(values)
        find_deadlock = self._watchdog.begin_wait() if self._watchdog else lambda: None
        deadline = time.monotonic() + seconds
        while not self.wait_for_pending(min(seconds, watchdog.TICK_SECONDS / 2)):
            if not all(earlier.done() for earlier in self._pending[:-1]):
                deadline = time.monotonic() + seconds
            if deadlock := find_deadlock():
                return deadlock
            if time.monotonic() >= deadline:
                return f"{seconds:g} s have passed"
        return self._pending.pop().result()

    def start_all_reduce_max(self, values: Sequence[int]) -> Future[list[int]]:
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()
        self._thread = self._thread or CommThread("fp8_distopt-control")
        self._pending.append(self._thread.submit(partial(self._disseminate, values)))
        return self._pending[-1]

    def wait_for_pending(self, seconds: float) -> bool:
        return not wait(self._pending[-1:], seconds).not_done

    def broadcast_text(self, rank: int, text: str) -> str:
        encoded = text.encode(errors="surrogatepass") if self.rank == rank else b""
        (length,) = self.all_reduce_max([len(encoded)])
        return bytes(self.all_reduce_max(encoded.ljust(length, b"\0"))).decode(errors="surrogatepass")

    def gather_text(self, text: str) -> list[str]:
        encoded = text.encode(errors="surrogatepass")
        lengths = self.all_reduce_max([len(encoded) * (rank == self.rank) for rank in range(self.size)])
        tag, texts = next(self._tags), [text]
        if self.rank:  # one byte of padding, since torch.frombuffer rejects an empty buffer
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
        if self._watchdog is not None:
            self._watchdog.close()
        if self._thread is not None:
            self._thread.close()

    def _disseminate(self, values: Sequence[int]) -> list[int]:
        """All-reduce by dissemination, which takes log2(ranks) hops where gloo's ring takes 2 * ranks."""
        rank, size = self.rank, self.size
        maxima = torch.tensor(list(values), dtype=torch.int64, device="cpu")
        received = torch.empty_like(maxima)
        for hop in range((size - 1).bit_length()):
            tag = next(self._tags)
            receive = self._gloo.recv([received], (rank - 2**hop) % size, tag)
            self._gloo.send([maxima], (rank + 2**hop) % size, tag).wait(self._timeout)
            receive.wait(self._timeout)
            torch.maximum(maxima, received, out=maxima)
        return maxima.tolist()
