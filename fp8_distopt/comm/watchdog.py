"""Tells a rank that waits on the control group that another waits for it in a collective of the program's.

On ranks 0 and 1, a thread looks at the training thread once per tick. While that one stays in one collective
call, the thread publishes a count of the ticks in the group's store. One of these two ranks is on the other
side of the usual `if rank == ...`. The collectives that count end on all ranks together, so a count that
keeps growing while this rank waits elsewhere is a deadlock, and not a slow rank.
"""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

import torch.distributed as dist

from fp8_distopt.runtime.torch_private import awaited_collective

TICK_SECONDS = 1.0
_TICKS_OF_A_DEADLOCK = 4
_WATCHED_RANKS = (0, 1)
# All ranks may be waiting for a slow one. Larger groups look less often, to spare the store.
_LOOKS_PER_TICK = 512
# On an accelerator, a rank can return from these before the others have entered them.
_HOST_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single")


@dataclass
class _Subject:
    thread_id: int
    group: weakref.ref[dist.ProcessGroup]
    names: Collection[str]
    last_call: object = None
    began: int = 0


class Watchdog:
    """Serves all control groups of one set of ranks. Its thread runs while any of them is watched."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self._subjects: dict[int, _Subject] = {}
        self._running: tuple[threading.Thread, threading.Event] | None = None
        self._lock = threading.RLock()  # a finalizer can run while it is held

    def watch(self, channel: int, group: dist.ProcessGroup, is_host: bool) -> Watch:
        """Every rank calls it, on its training thread."""
        if self.rank in _WATCHED_RANKS:
            names = ("barrier", *(_HOST_COLLECTIVES if is_host else ()))
            with self._lock:
                self._subjects[channel] = _Subject(threading.get_ident(), weakref.ref(group), names)
                if self._running is None:
                    stop = threading.Event()
                    thread = threading.Thread(None, self._run, "fp8_distopt-watchdog", [stop], daemon=True)
                    self._running = thread, stop
                    thread.start()
        return Watch(self, channel)

    def forget(self, channel: int) -> None:
        with self._lock:
            self._subjects.pop(channel, None)
            if self._subjects or self._running is None:
                return
            (thread, stop), self._running = self._running, None
        stop.set()
        if thread is not threading.current_thread():  # a finalizer can run on any thread
            thread.join(TICK_SECONDS)

    def _run(self, stop: threading.Event) -> None:
        for tick in itertools.count():
            if stop.wait(TICK_SECONDS):
                return
            for channel, subject in self._subjects.copy().items():
                found = awaited_collective(subject.thread_id, subject.names, subject.group())
                if found is None or found != subject.last_call:
                    subject.last_call, subject.began = found, tick
                else:
                    with suppress(RuntimeError):  # the store ends with the process that hosts it
                        self.store.set(_key(channel, self.rank), f"{found[0]} {subject.began} {tick}")


class Watch:
    """One control group's use of a `Watchdog`."""

    def __init__(self, watchdog: Watchdog, channel: int) -> None:
        self._store, self._thread_id, self._size = watchdog.store, threading.get_ident(), watchdog.size
        self._keys = {rank: _key(channel, rank) for rank in _WATCHED_RANKS if rank != watchdog.rank}
        self.close = weakref.finalize(self, watchdog.forget, channel)

    def begin_wait(self) -> Callable[[], str | None]:
        """Return a function to poll during one wait. It describes the deadlock, once there is one."""
        first_seen: dict[tuple[int, str], int] = {}
        last_look = time.monotonic()

        def find_deadlock() -> str | None:
            nonlocal last_look
            is_due = time.monotonic() - last_look >= TICK_SECONDS * self._size / _LOOKS_PER_TICK
            if not is_due or threading.get_ident() != self._thread_id:
                return None
            last_look = time.monotonic()
            for rank, key in self._keys.items():
                if self._store.check([key]):
                    name, call, ticks = self._store.get(key).decode().split()
                    if int(ticks) - first_seen.setdefault((rank, call), int(ticks)) >= _TICKS_OF_A_DEADLOCK:
                        return f"rank {rank} waits in dist.{name}()"
            return None

        return find_deadlock


def _key(channel: int, rank: int) -> str:
    return f"waits/{channel}/{rank}"
