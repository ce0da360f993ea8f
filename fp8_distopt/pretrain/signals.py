"""SIGINT and SIGTERM. They end the process at once, except for the first inside `deferred`.

A thread acts on them: Python's own handlers wait for a blocked collective, and a KeyboardInterrupt in the
middle of an import or a step leaves a traceback.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from signal import Signals

from fp8_distopt.pretrain.console import complain, end_progress_line

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# One request often arrives twice: sent to every process of a job, and passed on by torchrun or timeout(1).
_ECHO_SECONDS = 1.0

Reaction = Callable[[Signals], None]


def status_of(stop: Signals) -> int:
    return 128 + stop


def end_at_once(stop: Signals) -> None:
    """Safe at any moment, because a run's files must survive SIGKILL anyway."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        end_progress_line()
        complain(f"stopped by {stop.name}")
    end_silently(stop)


def end_silently(stop: Signals) -> None:
    os._exit(status_of(stop))


def ignore(stop: Signals) -> None:
    pass


class _Watch:
    def __init__(self, on_first: Reaction, on_second: Reaction) -> None:
        self.on_first, self.on_second = on_first, on_second
        self.received: Signals | None = None

    def listen(self, pipe: int) -> None:
        echoes_until = math.inf
        with open(pipe, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                if number[0] not in STOP_SIGNALS:
                    continue
                stop = Signals(number[0])
                if self.received is None:
                    self.received, echoes_until = stop, time.monotonic() + _ECHO_SECONDS
                    self.on_first(stop)
                elif time.monotonic() > echoes_until:
                    self.on_second(stop)


_watches = [_Watch(ignore, ignore)]  # the last is in force; the first never hears anything


@contextmanager
def watching(on_first: Reaction = end_at_once, on_second: Reaction = end_at_once) -> Iterator[None]:
    """The reactions run on another thread."""
    if threading.current_thread() is not threading.main_thread():  # only that one may set handlers
        yield
        return
    watch, (reader, writer) = _Watch(on_first, on_second), os.pipe()
    os.set_blocking(writer, False)
    listener = threading.Thread(target=watch.listen, args=(reader,), name="fp8_distopt-signals", daemon=True)
    listener.start()
    _watches.append(watch)
    outer_writer = signal.set_wakeup_fd(writer)
    outer_handlers = {stop: signal.signal(stop, lambda *_: None) for stop in STOP_SIGNALS}
    for stop in STOP_SIGNALS:
        signal.siginterrupt(stop, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        for stop, handler in outer_handlers.items():
            # An impatient second Ctrl-C would otherwise raise inside Python's exit handlers.
            signal.signal(stop, signal.SIG_DFL if watch.received else handler)
        signal.set_wakeup_fd(outer_writer)
        os.close(writer)
        listener.join()
        _watches.pop()
        if watch.received and len(_watches) > 1:
            _watches[-1].received = watch.received


@contextmanager
def deferred(on_first: Reaction) -> Iterator[None]:
    """In here the program polls `received`, and stops by itself."""
    watch = _watches[-1]
    outer, watch.on_first = watch.on_first, on_first
    try:
        yield
    finally:
        watch.on_first = outer


def received() -> Signals | None:
    return _watches[-1].received


@contextmanager
def held_back() -> Iterator[None]:
    """A process started in here gets its signals only once it is `watching`."""
    outer = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, outer)
