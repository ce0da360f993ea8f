"""Asynchronous saves, written by a background thread while training continues."""

from __future__ import annotations

import ctypes
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fp8_distopt.errors import CheckpointError

logger = logging.getLogger(__name__)


class PendingSave:
    """A handle to a save that may still be writing. The interpreter waits for it before exiting.

    If the save fails and the program never sees the error, the process exits with status 1.
    """

    def __init__(self, write: Callable[[], None] | None = None, folder: Path | None = None) -> None:
        self._write, self._folder = write, folder
        self._error: Exception | None = None
        self._ended, self._acknowledged = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="fp8_distopt-save", daemon=False)
        if write is not None:
            _unawaited.append(self)
            self._thread.start()

    def done(self) -> bool:
        return self._ended.is_set() or not self._thread.is_alive()  # a forked child has no such thread

    def wait(self) -> None:
        """Block until the checkpoint is complete. Raise `CheckpointError` if the save failed."""
        self._finish()
        self._acknowledged.set()
        if self._error is not None:
            raise self._error

    def _finish(self) -> None:
        if not self.done():
            self._ended.wait()
        with suppress(ValueError):  # XLA replicas can be threads, so another one may have removed it
            _unawaited.remove(self)

    def _run(self) -> None:
        try:
            assert self._write is not None
            self._write()
        except Exception as error:
            logger.error("A background save failed. %s", error)
            # Keep only the message: the traceback would keep the host copy of the state alive.
            self._error = CheckpointError(str(error))
        finally:
            self._write = None
            self._ended.set()
        while self._error is not None and not self._acknowledged.wait(0.1):
            if not threading.main_thread().is_alive() and all(save.done() for save in list(_unawaited)):
                logger.error("Exiting with status 1, because a background save failed. %s", self._error)
                return _set_failing_exit_status()


_unawaited: list[PendingSave] = []


def finish_background_saves() -> None:
    """Wait for all background saves. Raise the last error that no `wait()` has raised yet."""
    failure = None
    for pending in list(_unawaited):
        try:
            pending.wait()
        except CheckpointError as error:
            failure = CheckpointError(f"An earlier background save failed. {error}")
    if failure is not None:
        raise failure


def finish_before_blocking_save(folder: Path | None) -> None:
    """Wait for all background saves, and raise nothing, because this save may be the run's last chance.

    It replaces a failed save of the same folder. Any other failure still sets the exit status.
    """
    for pending in list(_unawaited):
        pending._finish()
        if pending._error and folder and pending._folder and pending._folder.resolve() == folder.resolve():
            pending._acknowledged.set()


def _set_failing_exit_status() -> None:
    """Python has no way to change the status once the main thread has ended, and atexit ignores errors."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        for stream in (sys.stdout, sys.stderr):  # a forked worker does only this before its own os._exit()
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)
    # C's exit handlers run after Python's, and after its files are flushed.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
