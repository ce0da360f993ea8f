"""Background saves, and what a program can do while one runs."""

import datetime
import gc
import multiprocessing
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from fp8_distopt.checkpoint import save
from fp8_distopt.runtime import devices
from tests import warm
from tests.models import batch, build, train
from tests.oracle import assert_same_snapshots, rank, snapshot
from tests.pretrain.runs import run_python
from tests.replay import graphs_on


@contextmanager
def blocked_save(folder, model, optimizer, holds=True):
    """Start a background save that writes its data only after the block exits."""
    reached, released, write = threading.Event(), threading.Event(), save.write_pieces

    def write_later(*arguments):
        reached.set()
        assert not holds or released.wait(120)
        return write(*arguments)

    with mock.patch.object(save, "write_pieces", write_later):
        pending = fd.save_checkpoint(folder, model, optimizer, background=True)
        del optimizer
        assert reached.wait(120)
        try:
            yield
        finally:
            released.set()
        pending.wait()


def assert_holds(folder, expected):
    loaded = build(seed=1)
    fd.load_checkpoint(folder, *loaded)
    assert_same_snapshots(snapshot(*loaded), expected)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_worker_forked_during_a_save_does_not_keep_the_lock(tmp_path):
    model, optimizer = build()
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(120,))
    with blocked_save(tmp_path, model, optimizer):
        worker.start()
    try:
        train(model, optimizer, 1)
        fd.save_checkpoint(tmp_path, model, optimizer)
    finally:
        worker.kill()
        worker.join()
    assert_holds(tmp_path, snapshot(model, optimizer))


def test_program_can_write_into_the_directory_during_a_save(tmp_path):
    model, optimizer = build()
    folder = tmp_path / "step-1"
    with blocked_save(folder, model, optimizer):
        folder.mkdir()
        (folder / "tokenizer.json").write_text("{}")
    assert_holds(folder, snapshot(model, optimizer))
    assert (folder / "tokenizer.json").exists() and list(tmp_path.iterdir()) == [folder]


def fail_in_the_background(folder, then):
    state = build(recipe=None)
    with mock.patch.object(save, "write_pieces", side_effect=OSError("the disk is full")):
        pending = fd.save_checkpoint(folder / "a", *state, background=True)
        while not pending.done():
            time.sleep(0.01)
    if then == "wait":
        with pytest.raises(fd.CheckpointError, match="the disk is full"):
            pending.wait()
    elif then.startswith("save"):
        fd.save_checkpoint(folder / then[-1], *state)
    (folder / "ended").touch()


@pytest.mark.parametrize(("then", "status"), [("nothing", 1), ("wait", 0), ("save a", 0), ("save b", 1)])
def test_a_failure_that_the_program_never_sees_fails_its_worker_process(tmp_path, then, status):
    process = warm.start(fail_in_the_background, tmp_path, then)
    process.join(120)
    assert process.exitcode == status and (tmp_path / "ended").exists()


def test_a_failure_after_the_script_has_ended_sets_the_status_and_skips_no_cleanup(tmp_path):
    script = (
        "import atexit, sys, threading\n"
        "from fp8_distopt.checkpoint.background import PendingSave\n"
        "atexit.register(print, 'cleaned up')\n"
        "log = open(sys.argv[1], 'w'); log.write('never closed')\n"
        "def write(): threading.main_thread().join(); raise OSError('the disk is full')\n"
        "PendingSave(write)"
    )
    result = run_python("-c", script, str(tmp_path / "log"))
    assert (result.returncode, result.stdout) == (1, "cleaned up\n")
    assert "status 1, because a background save failed. the disk is full" in result.stderr
    assert (tmp_path / "log").read_text() == "never closed"


def outlast_the_timeout_and_the_optimizer(folder):
    timeout = datetime.timedelta(seconds=4)
    dist.barrier()
    model, optimizer = build(process_group=dist.new_group(timeout=timeout))
    expected = snapshot(model, optimizer)
    with blocked_save(folder, model, optimizer, holds=rank() == 1):
        time.sleep(timeout.seconds + 0.5)
        train(model, optimizer, 1)
        del optimizer
        gc.collect()
    assert_holds(folder, expected)


def test_a_disk_slower_than_the_timeout_stops_neither_training_nor_the_save(ranks, tmp_path):
    ranks.run(2, outlast_the_timeout_and_the_optimizer, folder=tmp_path)


def replay_across_a_load(folder, device="cpu", **options):
    def iteration():
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.wait_for_params()

    def make(seed):
        return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 7)).to(device)

    model, optimizer = build(make, "delayed", precision="compact", transport="native", **options)
    x = batch(0).to(device)
    with graphs_on(x.device):
        devices.warm_up(iteration, x.device)
        replay, _ = devices.capture(iteration, x.device)
        replay()
        pending = fd.save_checkpoint(folder, model, optimizer, background=True)
        replay()
        expected = snapshot(model, optimizer)
        optimizer.param_groups[0]["lr"] = 1.0
        replay()
        pending.wait()
        fd.load_checkpoint(folder, model, optimizer)
        replay()
    assert_same_snapshots(snapshot(model, optimizer), expected)
    assert expected["0.weight/step"] == 3


def test_captured_iteration_replays_from_a_loaded_checkpoint(ranks, tmp_path):
    ranks.run(2, replay_across_a_load, folder=tmp_path)
