"""Processes that need the same Numba loop take turns, so one compiles it and the others read the cache."""

import fcntl
import zlib
from pathlib import Path

from numba.core.caching import Cache
from numba.core.dispatcher import Dispatcher


def _locked(method, lock_path):
    def wrapper(self, signature, *rest):
        if (path := lock_path(self, signature)) is None:
            return method(self, signature, *rest)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return method(self, signature, *rest)

    return wrapper


def _lock_of_variant(loop, signature):
    folder = loop.stats.cache_path
    return folder and Path(folder, f"{loop.__name__}-{zlib.crc32(str(signature).encode())}.lock")


def _lock_of_index(cache, _):
    """Two variants that are saved at once would get the same file name."""
    return Path(cache.cache_path, "index.lock")


def install():
    Dispatcher.compile = _locked(Dispatcher.compile, _lock_of_variant)
    Cache.save_overload = _locked(Cache.save_overload, _lock_of_index)
