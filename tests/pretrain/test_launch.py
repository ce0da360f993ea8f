"""Real ranks, started by the command itself and by torchrun."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest

from fp8_distopt.cli import main
from fp8_distopt.pretrain.text import read_builtin_text
from tests.pretrain.runs import TIMEOUT, TINY, TRAIN, finish, python, read_metrics, run_python

needs_proc = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="finds the ranks in /proc")
SHORT = ["--steps", "6", "val_interval=3", "bucket_cap_mb=0.02"]


def column(folder, name):
    return [row[name] for row in read_metrics(folder) if name in row]


def assert_follows_one_rank(folder, tmp_path, settings, tolerance):
    assert main(["train", *TINY, *settings, "--out", str(tmp_path / "alone")]) == 0
    for name in ("loss", "val_loss", "grad_norm", "lr"):
        assert column(folder, name) == pytest.approx(column(tmp_path / "alone", name), rel=tolerance)


def test_own_ranks_train_as_one_rank_does_and_keep_text_intact(tmp_path):
    awkward = "a $$ ${local_rank} é"
    data, out = tmp_path / f"{awkward}.txt", tmp_path / awkward
    data.write_bytes(read_builtin_text())
    # Without FP8, whose activation scales depend on each rank's share.
    settings = [*SHORT, "fp8=false", "micro_batches=2", "--data", str(data), f"prompt={awkward}"]
    result = run_python(*TRAIN, "--nproc", 2, "--out", out, *settings)

    assert result.returncode == 0, result.stderr
    assert "2 cpu ranks" in result.stdout
    assert result.stdout.count("Final validation loss") == 1
    assert (out / "sample.txt").read_text(encoding="utf-8").startswith(awkward)
    assert_follows_one_rank(out, tmp_path, settings, tolerance=1e-4)


def run_two_nodes(first_arguments, second_arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with (
        python(*torchrun, "--node-rank=0", *TRAIN, *first_arguments) as first,
        python(*torchrun, "--node-rank=1", *TRAIN, *second_arguments) as second,
    ):
        return finish(first), finish(second)


def test_two_torchrun_nodes_train_together_and_only_the_first_writes(tmp_path):
    first, second = run_two_nodes([*SHORT, "--out", tmp_path / "0"], [*SHORT, "--out", tmp_path / "1"])

    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "2 cpu ranks" in first.stdout
    assert second.stdout == ""
    assert not (tmp_path / "1").exists()
    assert_follows_one_rank(tmp_path / "0", tmp_path, SHORT, tolerance=0.05)


def test_nodes_with_different_texts_refuse_to_train(tmp_path):
    (tmp_path / "other.txt").write_text("another text\n" * 100)
    common = [*SHORT, "--out", tmp_path]
    for node in run_two_nodes(common, [*common, "--data", tmp_path / "other.txt"]):
        assert node.returncode != 0
        assert "the ranks have different settings or text" in node.stderr


def test_divergence_stops_every_rank_and_says_why_once(tmp_path):
    result = run_python(*TRAIN, "--nproc", 2, "--out", tmp_path, "lr=1e30")

    assert result.returncode == 1
    assert result.stderr.count("not finite for 20 steps in a row") == 1
    assert "Traceback" not in result.stderr
    assert column(tmp_path, "skipped")[-21:] == [False] + [True] * 20
    assert column(tmp_path, "grad_norm")[-1] is None
    assert (tmp_path / "loss.png").exists()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def ranks_once_training(launcher, out):
    metrics = out / "metrics.jsonl"
    wait_until(lambda: launcher.poll() is not None or (metrics.exists() and metrics.stat().st_size))
    assert launcher.poll() is None, finish(launcher).stderr
    ranks = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
            if parent == launcher.pid and b"spawn_main" in (process / "cmdline").read_bytes():
                ranks.append(int(process.name))
        except OSError:
            continue
    assert len(ranks) == 2
    return ranks


@needs_proc
def test_ctrl_c_leaves_whole_rows_and_no_ranks(tmp_path):
    with python(*TRAIN, "--nproc", 2, "--steps", 10**6, "--out", tmp_path) as launcher:
        ranks = ranks_once_training(launcher, tmp_path)
        os.killpg(launcher.pid, signal.SIGINT)
        result = finish(launcher)

    assert result.returncode == 130
    assert "Traceback" not in result.stderr
    assert result.stderr.endswith("stopped by SIGINT\n")
    assert not any(map(is_running, ranks))
    assert column(tmp_path, "step")[0] == 1


@needs_proc
def test_a_dead_rank_fails_the_run_and_ends_the_other(tmp_path):
    with python(*TRAIN, "--nproc", 2, "--steps", 10**6, "--out", tmp_path) as launcher:
        ranks = ranks_once_training(launcher, tmp_path)
        os.kill(max(ranks), signal.SIGKILL)
        result = finish(launcher)

    assert result.returncode == 1
    # The launcher names the first exit that it sees, which may be the survivor losing its peer.
    assert "was killed by SIGKILL" in result.stderr or "error on rank" in result.stderr
    assert not any(map(is_running, ranks))
