"""Running `train` in real processes, forked from a server that has already imported torch."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from fp8_distopt.cli import main
from fp8_distopt.pretrain import supervisor
from tests import warm
from tests.pretrain.runs import TIMEOUT, TINY, children_of, free_port, rows_written, wait_until

QUICK = [*TINY, "kernels=torch"]


def _run(arguments, environment, prepare, logs):
    os.setsid()
    for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_APPEND), stream.fileno())
    os.environ.update(environment, FP8_DISTOPT_KERNELS="torch")  # avoids loading Numba
    torch.set_num_threads(1)
    supervisor.START_METHOD = "fork"
    if prepare:
        prepare()
    sys.exit(main(["train", *QUICK, *arguments]))


class Forked:
    """The command in its own process group. `prepare` runs first, and the ranks inherit its patches."""

    def __init__(self, *arguments, environment=None, prepare=None):
        self._folder = tempfile.TemporaryDirectory()
        self._logs = Path(self._folder.name)
        for name in ("stdout", "stderr"):
            (self._logs / name).touch()
        self._arguments = list(map(str, arguments))
        self._process = warm.start(_run, self._arguments, environment or {}, prepare, self._logs)
        self.pid = self._process.pid
        wait_until(lambda: os.getpgid(self.pid) == self.pid, pause=0.001)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.join()
        self._folder.cleanup()

    def is_alive(self):
        return self._process.is_alive()

    def ranks(self):
        commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in children_of(self.pid)}
        return [pid for pid, command in commands.items() if b"resource_tracker" not in command]

    def read(self, name):
        return (self._logs / name).read_text(encoding="utf-8")

    def wait_for(self, condition, pause=0.01):
        wait_until(lambda: condition() or not self.is_alive(), pause)
        assert self.is_alive(), self.read("stderr")

    def wait_for_rows(self, out):
        self.wait_for(lambda: rows_written(out) >= 3)

    def finish(self):
        self._process.join(TIMEOUT)
        assert not self.is_alive(), "the command did not exit"
        result = subprocess.CompletedProcess(
            self._arguments, self._process.exitcode, self.read("stdout"), self.read("stderr")
        )
        assert "Traceback" not in result.stderr, result.stderr
        return result


def run_forked(*arguments, prepare=None):
    with Forked(*arguments, prepare=prepare) as process:
        return process.finish()


@contextlib.contextmanager
def ranks_without_launcher(*arguments_of_ranks):
    """Start one process per rank through environment variables, with no supervisor."""
    shared = {"WORLD_SIZE": str(len(arguments_of_ranks)), "MASTER_ADDR": "127.0.0.1"}
    shared["MASTER_PORT"] = str(free_port())
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Forked(*arguments, environment={**shared, "RANK": str(rank)}))
            for rank, arguments in enumerate(arguments_of_ranks)
        ]
