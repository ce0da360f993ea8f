"""Waiting for a rank that is busy in the file system, for however long it stays alive.

A collective that times out closes its connections, and ends training. So no rank waits in one collective for
another's file system call. A thread on the busy rank answers at every tick, and the others ask again. A rank
that has died or is frozen gives no answer, which is an error within the group's timeout.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.comm.control import ControlGroup

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.2
FIRST_WARNING_SECONDS = 300.0


@contextmanager
def slow_io(control: ControlGroup) -> Iterator[None]:
    """Collective. As `fail_together`, but the block may outlast the group's timeout on any rank."""
    errors = []
    with heartbeat(control):
        try:
            yield
        except Exception as error:
            errors.append(error)
    with fail_together(control):
        if errors:
            raise errors.pop()


@contextmanager
def heartbeat(control: ControlGroup) -> Iterator[None]:
    """Collective. Leave the block once every rank has ended it. The block must not use `control`."""
    if control.size == 1:
        yield
        return
    done, lost = threading.Event(), list[Exception]()

    def beat() -> None:
        try:
            _beat_until_all_are_done(control, done)
        except Exception as error:
            lost.append(error)

    # The block stays on the caller's thread, which has the device, the stream and the autograd mode.
    thread = threading.Thread(target=beat, name="fp8_distopt-heartbeat", daemon=True)
    try:
        thread.start()
        finish: Callable[[], None] = thread.join
    except RuntimeError:  # early releases of Python 3.12 start no thread once the main one has ended
        finish = beat
    try:
        yield
    finally:
        done.set()
        finish()
    if lost:
        raise lost.pop()


def _beat_until_all_are_done(control: ControlGroup, done: threading.Event) -> None:
    started, next_warning = time.monotonic(), FIRST_WARNING_SECONDS
    while (busy := control.all_reduce_max([-1 if done.wait(TICK_SECONDS) else control.rank])[0]) >= 0:
        if control.rank == 0 and (seconds := time.monotonic() - started) > next_warning:
            logger.warning("Rank %d has been waiting for the file system for %.0f s.", busy, seconds)
            next_warning *= 2
