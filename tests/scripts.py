"""Running a script on fresh ranks as torchrun would, without importing torch once more for each process."""

import os
import runpy
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

from tests import warm
from tests.pretrain.runs import TIMEOUT, free_port


def _run(script, arguments, environment, logs):
    for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream.fileno())
    os.environ.update(environment)
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


def output_on_ranks(size, script, *arguments):
    """Return what the ranks printed. All of them must succeed."""
    shared = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    with tempfile.TemporaryDirectory() as folder:
        running = {}
        for rank in range(size):
            environment = {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            process = warm.start(_run, str(script), arguments, environment, Path(folder))
            running[process.sentinel] = process
        try:
            while running:
                ended = wait(running, TIMEOUT)
                assert ended, "the script did not exit"
                (process := running.pop(ended[0])).join()
                assert process.exitcode == 0, Path(folder, "stderr").read_text()[-6000:]
        finally:
            for process in running.values():
                process.kill()
                process.join()
        return Path(folder, "stdout").read_text()
