"""The run folder on a cluster's file system, which `tests/checkpoint/cluster.py` simulates."""

import os
import signal
import time
from contextlib import ExitStack
from functools import partial

import pytest

from fp8_distopt.pretrain import checkpoints
from tests.checkpoint.cluster import cached_lookups, no_flock
from tests.pretrain.forked import Forked, run_forked
from tests.pretrain.runs import column, saved_steps

_patches = ExitStack()  # they last as long as the forked process


def remember_as_missing(out):
    _patches.enter_context(cached_lookups(out.parent, opendir_renews=True))
    assert not out.exists()


def test_a_run_starts_in_a_folder_that_the_hosts_remember_as_missing(tmp_path):
    out = tmp_path / "run"
    arguments = ["--nproc", 2, "--out", out, "steps=2", "save_interval=1"]
    result = run_forked(*arguments, prepare=partial(remember_as_missing, out))
    assert result.returncode == 0, result.stderr
    assert saved_steps(out) == [1, 2]


def remove_slowly(seconds):
    remove = checkpoints.remove
    checkpoints.remove = lambda folder: (time.sleep(seconds), remove(folder))


@pytest.mark.slow
def test_pruning_that_outlasts_the_timeout_does_not_end_the_run(tmp_path):
    arguments = ["--nproc", 2, "--out", tmp_path, "steps=2", "save_interval=1", "keep_checkpoints=1"]
    result = run_forked(*arguments, "timeout=10", prepare=partial(remove_slowly, 11))
    assert result.returncode == 0, result.stderr
    assert saved_steps(tmp_path) == [2] and column(tmp_path, "step") == [1, 2]


def lack_flock():
    _patches.enter_context(no_flock())


def test_without_locks_a_run_stops_before_it_saves_into_a_folder_that_another_took(tmp_path):
    arguments = ["--out", tmp_path, "--steps", 10**6, "save_interval=0"]
    with Forked(*arguments, prepare=lack_flock) as first:
        first.wait_for_rows(tmp_path)
        with Forked(*arguments, prepare=lack_flock) as second:
            second.wait_for(lambda: "GPT:" in second.read("stdout"))
            os.kill(first.pid, signal.SIGTERM)
            result = first.finish()
            assert result.returncode == 1 and f"another run (process {second.pid} on" in result.stderr
            assert saved_steps(tmp_path) == [] and second.is_alive()
