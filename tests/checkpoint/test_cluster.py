"""Saves and loads on a cluster's file system, which `cluster.py` simulates for each real process."""

import datetime
import os
import random
import shutil
import signal
import sys
import threading
import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from fp8_distopt.checkpoint import heartbeat, save, visibility
from fp8_distopt.comm import control
from tests import warm
from tests.checkpoint.cluster import before_call, cached_lookups, no_flock, stale_listings
from tests.checkpoint.test_background import assert_holds, blocked_save
from tests.models import build, train
from tests.oracle import assert_same_snapshots, rank, snapshot
from tests.tiers import slow

TIMEOUT = datetime.timedelta(seconds=4)


def save_for_the_first_time(root, looks_first, **cache):
    folder, state, other, alone = root / "run" / "step-100", build(), build(seed=1), build(seed=2)[0]
    with cached_lookups(root, **cache), mock.patch.object(visibility, "CACHE_SECONDS", 20):
        if looks_first:  # as a script that resumes if it can
            assert not folder.exists() and not (root / "copy").exists()
            dist.barrier()
        fd.save_checkpoint(folder, *state, "first")
        assert fd.load_checkpoint(folder, alone) == "first"
        if looks_first:
            assert not (root / "copy").exists()
            dist.barrier()
        if rank() == 0:
            shutil.copytree(folder, root / "copy")
        assert fd.load_checkpoint(root / "copy", *other) == "first"
    assert_same_snapshots(snapshot(*other), snapshot(*state))


@pytest.mark.parametrize(
    "case",
    [
        {"looks_first": False},
        {"looks_first": True, "opendir_renews": True},
        {"looks_first": True, "seconds": 0.7},
    ],
    ids=["kept for ever", "renewed by opendir", "expiring"],
)
def test_a_first_save_and_a_load_work_where_missing_paths_are_cached(ranks, tmp_path, case):
    ranks.run(2, save_for_the_first_time, root=tmp_path, **case)


def save_to_local_disks(root):
    state = build()
    with (
        cached_lookups(root) if rank() else nullcontext(),
        mock.patch.object(visibility, "CACHE_SECONDS", 0.3),
    ):
        assert not (root / "run").exists()
        dist.barrier()
        with pytest.raises(fd.CheckpointError, match="on a file system that all of them share"):
            fd.save_checkpoint(root / "run" / "c", *state)
    assert not list((root / "run").iterdir())


def test_a_folder_that_a_rank_never_sees_is_an_error_in_the_end(ranks, tmp_path):
    ranks.run(2, save_to_local_disks, root=tmp_path)


def save_through_other_mounts(root):
    state, folder = build(), root / ("link" if rank() else "real") / "c"
    for _ in range(2):
        fd.save_checkpoint(folder, *state)
        assert_holds(folder, snapshot(*state))


def test_ranks_may_reach_one_folder_by_different_paths(ranks, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    ranks.run(2, save_through_other_mounts, root=tmp_path)


def save_with_stale_listings(folder):
    state = build()
    with stale_listings():
        with blocked_save(folder, *state):
            folder.mkdir(exist_ok=True)
            (folder / "tokenizer.json").touch()
        assert_holds(folder, snapshot(*state))
        fd.save_checkpoint(folder, *state)
        with (
            mock.patch.object(save, "_manifest", side_effect=OSError("the disk is full")),
            pytest.raises(fd.CheckpointError, match="the disk is full"),
        ):
            fd.save_checkpoint(folder, *state)
    assert_holds(folder, snapshot(*state))
    assert len(list(folder.iterdir())) == 4


def test_stale_listings_lose_no_file_and_leave_none_behind(ranks, tmp_path):
    ranks.run(2, save_with_stale_listings, folder=tmp_path / "c")


def take_turns(seed, action):
    """Run `action` on two ranks, which hand over to each other at random calls of the file system."""
    rng, other_is_done = random.Random(seed * 2 + rank()), torch.zeros(1)
    rate = random.Random(seed).choice([0.03, 0.1, 0.5])

    def hand_over(_frame, event, function):
        is_call = event == "c_call" and function.__module__ in ("posix", "io", "_io")
        if is_call and function.__name__ != "fspath" and not other_is_done and rng.random() < rate:
            dist.send(torch.zeros(1), 1 - own)
            dist.recv(other_is_done, 1 - own)

    own = dist.group.WORLD.rank()
    if own != seed % 2:
        dist.recv(other_is_done, 1 - own)
    sys.setprofile(hand_over)
    try:
        return action()
    finally:
        sys.setprofile(None)
        if not other_is_done:
            dist.send(torch.ones(1), 1 - own)


def race_without_locks(root, are_two_jobs, seeds):
    def make(value):
        return nn.ParameterList([torch.full((3,), float(value))])

    def try_to_save(folder):
        try:
            with mock.patch.object(dist, "get_rank", lambda *_: 0) if are_two_jobs else nullcontext():
                fd.save_checkpoint(folder, model, optimizer, own)
        except fd.CheckpointError as error:
            assert "each process group a folder of its own" in str(error)
            return False
        return True

    own, model, outcomes = rank(), make(rank()), set()
    group = [dist.new_group([number]) for number in range(2)][own]
    optimizer = fd.DistributedAdam(model.parameters(), process_group=group, kernels="torch")
    for seed in seeds:
        folder, saved = root / str(seed) / "c", [None, None]
        if own == 0 and seed % 3:
            folder.mkdir(parents=True)
            assert seed % 3 == 1 or try_to_save(folder)
        dist.barrier()
        with no_flock():
            dist.all_gather_object(saved, take_turns(seed, partial(try_to_save, folder)))
        winner = fd.load_checkpoint(folder, loaded := make(7))
        assert saved[winner] and loaded[0].tolist() == [winner] * 3, seed
        assert are_two_jobs or not saved[1 - winner], seed
        assert len(os.listdir(folder)) == 2 and os.listdir(folder.parent) == ["c"], seed
        outcomes.add(tuple(saved))
    assert outcomes >= {(True, False), (False, True)}


@pytest.mark.parametrize("seeds", [range(36), *slow(range(36, 300))], ids=["few", "many"])
@pytest.mark.parametrize("are_two_jobs", [False, True], ids=["two groups", "two jobs"])
def test_of_two_saves_into_one_folder_without_locks_the_one_that_succeeds_loads(
    ranks, tmp_path, are_two_jobs, seeds
):
    ranks.run(2, race_without_locks, root=tmp_path, are_two_jobs=are_two_jobs, seeds=seeds)


def take_over_during_the_write(folder):
    state = build(process_group=[dist.new_group(members) for members in ([0, 1], [2, 3])][rank() // 2])
    with no_flock():
        if rank() < 2:
            with (
                pytest.raises(fd.CheckpointError, match="Another save is writing"),
                blocked_save(folder, *state),
            ):
                dist.barrier()
                dist.barrier()
        else:
            dist.barrier()
            fd.save_checkpoint(folder, *state, "second")
            dist.barrier()
    dist.barrier()
    assert fd.load_checkpoint(folder, *state) == "second" and len(os.listdir(folder)) == 3


@pytest.mark.parametrize("name", [".", "new"])
def test_every_rank_of_a_save_that_was_taken_over_is_told_so(ranks, tmp_path, name):
    ranks.run(4, take_over_during_the_write, folder=tmp_path / name)


def stall(folder, call, slow_rank, number, background):
    dist.barrier()
    with mock.patch.object(control, "_BACKGROUND_TIMEOUT_FACTOR", 1):
        model, optimizer = build(process_group=dist.new_group(timeout=TIMEOUT))
        expected = snapshot(model, optimizer)
        with (
            mock.patch.object(heartbeat, "FIRST_WARNING_SECONDS", TIMEOUT.seconds - 1),
            mock.patch.object(heartbeat.logger, "warning") as warning,
            before_call(call, partial(time.sleep, TIMEOUT.seconds + 0.5), number, rank() == slow_rank),
        ):
            pending = fd.save_checkpoint(folder, model, optimizer, background=background)
            train(model, optimizer, 1)
            pending.wait()
            fd.load_checkpoint(folder, model, optimizer)
    assert_same_snapshots(snapshot(model, optimizer), expected)
    train(model, optimizer, 1)
    assert [call.args[1] for call in warning.call_args_list[:1]] == [slow_rank] * (rank() == 0)


STALLS = {
    "data file": ("fsync", 1, 1, False),
    "background": ("fsync", 1, 1, True),
    "manifest": ("fsync", 0, 2, False),
    "read": ("pread", 1, 2, False),
}


@pytest.mark.parametrize("case", ["data file", *slow("background", "manifest", "read")])
def test_a_call_that_outlasts_the_timeout_stops_neither_the_checkpoint_nor_training(ranks, tmp_path, case):
    arguments = dict(zip(("call", "slow_rank", "number", "background"), STALLS[case], strict=True))
    ranks.run(2, stall, folder=tmp_path / "c", **arguments)


def lose_rank_1(number, root, how, background):
    dist.init_process_group("gloo", f"file://{root / 'store'}", world_size=3, rank=number)
    with mock.patch.object(control, "_BACKGROUND_TIMEOUT_FACTOR", 1):
        dist.barrier()
        state = build(process_group=dist.new_group(timeout=TIMEOUT))
        fd.save_checkpoint(root / "c", *state, "old")
        with (
            before_call("fsync", partial(os.kill, os.getpid(), how), applies=number == 1),
            pytest.raises(fd.CheckpointError, match="earlier checkpoints are as they were"),
        ):
            fd.save_checkpoint(root / "c", *state, "new", background=background).wait()
    os._exit(0)


@pytest.mark.parametrize(
    ("how", "background"),
    [(signal.SIGKILL, False), *slow((signal.SIGKILL, True), (signal.SIGSTOP, False))],
    ids=str,
)
def test_a_rank_that_dies_or_freezes_in_its_write_is_an_error_on_the_others(tmp_path, how, background):
    processes = [warm.start(lose_rank_1, number, tmp_path, how, background) for number in range(3)]
    try:
        for process in processes[::2]:
            process.join(120)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert fd.load_checkpoint(tmp_path / "c", build()[0]) == "old"


def save_without_threads(folder):
    state = build()
    late = mock.Mock(Event=threading.Event)
    late.Thread().start.side_effect = RuntimeError("can't create new thread at interpreter shutdown")
    with mock.patch.object(heartbeat, "threading", late) if rank() else nullcontext():
        fd.save_checkpoint(folder, *state)
    assert_holds(folder, snapshot(*state))


def test_a_rank_that_can_start_no_thread_still_saves(ranks, tmp_path):
    ranks.run(2, save_without_threads, folder=tmp_path)
