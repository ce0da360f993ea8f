"""Running the trainer as a user does."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
TINY = ["device=cpu", "layers=1", "width=32", "heads=2", "seq_len=16", "batch_size=8", "val_batches=2"]
TINY += ["warmup_steps=2", "sample_length=8"]
TRAIN = ["-m", "fp8_distopt", "train", *TINY]
TIMEOUT = 240


def read_metrics(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


@contextmanager
def python(*arguments):
    """A Python process in a group of its own, as a shell would start it. It does not outlive the block."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=REPOSITORY,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def finish(process):
    stdout, stderr = process.communicate(timeout=TIMEOUT)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_python(*arguments):
    with python(*arguments) as process:
        return finish(process)
