"""One run at a time in a folder. The system drops the lock with its process, however that ends."""

import errno
import fcntl
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fp8_distopt.pretrain.console import complain
from fp8_distopt.pretrain.errors import RefusedError

_LOCK_FILE = ".lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre mounted without flock


@contextmanager
def locked(folder: Path) -> Iterator[str]:
    """Yields a mark that `read_mark` finds in this folder and in no other."""
    # The file is never removed: a second run could then lock the old one while a third makes a new one.
    with open(folder / _LOCK_FILE, "ab", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = read_mark(folder).partition("\n")[0] or "just starting"
            raise RefusedError(
                f"another run ({holder}) is using --out {str(folder)!r}; stop it, or name another folder"
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            complain(f"warning: {folder} has no file locks, so make sure that no other run uses it")
        mark = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4()}\n"
        file.truncate(0)
        file.write(mark.encode())
        os.fsync(file.fileno())
        yield mark


def read_mark(folder: Path) -> str:
    try:
        return (folder / _LOCK_FILE).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
