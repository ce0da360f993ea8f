"""Updates of a checkpoint directory that leave a complete checkpoint, or none, if the process is killed.

Each save puts a new random token in the names of its data files, so it never overwrites the previous save.
A save goes through these states:

    open       the directory is locked and the ranks write their data files
    committed  the manifest has been renamed into place, which switches readers to the new files
    closed     the unused data files are deleted and the lock is released

A directory that did not exist before is written under a hidden name and renamed at the commit, so that a
search for the latest checkpoint never finds an incomplete one.
"""

from __future__ import annotations

import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from fp8_distopt.checkpoint.manifest import DATA_FILE, MANIFEST, Manifest, data_file
from fp8_distopt.errors import CheckpointError
from fp8_distopt.runtime.files import FileLock, atomic_write, durable_rename, fsync, partial_path

_NEW_MANIFEST = f".{MANIFEST}.new"
_OWN_FOLDERS = "Give each process group a folder of its own."


def is_complete(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def remove(folder: Path) -> None:
    """Delete a checkpoint. It is renamed first, so a kill cannot leave part of it under its own name."""
    if folder.is_symlink():  # the link's target belongs to the user
        return folder.unlink()
    shutil.rmtree(partial_path(folder), ignore_errors=True)
    shutil.rmtree(folder.rename(partial_path(folder)))


def remove_leftovers(parent: Path) -> None:
    """Delete what killed saves and removals left in `parent`. No save into `parent` may be running."""
    for leftover in parent.glob(".*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


class SaveTransaction:
    """A save in progress, held by rank 0. The previous checkpoint stays loadable until `commit()`."""

    def __init__(self, folder: Path, saved_by: list[int]) -> None:
        if folder.exists() and not folder.is_dir():
            raise CheckpointError(f"'{folder}' is a file. Name a folder for the checkpoint.")
        self._folder, self.is_new, self._committed = folder, not folder.exists(), False
        self._work, self.token = partial_path(folder) if self.is_new else folder, secrets.token_hex(8)
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            self._lock = FileLock(self._work)
        except BlockingIOError:
            raise CheckpointError(f"Another save is writing '{folder}'. {_OWN_FOLDERS}") from None
        try:
            self._remove_stale_files(saved_by)
            # The other ranks look for this file to check that they see the same directory.
            (self._work / data_file(0, self.token)).touch()
        except BaseException:
            self._lock.close()
            raise

    def commit(self, manifest: Manifest) -> None:
        with atomic_write(self._work / MANIFEST, self._work / _NEW_MANIFEST) as temporary:
            temporary.write_text(manifest.text(), encoding="ascii")
            fsync(self._work)  # the data files' names must reach the disk before the manifest does
            self._committed = True  # from here on, close() must keep the new data files
        if self.is_new:
            self._publish()
        with suppress(OSError):  # the next save tries again
            self._remove_data(keep=self.token)

    def close(self) -> None:
        """Release the lock, and delete this save's files if it was not committed."""
        with suppress(OSError):
            if not self._committed:
                for path in self._data_files():
                    path.unlink(missing_ok=True)
                if self.is_new:
                    self._work.rmdir()
        self._lock.close()

    def _data_files(self) -> list[Path]:
        return list(self._work.glob(f"rank-*.{self.token}.bin"))

    def _publish(self) -> None:
        try:
            self._work.rename(self._folder)
        except OSError:
            if not self._folder.is_dir():
                raise
            # The program created the directory during the save, for example for a tokenizer's files.
            for path in (*self._data_files(), self._work / MANIFEST):
                durable_rename(path, self._folder / path.name)
            shutil.rmtree(self._work, ignore_errors=True)
        self._work = self._folder
        fsync(self._folder.parent)

    def _remove_stale_files(self, saved_by: list[int]) -> None:
        """Delete the files of killed saves, and refuse to overwrite another process group's checkpoint."""
        (self._work / _NEW_MANIFEST).unlink(missing_ok=True)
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
