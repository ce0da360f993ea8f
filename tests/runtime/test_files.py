"""Atomic writes and file locks."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import pytest

from fp8_distopt.runtime.files import FileLock, atomic_write, fsync, remove_tree
from tests.checkpoint.cluster import before_call, stale_listings


def failing(module, name, code):
    return mock.patch.object(module, name, side_effect=OSError(code, os.strerror(code)))


def test_the_contents_are_synced_before_the_rename_and_the_directory_after(tmp_path):
    path, synced = tmp_path / "file", []
    path.write_text("old")

    def record(descriptor):
        synced.append((os.fstat(descriptor).st_ino, path.read_text()))

    with mock.patch.object(os, "fsync", record), atomic_write(path) as temporary:
        temporary.write_text("new")
    assert synced == [(path.stat().st_ino, "old"), (tmp_path.stat().st_ino, "new")]
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_write_keeps_the_old_file_and_leaves_no_temporary(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path, tmp_path / "mine") as temporary:
        assert temporary == tmp_path / "mine"
        temporary.write_text("new")
        raise KeyboardInterrupt
    with failing(os, "fsync", errno.ENOSPC), pytest.raises(OSError), atomic_write(path) as temporary:
        temporary.write_text("new")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_file_system_that_cannot_sync_directories_is_accepted(tmp_path):
    with failing(os, "fsync", errno.EINVAL) as sync:
        fsync(tmp_path)
    sync.assert_called_once()


def test_a_directory_is_removed_although_its_first_listing_is_stale(tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "c" / "rank-1.bin").touch()
    with ExitStack() as stale:
        stale.enter_context(stale_listings())
        with before_call("rmdir", stale.close):
            remove_tree(tmp_path / "c")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [".", "file"])
def test_a_lock_is_exclusive_until_it_is_closed(tmp_path, name):
    with FileLock(tmp_path / name) as lock:
        assert lock.enforced
        for _ in range(2):  # a refused attempt must not release the holder's lock
            with pytest.raises(BlockingIOError):
                FileLock(tmp_path / name)
    FileLock(tmp_path / name).close()


def test_locking_a_file_keeps_its_contents(tmp_path):
    (tmp_path / "file").write_text("holder")
    with FileLock(tmp_path / "file") as lock:
        os.write(lock.descriptor, b" 2")
    assert (tmp_path / "file").read_text() == "holder 2"


def test_a_file_system_without_locks_is_reported_and_other_errors_are_raised(tmp_path):
    with failing(fcntl, "flock", errno.ENOSYS), FileLock(tmp_path / "file") as lock:
        assert not lock.enforced
    with failing(fcntl, "flock", errno.EBADF):
        with FileLock(tmp_path) as lock:
            assert not lock.enforced
        with pytest.raises(OSError, match="Bad file descriptor"):
            FileLock(tmp_path / "file")


def test_a_forked_child_does_not_keep_the_lock_of_a_killed_parent(tmp_path):
    script = (
        "import os, pathlib, sys; from fp8_distopt.runtime.files import FileLock\n"
        "lock = FileLock(pathlib.Path(sys.argv[1]))\n"
        "if os.fork() == 0: print('forked', flush=True)\n"
        "sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"forked\n"
        with pytest.raises(BlockingIOError):
            FileLock(tmp_path)
        parent.kill()
        assert parent.wait() == -signal.SIGKILL
        FileLock(tmp_path).close()
