"""Many ranks as threads of one process, each with its own default process group, over a store that counts."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import multi_threaded_pg


class CountingStore(dist.Store):
    """Counts the requests for this package's keys, and the bytes of their values."""

    def __init__(self):
        super().__init__()
        self._inner, self._lock, self.counts = dist.HashStore(), threading.Lock(), Counter()

    def _count(self, key, value=b""):
        if "fp8_distopt" in key:
            with self._lock:
                self.counts.update(requests=1, bytes=len(value))
        return value

    def set(self, key, value):
        self._inner.set(key, self._count(key, value))

    def get(self, key):
        return self._count(key, self._inner.get(key))

    def add(self, key, amount):
        self._count(key)
        return self._inner.add(key, amount)

    def compare_set(self, key, expected, value):
        return self._count(key, self._inner.compare_set(key, expected, value))

    def check(self, keys):
        self._count(keys[0])
        return self._inner.check(keys)

    def wait(self, keys, *timeout):
        self._count(keys[0])
        self._inner.wait(keys, *timeout)

    def clone(self):
        return self


@contextlib.contextmanager
def _thread_local_groups():
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    try:
        yield
    finally:
        multi_threaded_pg._uninstall_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)


def run_threads(size, function, store=None):
    """Call `function` on `size` ranks, and return what each returned."""
    store = store or dist.HashStore()

    def run_rank(rank):
        dist.init_process_group(
            "threaded", timeout=timedelta(seconds=60), world_size=size, rank=rank, store=store
        )
        try:
            return function()
        finally:
            dist.destroy_process_group()

    with _thread_local_groups(), ThreadPoolExecutor(size) as pool:
        return list(pool.map(run_rank, range(size)))
