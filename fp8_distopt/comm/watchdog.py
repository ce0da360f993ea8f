"""Tells a rank that waits on the control group that another waits for it in a collective of the program's.

On ranks 0 and 1, a thread looks at the training thread once per tick. While that one stays in one collective
call, the thread publishes a count of the ticks in the group's store. One of these two ranks is on the other
side of the usual `if rank == ...`. The collectives that count end on all ranks together, so a count that
keeps growing while this rank waits elsewhere is a deadlock, and not a slow rank.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress

import torch.distributed as dist

from fp8_distopt.runtime.torch_private import awaited_collective

TICK_SECONDS = 1.0
_TICKS_OF_A_DEADLOCK = 4
_WATCHED_RANKS = (0, 1)
# On an accelerator, a rank can return from these before the others have entered them.
_HOST_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single")


class Watchdog:
    """Every rank of `group` builds one, on its training thread, with the same `store`."""

    def __init__(self, group: dist.ProcessGroup, store: dist.Store, is_host: bool) -> None:
        self._store, self._thread_id = store, threading.get_ident()
        self._peers = [rank for rank in _WATCHED_RANKS if rank != group.rank()]
        stop, thread = threading.Event(), None
        if group.rank() in _WATCHED_RANKS:
            names = ("barrier", *(_HOST_COLLECTIVES if is_host else ()))
            arguments = (self._thread_id, weakref.ref(group), names, store, _key(group.rank()), stop)
            thread = threading.Thread(target=_watch, args=arguments, name="fp8_distopt-watchdog", daemon=True)
            thread.start()
        self.close = weakref.finalize(self, _stop, stop, thread)

    def begin_wait(self) -> Callable[[], str | None]:
        """Return a function to poll during one wait. It describes the deadlock, once there is one."""
        first_seen: dict[tuple[int, str], int] = {}

        def find_deadlock() -> str | None:
            for rank in self._peers if threading.get_ident() == self._thread_id else ():
                if self._store.check([_key(rank)]):
                    name, call, ticks = self._store.get(_key(rank)).decode().split()
                    if int(ticks) - first_seen.setdefault((rank, call), int(ticks)) >= _TICKS_OF_A_DEADLOCK:
                        return f"rank {rank} waits in dist.{name}()"
            return None

        return find_deadlock


def _key(rank: int) -> str:
    return f"waits/{rank}"


def _watch(
    thread_id: int,
    group: weakref.ref[dist.ProcessGroup],
    names: Collection[str],
    store: dist.Store,
    key: str,
    stop: threading.Event,
) -> None:
    last, began = None, 0
    for tick in itertools.count():
        if stop.wait(TICK_SECONDS):
            return
        found = awaited_collective(thread_id, names, group())
        if found is None or found != last:
            last, began = found, tick
        else:
            with suppress(RuntimeError):  # the store ends with the process that hosts it
                store.set(key, f"{found[0]} {began} {tick}")


def _stop(stop: threading.Event, thread: threading.Thread | None) -> None:
    stop.set()
    if thread is not None and thread is not threading.current_thread():  # a finalizer can run on any thread
        thread.join(TICK_SECONDS)
