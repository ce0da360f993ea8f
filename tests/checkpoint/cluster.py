"""Patches that give one process the file system of a cluster's host."""

import builtins
import errno
import fcntl
import io
import math
import os
import re
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock


@contextmanager
def cached_lookups(root, seconds=math.inf, opendir_renews=False):
    """As on NFS, a name under `root` that was found missing stays so for `seconds`, or until it is made here.

    With `opendir_renews`, opening its directory also ends that, as it does under close-to-open consistency.
    """
    missing, lstat = {}, os.lstat

    def look_up(path):
        for each in (*reversed(path.parents), path):
            if root in each.parents:
                if missing.get(each, 0) > time.monotonic():
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
                try:
                    lstat(each)
                except FileNotFoundError:
                    missing[each] = time.monotonic() + seconds
                    return

    def wrapped(function, made_by):
        def call(path, *args, **kwargs):
            if isinstance(path, int) or kwargs.get("dir_fd") is not None:
                return function(path, *args, **kwargs)
            made, own = made_by(path, *args, **kwargs), Path(os.fsdecode(path)).absolute()
            look_up(own.parent if made is path else own)
            result = function(path, *args, **kwargs)
            missing.pop(made and Path(made).absolute(), None)
            if opendir_renews and function.__name__ in ("scandir", "listdir"):
                for name in [name for name in list(missing) if name.parent == own]:
                    missing.pop(name, None)
            return result

        return call

    def by_mode(path, mode="r", *_, **__):
        return path if set(mode) & set("wxa") else None

    makers = {
        **{(os, name): lambda *_, **__: None for name in ("stat", "lstat", "scandir", "listdir")},
        **{(os, name): lambda _, target, **__: target for name in ("rename", "replace")},
        (os, "mkdir"): lambda path, *_, **__: path,
        (os, "open"): lambda path, flags, *_, **__: path if flags & os.O_CREAT else None,
        (io, "open"): by_mode,
        (builtins, "open"): by_mode,
    }
    with ExitStack() as patches:
        for (module, name), made_by in makers.items():
            patches.enter_context(mock.patch.object(module, name, wrapped(getattr(module, name), made_by)))
        yield


@contextmanager
def stale_listings():
    """Listings omit the data files of every rank but rank 0."""
    listdir, scandir = os.listdir, os.scandir
    is_hidden = re.compile(r"rank-[1-9].*\.bin|__[1-9].*\.distcp").fullmatch

    class Entries(list):
        __enter__, __exit__, close = (lambda self: self), (lambda *_: None), (lambda _: None)

    with mock.patch.multiple(
        os,
        listdir=lambda path=".": [name for name in listdir(path) if not is_hidden(name)],
        scandir=lambda path=".": Entries(entry for entry in scandir(path) if not is_hidden(entry.name)),
    ):
        yield


def no_flock():
    return mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, os.strerror(errno.ENOSYS)))


@contextmanager
def before_call(name, action, number=1, applies=True):
    """Run `action` before the `number`th call of `os.NAME`, which the block must reach."""
    function, calls = getattr(os, name), []

    def call(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action()
        return function(*args, **kwargs)

    with mock.patch.object(os, name, call) if applies else nullcontext():
        yield
    assert not applies or len(calls) >= number


@dataclass
class Traffic:
    opens: Counter = field(default_factory=Counter)  # by file name
    bytes_read: int = 0  # by the kernel's count, where there is one


def _bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/thread-self/io").read_text())[1])


@contextmanager
def traffic(folder):
    """Count the opens of files in `folder`, and the bytes that this thread reads from any file."""
    found = Traffic()

    def counted(function):
        def call(path, *args, **kwargs):
            if not isinstance(path, int) and Path(path).parent == folder:
                found.opens[Path(path).name] += 1
            return function(path, *args, **kwargs)

        return call

    with ExitStack() as patches:
        for module in (os, io, builtins):
            patches.enter_context(mock.patch.object(module, "open", counted(module.open)))
        before = _bytes_read()
        yield found
        found.bytes_read = _bytes_read() - before
