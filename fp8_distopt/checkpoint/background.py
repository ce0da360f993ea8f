"""Saves that are written while training goes on."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from fp8_distopt.errors import CheckpointError

logger = logging.getLogger(__name__)


class PendingSave:
    """A save that may still be writing. Python waits for it before it exits."""

    def __init__(self, write: Callable[[], None] | None = None) -> None:
        self._error: Exception | None = None
        self._thread = threading.Thread(
            target=self._run, args=(write,), name="fp8_distopt-save", daemon=False
        )
        if write is not None:
            _unawaited.append(self)
            self._thread.start()

    def done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Returns once the checkpoint is complete, or raises why it is not."""
        if not self.done():
            self._thread.join()
        with suppress(ValueError):  # XLA's replicas may be threads, which wait for each other's too
            _unawaited.remove(self)
        if self._error is not None:
            raise self._error

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            logger.error("A background save failed. %s", error)
            # Its traceback would keep the copy of the state alive.
            self._error = CheckpointError(str(error))


_unawaited: list[PendingSave] = []


def finish_background_saves() -> CheckpointError | None:
    """Returns a failure that no `wait()` has reported."""
    failure = None
    for pending in list(_unawaited):
        try:
            pending.wait()
        except CheckpointError as error:
            failure = CheckpointError(f"An earlier background save failed. {error}")
    return failure
