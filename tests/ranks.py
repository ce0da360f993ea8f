"""Real gloo processes, started once and reused between tests."""

import contextlib
import datetime
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests import warm

TIMEOUT_SECONDS = 150
MOST_THREADS = 120  # in a rank between tests: about 40 gloo groups


def torchrun(size):
    """The start of a command that runs a script on fresh ranks."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}", *rendezvous]


def _forget_device_meshes():
    """DTensor caches results by mesh. An equal mesh of the next job would get this one's process groups."""
    if (dtensors := sys.modules.get("torch.distributed.tensor")) is not None:
        dtensors.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()  # not in every release


def _serve(rank, connection):
    torch.set_num_threads(1)
    if rank >= torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts. It then uses sockets.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    joined = None
    for store, backend, size, module, name, arguments in iter(connection.recv, None):
        try:
            if store != joined:
                if dist.is_initialized():
                    dist.destroy_process_group()
                    _forget_device_meshes()
                timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
                if backend == "nccl":
                    torch.cuda.set_device(rank % torch.cuda.device_count())
                dist.init_process_group(backend, f"file://{store}", timeout, world_size=size, rank=rank)
                joined = store
            torch.manual_seed(0)
            result = getattr(importlib.import_module(module), name)(**arguments)
            gc.collect(1)
            connection.send((True, result))
        except BaseException:
            connection.send((False, traceback.format_exc()))


class RankPool:
    def __init__(self):
        self._workers = []
        self._folder = tempfile.TemporaryDirectory()
        self._groups_made = 0
        self._group = None

    def run(self, size, function, backend="gloo", **arguments):
        """Calls a module-level function on `size` ranks, and returns what each returned."""
        while len(self._workers) < size:
            ours, theirs = multiprocessing.Pipe()
            process = warm.start(_serve, len(self._workers), theirs, daemon=True)
            theirs.close()
            self._workers.append((process, ours))
        if (size, backend) != self._group:
            self._group, self._groups_made = (size, backend), self._groups_made + 1
        store = Path(self._folder.name) / str(self._groups_made)
        connections = [connection for _, connection in self._workers[:size]]
        for connection in connections:
            connection.send((store, backend, size, function.__module__, function.__name__, arguments))
        try:
            return self._collect(connections)
        except BaseException:
            self.stop()  # the other ranks may be stuck in a collective
            raise

    def stop_if_crowded(self):
        """Groups that torch's caches or uncollected models keep go on polling, which slows every test."""
        threads = (len(list(Path(f"/proc/{process.pid}/task").glob("*"))) for process, _ in self._workers)
        if max(threads, default=0) > MOST_THREADS:
            self.stop()

    def stop(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers, self._group = [], None

    def close(self):
        self.stop()
        self._folder.cleanup()

    def _collect(self, connections):
        results, deadline = {}, time.monotonic() + TIMEOUT_SECONDS
        while waiting := [connection for connection in connections if connection not in results]:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                pytest.fail(f"ranks {[connections.index(c) for c in waiting]} hang", pytrace=False)
            for connection in ready:
                passed, value = False, "the process died"
                with contextlib.suppress(EOFError):
                    passed, value = connection.recv()
                if not passed:
                    pytest.fail(f"rank {connections.index(connection)}: {value}", pytrace=False)
                results[connection] = value
        return [results[connection] for connection in connections]
