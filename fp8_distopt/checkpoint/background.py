"""Asynchronous saves, written by a background thread while training continues."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from fp8_distopt.errors import CheckpointError

logger = logging.getLogger(__name__)


class PendingSave:
    """A handle to a save that may still be writing. The interpreter waits for it before exiting."""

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
        """Block until the checkpoint is complete. Raise `CheckpointError` if the save failed."""
        if not self.done():
            self._thread.join()
        with suppress(ValueError):  # XLA replicas can be threads, so another one may have removed it
            _unawaited.remove(self)
        if self._error is not None:
            raise self._error

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            logger.error("A background save failed. %s", error)
            # Keep only the message: the traceback would keep the host copy of the state alive.
            self._error = CheckpointError(str(error))


_unawaited: list[PendingSave] = []


def finish_background_saves() -> CheckpointError | None:
    """Wait for all background saves. Return the last error that no `wait()` has raised yet."""
    failure = None
    for pending in list(_unawaited):
        try:
            pending.wait()
        except CheckpointError as error:
            failure = CheckpointError(f"An earlier background save failed. {error}")
    return failure
