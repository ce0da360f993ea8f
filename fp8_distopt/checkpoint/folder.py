"""Updates of a checkpoint directory that leave a complete checkpoint, or none, if the process is killed.

Each save puts a new random token in the names of its data files, so it never overwrites the previous save.
A save goes through these states:

    open       it holds the directory's ticket, and the ranks write their data files
    committed  the manifest has been renamed into place, which switches readers to the new files
    closed     the unused data files are deleted

A directory that did not exist before is written under a hidden name of the save's own, and renamed at the
commit, so that a search for the latest checkpoint never finds an incomplete one.

`flock` refuses a second save early, but many file systems lack it or enforce it only within a host. Safety
rests on renames alone. The *ticket* is the file that becomes the manifest, and a directory has at most one.
A save cannot tell whether another's ticket is of a killed process, so it deletes it. That save, if it is
alive, then has nothing to rename, and fails. Only after that are its data files deleted.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from fp8_distopt.checkpoint.manifest import (
    DATA_FILE,
    MANIFEST,
    Manifest,
    data_file,
    manifest_text,
    read_manifests,
)
from fp8_distopt.errors import CheckpointError
from fp8_distopt.runtime.files import FileLock, durable_rename, fsync, refresh_lookups, remove_tree

_TICKETS = f".{MANIFEST}.saving"  # a directory, since only an empty one can be replaced by a rename
_OWN_FOLDERS = (
    "If these are pipeline stages, pass pipeline_group= to their optimizers, and they save one checkpoint "
    "together. Otherwise give each process group a folder of its own."
)
_HEAD_BYTES = 256  # of a manifest, which include its token


def is_complete(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def is_manifest_of(token: str, path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return token.encode() in file.read(_HEAD_BYTES)
    return False


def remove(folder: Path) -> None:
    """Delete a checkpoint. It is renamed first, so a kill cannot leave part of it under its own name."""
    if folder.is_symlink():  # the link's target belongs to the user
        return folder.unlink()
    remove_tree(folder.rename(hidden_path(folder, secrets.token_hex(8))))


def remove_leftovers(parent: Path) -> None:
    """Delete what killed saves and removals left in `parent`. A save that is still running will fail."""
    for leftover in list(parent.glob(".*.partial")):
        _discard(leftover, parent / "removed")


def hidden_path(folder: Path, token: str) -> Path:
    """Return the name under which one save writes a new directory."""
    return folder.with_name(f".{folder.name}.{token}.partial")


def _discard(leftover: Path, folder: Path) -> None:
    """Rename it first, so that a save that is still running cannot publish what remains of it."""
    with suppress(OSError):
        if leftover.is_dir():
            remove_tree(leftover.rename(hidden_path(folder, secrets.token_hex(8))))


class SaveTransaction:
    """A save in progress, held by rank 0. The previous checkpoint stays loadable until `commit()`.

    The `ranks` ranks write into `work`. Their files are found by name, because a listing may be stale.
    """

    def __init__(self, folder: Path, saved_by: list[int], ranks: int = 1) -> None:
        refresh_lookups(folder)
        if folder.exists() and not folder.is_dir():
            raise CheckpointError(f"'{folder}' is a file. Name a folder for the checkpoint.")
        self._folder, self._saved_by, self.token = folder, saved_by, secrets.token_hex(8)
        self._names = [data_file(rank, self.token) for rank in range(ranks)]
        self._hidden = None if folder.exists() else hidden_path(folder, self.token)
        self.work = self._hidden or folder
        self._locks, self._replaced = ExitStack(), set[str]()
        self._spare_tickets: list[Path] = []  # of saves that were killed before they could put them in place
        self._is_in_folder = self._is_committed = self._is_closed = False
        try:
            if self._hidden is None:
                self._take_ticket()
            else:
                self._discard_earlier_attempts()
                self._hidden.mkdir(parents=True)
                self._lock(self._hidden)
            # The other ranks look for this file to check that they see the same directory.
            (self.work / self._names[0]).touch()
        except BaseException as error:
            self.close()
            if isinstance(error, FileNotFoundError) and (self._is_in_folder or folder.parent.is_dir()):
                raise self._taken_over() from error
            raise

    def require_open(self) -> None:
        """Raise if another save has taken the directory over."""
        held = self._ticket if self._is_in_folder else self.work
        refresh_lookups(held)
        if not held.exists() and not is_manifest_of(self.token, self._folder / MANIFEST):
            raise self._taken_over()

    def commit(self, manifests: Sequence[Manifest]) -> None:
        text = manifest_text(manifests).encode("ascii")
        if self._hidden is not None:
            (self._hidden / MANIFEST).write_bytes(text)
            fsync(self._hidden / MANIFEST)
            fsync(self._hidden)
            try:
                durable_rename(self._hidden, self._folder)
                self._is_committed = True
                return
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            # The directory was created during the save, for example for a tokenizer's files.
            refresh_lookups(self._folder)
            self._take_ticket()
            for name in self._names:
                (self._hidden / name).replace(self._folder / name)
        with self._ticket.open("r+b") as file:  # which does not create it again
            file.write(text)
        fsync(self._ticket)
        fsync(self._folder)  # the data files' names must reach the disk before the manifest does
        durable_rename(self._ticket, self._folder / MANIFEST)
        self._is_committed = True

    def close(self) -> None:
        """Delete the files that this save replaced, or its own if it was not committed."""
        if self._is_closed:
            return
        self._is_closed = True
        with self._locks:
            with suppress(OSError):  # the next save tries again
                if self._is_in_folder:
                    self._clean_folder()
            with suppress(OSError):
                if self._hidden is not None:
                    remove_tree(self._hidden)

    @property
    def _ticket(self) -> Path:
        return self._folder / _TICKETS / self.token

    def _clean_folder(self) -> None:
        self._ticket.unlink(missing_ok=True)
        for directory in (self._ticket.parent, self._folder / f"{_TICKETS}.{self.token}"):
            with suppress(OSError):
                (directory / self.token).unlink(missing_ok=True)
                directory.rmdir()
        # An error may have come between the rename and its flag.
        is_committed = self._is_committed or is_manifest_of(self.token, self._folder / MANIFEST)
        for name in self._replaced if is_committed else self._names:
            (self._folder / name).unlink(missing_ok=True)
        for directory in self._spare_tickets if is_committed else ():
            remove_tree(directory)

    def _lock(self, directory: Path) -> None:
        try:
            self._locks.enter_context(FileLock(directory, is_dir=True))
        except BlockingIOError:
            raise self._taken_over() from None

    def _taken_over(self) -> CheckpointError:
        return CheckpointError(f"Another save is writing '{self._folder}'. {_OWN_FOLDERS}")

    def _discard_earlier_attempts(self) -> None:
        pattern = re.compile(re.escape(f".{self._folder.name}") + r"(\.[0-9a-f]{16})?\.partial")
        with suppress(FileNotFoundError, PermissionError):  # a directory may be writable but not readable
            for name in filter(pattern.fullmatch, os.listdir(self._folder.parent)):
                with suppress(FileNotFoundError, NotADirectoryError):
                    self._lock(self._folder.parent / name)
                _discard(self._folder.parent / name, self._folder)

    def _take_ticket(self) -> None:
        """Become the one save that can commit, and delete the files of those that no longer can."""
        folder = self._folder
        self._lock(folder)
        names = os.listdir(folder)  # first, so that it has no file of a save that takes over from this one
        if MANIFEST in names:
            self._read_earlier()  # a save that is going to be refused must not stop another
        self._is_in_folder = True
        (own := folder / f"{_TICKETS}.{self.token}").mkdir()
        (own / self.token).touch()
        with suppress(FileNotFoundError):
            if (folder / _TICKETS).is_symlink():  # not of our making, and its target is not ours to empty
                (folder / _TICKETS).unlink()
            for ticket in (folder / _TICKETS).iterdir():
                ticket.unlink(missing_ok=True)
        try:
            own.rename(folder / _TICKETS)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                raise self._taken_over() from None
            raise

        listed = set(filter(DATA_FILE.fullmatch, names))
        refresh_lookups(folder / MANIFEST)
        if MANIFEST in names or is_complete(folder):
            earlier = self._read_earlier()
            self._replaced = {name for each in earlier for name in each.data_files()} if earlier else listed
        for name in listed - self._replaced:
            (folder / name).unlink(missing_ok=True)
        self._spare_tickets = [folder / name for name in names if name.startswith(f"{_TICKETS}.")]

    def _read_earlier(self) -> list[Manifest]:
        """Refuse to overwrite what other ranks of the job have saved. Return nothing for a damaged one."""
        try:
            earlier = read_manifests(self._folder)
        except CheckpointError:
            return []
        (first_rank, world), ranks = earlier[0].saved_by, len(self._names)
        had_more_ranks = len(earlier) > 1 and sum(len(each.files) for each in earlier) > ranks
        if world == self._saved_by[1] > ranks and (first_rank != self._saved_by[0] or had_more_ranks):
            raise CheckpointError(f"'{self._folder}' holds the checkpoint of other ranks. {_OWN_FOLDERS}")
        return earlier
