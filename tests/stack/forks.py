"""Fresh gloo ranks for each job, forked from a server that has imported Megatron and Transformer Engine."""

import datetime
import faulthandler
import gc
import importlib.util
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests import warm
from tests.integrations.te import stand_in

TIMEOUT_SECONDS = 300
BRIDGE = Path(sys.prefix, "megatron-bridge", "default")


class RankError(Exception):
    """A rank raised, died or hung. The message has its traceback."""


class ForkServer:
    """The server starts on first use. With `te=False`, Megatron finds no Transformer Engine.

    With `bridge=True`, it has Megatron-Bridge and the older megatron-core that goes with it.
    """

    def __init__(self, te=True, bridge=False):
        self._options, self._process, self._connection = (te, bridge), None, None

    def run(self, size, function, /, **arguments):
        """Call a module-level function on `size` new ranks, and return what each returned.

        The server imports the function's module, so that later jobs need not.
        """
        if self._process is None:
            self._connection, theirs = multiprocessing.Pipe()
            self._process = warm.start(_serve, theirs, *self._options)
            theirs.close()
        try:
            self._connection.send((size, function, arguments))
            passed, value = self._connection.recv()
        except BaseException:
            self.stop()
            raise
        if not passed:
            raise RankError(value)
        return pickle.loads(value)

    def stop(self):
        if self._process is not None:
            self._connection.close()
            self._process.terminate()
            self._process.join()
            self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()


def _serve(connection, te, bridge):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that `fork_ranks` ends its ranks
    os.environ.update(CUDA_VISIBLE_DEVICES="", CUDA_DEVICE_MAX_CONNECTIONS="1", FP8_DISTOPT_KERNELS="torch")
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if bridge:
        sys.path.insert(0, str(BRIDGE))
    if te:
        stand_in.load()
    _offer_emerging_optimizers()
    importlib.import_module("tests.stack.hardware").install(te)
    while True:
        try:
            size, function, arguments = connection.recv()
            gc.freeze()
            # torch's own pickler would share the tensors' memory, which must not outlive a rank.
            connection.send((True, pickle.dumps(fork_ranks(size, function, arguments))))
        except EOFError:
            return
        except RankError as error:
            connection.send((False, str(error)))


def _offer_emerging_optimizers():
    """megatron-core 0.21 turns Muon off unless it finds SOAP under a name that no release has yet."""
    name = "emerging_optimizers"
    if importlib.util.find_spec(name) and not importlib.util.find_spec(f"{name}.legacy_soap"):
        sys.modules[f"{name}.legacy_soap"] = importlib.import_module(f"{name}.soap")


def fork_ranks(size, function, arguments):
    context, running = multiprocessing.get_context("fork"), {}
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + TIMEOUT_SECONDS
        try:
            for rank in range(size):
                process = context.Process(target=_run_rank, args=(rank, size, folder, function, arguments))
                process.start()
                running[process.sentinel] = process
            while running:
                if not (ended := wait(running, max(deadline - time.monotonic(), 0))):
                    raise RankError(f"the ranks hang\n{_report(folder, size)}")
                (process := running.pop(ended[0])).join()
                if process.exitcode:
                    raise RankError(f"exit code {process.exitcode}\n{_report(folder, size)}")
        finally:
            for process in running.values():
                process.kill()
                process.join()
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(size)]


def _report(folder, size):
    """The first error, since the others follow from it. Without one, the end of each rank's output."""
    if errors := sorted(folder.glob("error*"), key=lambda path: path.stat().st_mtime_ns):
        return errors[0].read_text()
    return "\n".join(f"rank {rank}: {(folder / f'log{rank}').read_text()[-3000:]}" for rank in range(size))


def _run_rank(rank, size, folder, function, arguments):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not os.getenv("FP8_DISTOPT_TEST_VERBOSE"):
        for descriptor in (1, 2):
            os.dup2(os.open(folder / f"log{rank}", os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    (folder / f"log{rank}").touch()
    faulthandler.enable(2)
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS - 5, file=2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    try:
        timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
        dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=size, rank=rank)
        torch.manual_seed(0)
        (folder / f"result{rank}").write_bytes(pickle.dumps(function(**arguments)))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        (folder / f"writing{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        (folder / f"writing{rank}").rename(folder / f"error{rank}")
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)
