"""SIGKILL and SIGSTOP, on real ranks."""

import os
import random
import signal
import threading
import time
from functools import partial

import pytest

from fp8_distopt.pretrain.config import TrainConfig
from tests.pretrain.forked import Forked, ranks_without_launcher, run_forked
from tests.pretrain.runs import is_running, needs_proc, rows_written, saved_steps, wait_until
from tests.pretrain.same_run import assert_same_run
from tests.tiers import slow

pytestmark = needs_proc
ENDLESS = ["steps=1000000", "save_interval=2"]
LOST = "another rank has died, or gave no answer within timeout="


def hang_before(last_step):
    """Hang at `last_step`, so that the run cannot finish before the test kills it."""
    learning_rate = TrainConfig.learning_rate
    TrainConfig.learning_rate = lambda config, step: (
        learning_rate(config, step) if step < last_step else threading.Event().wait()
    )


def is_saving(out):
    """Look for a partial checkpoint of a new step. Old checkpoints are also renamed so during removal."""
    hidden = [
        int(path.name.split(".")[1].removeprefix("step-")) for path in out.glob("checkpoints/.step-*.partial")
    ]
    return max(hidden, default=0) > max(saved_steps(out), default=0)


def freeze_inside_a_save(launcher, out, unless):
    while True:
        launcher.wait_for(lambda: is_saving(out) or unless(), pause=0.0005)
        os.killpg(launcher.pid, signal.SIGSTOP)
        if is_saving(out) or unless():
            return
        os.killpg(launcher.pid, signal.SIGCONT)


def kill_once(job, out, kind, step, rng):
    """Kill the job once, and return whether that interrupted a save."""
    last_step = step + 10
    with Forked(*job, "--out", out, prepare=partial(hang_before, last_step)) as launcher:
        launcher.wait_for(lambda: len(launcher.ranks()) == 2, pause=0.002)
        ranks = launcher.ranks()
        if kind == "start":
            time.sleep(rng.uniform(0, 0.3))
        else:
            launcher.wait_for(lambda: "GPT:" in launcher.read("stdout") and rows_written(out) >= step)
            time.sleep(rng.uniform(0, 0.03))
        if kind == "save":
            freeze_inside_a_save(launcher, out, unless=lambda: rows_written(out) >= last_step - 1)
        os.kill(
            {"launcher": launcher.pid, "rank": rng.choice(ranks)}.get(kind, -launcher.pid), signal.SIGKILL
        )
        result = launcher.finish()
        wait_until(lambda: not any(map(is_running, ranks)))
    assert result.returncode == (1 if kind == "rank" else -signal.SIGKILL)
    assert "WARNING" not in result.stderr
    return kind == "save" and is_saving(out)


@pytest.mark.parametrize(("in_saves", "of_each_other_kind"), [(4, 1), *slow((8, 3))], ids=["eight", "twenty"])
@pytest.mark.slow
def test_kills_end_bit_equal_to_an_uninterrupted_run(tmp_path, in_saves, of_each_other_kind):
    kills = in_saves + 4 * of_each_other_kind
    job = ["--nproc", 2, f"steps={4 * kills}", "save_interval=3", "keep_checkpoints=1", "val_interval=7"]
    job += ["recipe=delayed", "precision=compact"]  # the most state, and stochastic rounding
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "killed"
    assert run_forked(*job, "--out", uninterrupted).returncode == 0

    rng = random.Random(0)
    kinds = rng.sample(["save"] * in_saves + ["start", "launcher", "rank", "all"] * of_each_other_kind, kills)
    steps = sorted(rng.sample(range(1, 4 * kills - 10), kills))
    saves_cut_short = sum(kill_once(job, killed, *kill, rng) for kill in zip(kinds, steps, strict=True))
    last = run_forked(*job, "--out", killed)

    assert last.returncode == 0 and "Resuming from" in last.stdout
    assert saves_cut_short >= in_saves / 2
    assert_same_run(killed, uninterrupted)
    assert os.listdir(killed / "checkpoints") == [f"step-{4 * kills}"]


@pytest.mark.parametrize(("sent", "timeout"), [(signal.SIGKILL, 10**5), (signal.SIGSTOP, 5)])
def test_the_launcher_ends_every_rank_when_one_dies_or_hangs(tmp_path, sent, timeout):
    with Forked("--nproc", 2, *ENDLESS, f"timeout={timeout}", "--out", tmp_path) as launcher:
        launcher.wait_for(lambda: saved_steps(tmp_path))
        ranks = launcher.ranks()
        os.kill(ranks[1], sent)
        result = launcher.finish()
        assert not any(map(is_running, ranks))

    assert result.returncode == 1
    assert LOST in result.stderr or (sent == signal.SIGKILL and "rank 1 was killed" in result.stderr)


@pytest.mark.parametrize(
    ("victim", "sent", "timeout"),
    [(0, signal.SIGKILL, 10**5), (2, signal.SIGKILL, 10**5), (0, signal.SIGSTOP, 5)],
)
@pytest.mark.slow
def test_ranks_without_a_launcher_fail_when_another_dies_or_hangs(tmp_path, victim, sent, timeout):
    job = [*ENDLESS, "batch_size=6", f"timeout={timeout}", "--out", tmp_path]
    with ranks_without_launcher(job, job, job) as ranks:
        ranks[0].wait_for(lambda: saved_steps(tmp_path))
        os.kill(ranks[victim].pid, sent)
        for survivor in {0, 1, 2} - {victim}:
            result = ranks[survivor].finish()
            assert result.returncode == 1
            assert f"error on rank {survivor}: {LOST}{timeout} " in result.stderr


def test_a_second_run_is_refused_until_the_first_is_killed(tmp_path):
    with Forked("--nproc", 2, *ENDLESS, "--out", tmp_path) as first:
        first.wait_for(lambda: saved_steps(tmp_path))
        ranks = first.ranks()
        for nproc in (1, 2):
            second = run_forked("--nproc", nproc, "steps=1", "resume=false", "--out", tmp_path)
            assert second.returncode == 2
            assert second.stderr.count(f"another run (process {ranks[0]} on ") == 1
        assert not (tmp_path / "earlier-1").exists()
        os.kill(first.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, ranks)))

    assert run_forked("steps=1", "resume=false", "--out", tmp_path).returncode == 0


def test_ranks_must_have_the_same_data_and_output_directory(tmp_path):
    (tmp_path / "other.txt").write_text("another text\n" * 100)
    job = ["steps=2", "--out", tmp_path]
    for difference, message in [
        (["--data", tmp_path / "other.txt"], "the ranks have different settings or text"),
        (["--out", tmp_path / "elsewhere"], "--out is not the same folder on every rank"),
    ]:
        with ranks_without_launcher(job, [*job, *difference]) as ranks:
            for result in (rank.finish() for rank in ranks):
                assert result.returncode != 0 and message in result.stderr
