"""Waiting until every rank sees what rank 0 has written, on a file system that caches lookups."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fp8_distopt.checkpoint.heartbeat import heartbeat
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.runtime.files import refresh_lookups

CACHE_SECONDS = 65.0  # NFS keeps a lookup for up to `acdirmax`, which is 60 s by default
_PAUSE_SECONDS = 0.2


def visible_to_all(control: ControlGroup, path: Path, is_visible: Callable[[Path], bool]) -> bool:
    """Collective. Return whether `is_visible(path)` comes true on every rank, as it should be on rank 0.

    A rank whose path is rank 0's waits for its cache to expire. With another path it only looks again.
    """
    deadline, is_seen, may_wait = time.monotonic() + CACHE_SECONDS, False, None
    while True:
        with heartbeat(control):
            if control.rank == 0 or not is_seen:
                is_seen = _look(path, is_visible)
        is_last_look = control.rank == 0 or may_wait is False or time.monotonic() > deadline
        is_missing, gives_up = control.all_reduce_max([not is_seen, not is_seen and is_last_look])
        if gives_up or not is_missing:
            return not is_missing
        if may_wait is None:
            may_wait = control.broadcast_text(0, str(path)) == str(path)
        time.sleep(_PAUSE_SECONDS)


def _look(path: Path, is_visible: Callable[[Path], bool]) -> bool:
    with suppress(OSError):  # such as a stale file handle
        if is_visible(path):
            return True
    refresh_lookups(path)
    with suppress(OSError):
        return is_visible(path)
    return False
