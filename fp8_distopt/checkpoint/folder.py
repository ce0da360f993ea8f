"""A checkpoint's folder, changed so that a kill at any moment leaves a whole checkpoint or none.

Each save names its data files by a new token, and one rename of the manifest switches to them. A new folder
is filled under a hidden name, so that whoever looks for the newest never finds half of one.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
from pathlib import Path

from fp8_distopt.checkpoint.manifest import DATA_FILE, MANIFEST, Manifest, data_file
from fp8_distopt.errors import CheckpointError

_NEW_MANIFEST = f".{MANIFEST}.new"
_OWN_FOLDERS = "Give each process group a folder of its own."
_locking: set[int] = set()


def _close_inherited_locks() -> None:
    """A DataLoader's worker would otherwise hold the lock of a background save for as long as it lives."""
    while _locking:
        with contextlib.suppress(OSError):
            os.close(_locking.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)


def is_complete(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def hidden(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def remove(folder: Path) -> None:
    if folder.is_symlink():  # what it points to is the user's
        return folder.unlink()
    shutil.rmtree(hidden(folder), ignore_errors=True)
    shutil.rmtree(folder.rename(hidden(folder)))


def remove_leftovers(parent: Path) -> None:
    """Of saves and removals that were killed. No save into `parent` may be running."""
    for leftover in parent.glob(".*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


class Draft:
    """A save in progress, on its first rank. Until `commit`, the folder's checkpoint is as it was."""

    def __init__(self, folder: Path, saved_by: list[int]) -> None:
        if folder.exists() and not folder.is_dir():
            raise CheckpointError(f"'{folder}' is a file. Name a folder for the checkpoint.")
        self._folder, self.is_new, self._committed = folder, not folder.exists(), False
        self._work, self.token = hidden(folder) if self.is_new else folder, secrets.token_hex(8)
        self._work.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self._work, os.O_RDONLY)
        _locking.add(self._descriptor)
        try:
            self._lock()
            self._clear_the_way(saved_by)
            (self._work / data_file(0, self.token)).touch()  # by this the other ranks know the folder
        except BaseException:
            self._unlock()
            raise

    def commit(self, manifest: Manifest) -> None:
        with (self._work / _NEW_MANIFEST).open("w", encoding="ascii") as file:
            file.write(manifest.text())
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(self._work)
        self._committed = True  # from here on the data files may be the only good ones
        (self._work / _NEW_MANIFEST).replace(self._work / MANIFEST)
        _sync_folder(self._work)
        if self.is_new:
            self._publish()
        with contextlib.suppress(OSError):  # the next save tries again
            self._remove_data(keep=self.token)

    def close(self) -> None:
        """Gives back the space of a save that failed."""
        with contextlib.suppress(OSError):
            if not self._committed:
                for path in (self._work / _NEW_MANIFEST, *self._work.glob(f"rank-*.{self.token}.bin")):
                    path.unlink(missing_ok=True)
                if self.is_new:
                    self._work.rmdir()
        self._unlock()

    def _publish(self) -> None:
        try:
            self._work.rename(self._folder)
        except OSError:
            if not self._folder.is_dir():
                raise
            # The program has put files of its own there meanwhile, such as a tokenizer's.
            for path in (*self._work.glob(f"rank-*.{self.token}.bin"), self._work / MANIFEST):
                path.replace(self._folder / path.name)
                _sync_folder(self._folder)
            shutil.rmtree(self._work, ignore_errors=True)
        self._work = self._folder
        _sync_folder(self._folder.parent)

    def _unlock(self) -> None:
        with contextlib.suppress(OSError):  # closing is not enough if a child has a copy
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        _locking.discard(self._descriptor)
        os.close(self._descriptor)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"Another save is writing '{self._folder}'. {_OWN_FOLDERS}") from None
        except OSError:  # some network file systems have no locks
            pass

    def _clear_the_way(self, saved_by: list[int]) -> None:
        if self.is_new:
            (self._work / MANIFEST).unlink(missing_ok=True)
        if not is_complete(self._work):
            return self._remove_data(keep=self.token)
        try:
            earlier = Manifest.read(self._work)
        except CheckpointError:
            return
        if earlier.saved_by[0] != saved_by[0] and earlier.saved_by[1] == saved_by[1]:
            raise CheckpointError(f"'{self._folder}' holds the checkpoint of other ranks. {_OWN_FOLDERS}")
        self._remove_data(keep=earlier.token)

    def _remove_data(self, keep: str) -> None:
        for path in self._work.iterdir():
            if DATA_FILE.fullmatch(path.name) and keep not in path.name:
                path.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every file system can
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
