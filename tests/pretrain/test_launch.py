"""Real ranks, started by the command itself and by torchrun."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from fp8_distopt.cli import main
from fp8_distopt.pretrain.data import read_builtin_text
from tests.pretrain.forked import run_forked
from tests.pretrain.runs import (
    TINY,
    TRAIN,
    children_of,
    column,
    finish,
    free_port,
    is_running,
    needs_proc,
    python,
    rows_written,
    run_python,
    saved_steps,
    wait_until,
)

SHORT = ["--steps", "6", "val_interval=3", "bucket_cap_mb=0.02"]


def assert_follows_one_rank(folder, tmp_path, settings, tolerance):
    assert main(["train", *TINY, *settings, "--out", str(tmp_path / "alone")]) == 0
    for name in ("loss", "val_loss", "grad_norm", "lr"):
        assert column(folder, name) == pytest.approx(column(tmp_path / "alone", name), rel=tolerance)


@pytest.mark.slow
def test_local_ranks_match_one_rank_and_get_their_arguments_unchanged(tmp_path):
    awkward = "a $$ ${local_rank} é"
    data, out = tmp_path / f"{awkward}.txt", tmp_path / awkward
    data.write_bytes(read_builtin_text())
    # Without FP8, whose activation scales depend on each rank's share.
    settings = [
        *SHORT,
        "kernels=torch",
        "fp8=false",
        "micro_batches=2",
        "--data",
        str(data),
        f"prompt={awkward}",
    ]
    result = run_python(*TRAIN, "--nproc", 2, "--out", out, *settings)

    assert result.returncode == 0, result.stderr
    assert "2 cpu ranks" in result.stdout
    assert result.stdout.count("Final validation loss") == 1
    assert (out / "sample.txt").read_text(encoding="utf-8").startswith(awkward)
    assert_follows_one_rank(out, tmp_path, settings, tolerance=1e-4)


@contextmanager
def two_nodes(first_arguments, second_arguments):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with (
        python(*torchrun, "--node-rank=0", *TRAIN, *first_arguments) as first,
        python(*torchrun, "--node-rank=1", *TRAIN, *second_arguments) as second,
    ):
        yield first, second


@pytest.mark.slow
def test_two_torchrun_nodes_train_together_and_only_rank_0_reports(tmp_path):
    common = [*SHORT, "save=false", "--out"]
    with two_nodes([*common, tmp_path / "0"], [*common, tmp_path / "1"]) as nodes:
        first, second = map(finish, nodes)

    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "2 cpu ranks" in first.stdout
    assert second.stdout == ""
    assert not (tmp_path / "1").exists()
    assert not (tmp_path / "0" / "checkpoints").exists()
    assert_follows_one_rank(tmp_path / "0", tmp_path, SHORT, tolerance=0.05)


@pytest.mark.slow
def test_a_signal_to_one_torchrun_node_saves_the_whole_job(tmp_path):
    endless = ["--steps", 10**6, "kernels=torch", "save_interval=0", "--out", tmp_path]
    with two_nodes(endless, endless) as (first, second):
        wait_until(lambda: first.poll() is not None or rows_written(tmp_path))
        second.terminate()
        results = finish(first), finish(second)

    assert saved_steps(tmp_path) == column(tmp_path, "step")[-1:]
    assert all("fp8-distopt: stopped by SIGTERM" in result.stderr for result in results)


def test_divergence_stops_every_rank_with_one_message(tmp_path):
    result = run_forked("--nproc", 2, "--out", tmp_path, "lr=1e30")

    assert result.returncode == 1
    assert result.stderr.count("not finite for 20 steps in a row") == 1
    assert "Traceback" not in result.stderr
    assert column(tmp_path, "skipped")[-21:] == [False] + [True] * 20
    assert column(tmp_path, "grad_norm")[-1] is None
    assert (tmp_path / "loss.png").exists()


def has_loaded_torch(pid):
    return "libtorch" in Path(f"/proc/{pid}/maps").read_text()


@needs_proc
def test_a_signal_while_torch_is_imported_leaves_no_traceback(tmp_path):
    with python(*TRAIN, "--out", tmp_path / "out") as process:
        wait_until(lambda: has_loaded_torch(process.pid))
        process.terminate()
        result = finish(process)

    assert (result.returncode, result.stderr.strip()) == (143, "fp8-distopt: stopped by SIGTERM")
    assert not (tmp_path / "out").exists()


@needs_proc
def test_ctrl_c_while_the_ranks_start_leaves_no_traceback_and_no_ranks(tmp_path):
    def ranks():
        commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in children_of(launcher.pid)}
        return [pid for pid, command in commands.items() if b"spawn_main" in command]

    with python(*TRAIN, "--nproc", 2, "kernels=torch", "--out", tmp_path) as launcher:
        wait_until(lambda: len(ranks()) == 2, pause=0.002)
        started = ranks()
        os.killpg(launcher.pid, signal.SIGINT)
        result = finish(launcher)

    assert (result.returncode, result.stderr.strip()) == (130, "fp8-distopt: stopped by SIGINT")
    assert not any(map(is_running, started))


@pytest.mark.slow
def test_a_wrong_network_interface_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such0")
    result = run_python(*TRAIN, "--nproc", 2, "--out", tmp_path, *SHORT, "kernels=torch")
    assert result.returncode == 1 and "GLOO_SOCKET_IFNAME is 'no-such0'" in result.stderr
    assert "Traceback" not in result.stderr
