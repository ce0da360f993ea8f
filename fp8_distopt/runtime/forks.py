"""Keeps weights readable in a forked child, such as a DataLoader worker, which inherits only one thread."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from typing import Any

import torch

from fp8_distopt.errors import UsageError

# Held while a CPU kernel runs. Numba's fallback thread pool aborts the process if two threads enter it.
kernel_lock = threading.Lock()
lost_thread_pool = False  # whether this process is a fork of one that had started Numba's threads

_in_flight: weakref.WeakSet[ForkSafeWork] = weakref.WeakSet()
_in_flight_lock = threading.RLock()
_held_for_fork = threading.local()


class ForkSafeWork:
    """An all-gather of CPU tensors that is waited for before a fork, as it never ends in a child."""

    def __init__(self, work: Any) -> None:
        self._work, self._pid, self._lock = work, os.getpid(), threading.RLock()
        self._error: Exception | None = None
        with _in_flight_lock:
            _in_flight.add(self)

    def wait(self) -> None:
        self.finish()
        if self._error is not None:
            raise self._error

    def finish(self) -> None:
        """Wait once, from any thread, and keep an error for `wait()`."""
        if self._work is None:
            return
        require_process(self._pid)
        with self._lock:
            try:
                if self._work is not None:
                    self._work.wait()
            except Exception as error:
                self._error = error
            self._work = None


def require_process(pid: int) -> None:
    """Refuse to gather weights in a fork of the process `pid`."""
    if os.getpid() != pid:
        raise UsageError(
            "This process was forked before the weights of the last step were gathered, and cannot gather "
            "them. Call optimizer.wait_for_params() before forking, or before iterating over the DataLoader."
        )


def _before_fork() -> None:
    """Finish the gathers, then take the locks, so that no other thread holds one at the fork."""
    _held_for_fork.locks = locks = contextlib.ExitStack()
    locks.enter_context(_in_flight_lock)
    for work in list(_in_flight):
        work.finish()
    locks.enter_context(kernel_lock)
    if compiler := getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None):
        locks.enter_context(compiler)


def _release_locks() -> None:
    _held_for_fork.locks.close()


def _after_fork_in_child() -> None:
    global lost_thread_pool
    _release_locks()
    _in_flight.clear()
    if threading_layer := getattr(sys.modules.get("numba"), "threading_layer", None):
        with contextlib.suppress(ValueError):  # raised if the pool has not started
            threading_layer()
            lost_thread_pool = True
            torch.set_num_threads(1)  # torch would wait forever for OpenMP threads that the kernels started


os.register_at_fork(before=_before_fork, after_in_parent=_release_locks, after_in_child=_after_fork_in_child)
