"""Crash-safe file writes, exclusive file locks, and the caches of network file systems."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # such as Lustre mounted without flock


def partial_path(path: Path) -> Path:
    """Return the hidden name under which a file or directory is written until it is complete."""
    return path.with_name(f".{path.name}.partial")


def refresh_lookups(path: Path) -> None:
    """Make this host look `path` up on the server again.

    NFS caches a directory's entries, and which names it lacks, until it sees that the directory has changed.
    Opening the directory makes it check.
    """
    for directory in reversed(path.absolute().parents):
        with suppress(OSError):
            os.scandir(directory).close()


def remove_tree(directory: Path) -> None:
    """Delete a directory. A stale listing omits other hosts' files, but deleting the rest renews it."""
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(directory)


def fsync(path: Path) -> None:
    """Flush a file's contents, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def durable_rename(source: Path, target: Path) -> None:
    """Rename a file or directory, replacing `target`, and flush the new name to disk."""
    source.replace(target)
    with suppress(PermissionError):  # a directory may be writable but not readable
        fsync(target.parent)


@contextmanager
def atomic_write(path: Path, temporary: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write, then sync it and rename it to `path`.

    After an exception, a kill or a power loss, `path` has either its old contents or the new ones.
    Processes that may write one `path` concurrently must each pass their own `temporary`.
    """
    temporary = temporary or partial_path(path)
    try:
        yield temporary
        fsync(temporary)
        durable_rename(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


class FileLock:
    """An exclusive `flock` on a directory, or on a file that is created if missing.

    The constructor takes the lock, or raises `BlockingIOError` if it is held. The lock ends at `close()` or
    with the process, and forked children do not inherit it. On a file system without locks, `enforced` is
    False. NFS, and Lustre with `localflock`, may enforce one only within a host, so no file's safety may rest
    on it. A file's `descriptor` is open for appending.

    The `filelock` package cannot lock a directory, and without `flock` it falls back to a marker file that
    outlives a killed process.
    """

    def __init__(self, path: Path, is_dir: bool = False) -> None:
        """With `is_dir`, a missing path is an error."""
        is_dir = is_dir or path.is_dir()
        flags = os.O_RDONLY | os.O_DIRECTORY if is_dir else os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self.descriptor, self.enforced = os.open(path, flags, 0o666), True
        _open_locks.add(self)
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.enforced = False
            # Network file systems refuse to lock a directory with various error codes.
            if isinstance(error, BlockingIOError) or not (is_dir or error.errno in _LOCKS_UNSUPPORTED):
                self.close()
                raise

    def close(self) -> None:
        if self in _open_locks:
            with suppress(OSError):  # closing alone keeps the lock if a child still has the descriptor
                fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            _open_locks.remove(self)
            os.close(self.descriptor)

    def __enter__(self) -> FileLock:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_open_locks: set[FileLock] = set()


def _close_inherited_locks() -> None:
    """Keep a forked child, such as a DataLoader worker, from holding a lock after its parent is killed."""
    while _open_locks:
        with suppress(OSError):
            os.close(_open_locks.pop().descriptor)


os.register_at_fork(after_in_child=_close_inherited_locks)
