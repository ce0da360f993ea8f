"""Checkpoint failures: corrupted files, mismatched models, full disks and killed processes."""

import hashlib
import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from fp8_distopt.checkpoint import folder as folders
from tests.models import Zoo, build, loss_of, mlp, train
from tests.oracle import assert_same_snapshots, rank, snapshot

MANIFEST = "fp8_distopt.json"


def data_file(folder, number):
    (path,) = folder.glob(f"rank-{number}.*.bin")
    return path


def data_bytes(folder):
    """Return the size of each data file without its index."""
    return [position for position, _ in json.loads((folder / MANIFEST).read_text())["content"]["indexes"]]


def flip(path, position, bit=0):
    raw = bytearray(path.read_bytes())
    raw[position] ^= 1 << bit
    path.write_bytes(raw)


def edit_manifest(folder, edit):
    """Edit the manifest, and update its checksum to match."""
    document = json.loads((folder / MANIFEST).read_text())
    edit(document["content"])
    document["sha256"] = hashlib.sha256(
        json.dumps(document["content"], separators=(",", ":")).encode()
    ).hexdigest()
    (folder / MANIFEST).write_text(json.dumps(document))


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


DAMAGE = [
    (lambda f: os.truncate(data_file(f, 1), 100), r"rank-1.*is truncated"),
    (lambda f: flip(data_file(f, 1), data_bytes(f)[1] - 1), r"rank-1.*checksum of '.*' does not match"),
    (lambda f: flip(data_file(f, 1), -1), r"rank-1.*checksum of its index does not match"),
    (lambda f: data_file(f, 0).unlink(), r"rank-0.*is missing"),
    (lambda f: flip(data_file(f, 0), 0), r"rank-0.*checksum"),
    (lambda f: data_file(f, 1).unlink(), r"rank-1.*is missing"),
    (lambda f: os.truncate(f / MANIFEST, 500), r"json' is truncated"),
    (lambda f: replace_text(f / MANIFEST, '"step":2', '"step":3'), r"json' is damaged.*checksum"),
    (lambda f: (f / MANIFEST).unlink(), r"json' is missing"),
    (lambda f: replace_text(f / MANIFEST, '"format":2', '"format":4'), r"format 4.*newer.*Upgrade"),
    (
        lambda f: edit_manifest(f, lambda c: c["arrays"]["0.weight/exp_avg"][2].pop()),
        r"part of '0.weight.*is missing",
    ),
    (lambda f: edit_manifest(f, lambda c: c["writers"].reverse()), r"is damaged: it lacks part of"),
    (lambda f: edit_manifest(f, lambda c: c.update(writers=[0, 2])), r"lists of ranks do not agree"),
    (lambda f: edit_manifest(f, lambda c: c.update(token="/../other")), r"not a valid data file name"),
    (shutil.rmtree, r"does not exist"),
]


def load_damaged(folder):
    saved, (model, optimizer) = build(seed=1), build()
    train(*saved, 2)
    train(model, optimizer, 1)
    before = snapshot(model, optimizer)
    for damage, message in DAMAGE:
        fd.save_checkpoint(folder, *saved)
        if rank() == 0:
            damage(folder)
        dist.barrier()
        with pytest.raises(fd.CheckpointError, match=message):
            fd.load_checkpoint(folder, model, optimizer)
        assert_same_snapshots(snapshot(model, optimizer), before)
    train(model, optimizer, 1)


def test_corruption_raises_on_every_rank_and_changes_nothing(ranks, tmp_path):
    ranks.run(2, load_damaged, folder=tmp_path / "c")


def test_no_flipped_bit_gives_a_wrong_state(tmp_path):
    model, optimizer = build(Zoo, "delayed", precision="compact")
    train(model, optimizer, 1)
    fd.save_checkpoint(tmp_path, model, optimizer, {"step": 1})
    for path in tmp_path.iterdir():
        size = path.stat().st_size
        for position in [*range(0, size, size // 20), size - 1]:
            flip(path, position, position % 5)
            with pytest.raises(fd.CheckpointError):
                fd.load_checkpoint(tmp_path, model, optimizer)
            flip(path, position, position % 5)
    assert fd.load_checkpoint(tmp_path, model, optimizer) == {"step": 1}


def test_a_flip_is_found_in_any_block_of_a_large_tensor(tmp_path):
    model = nn.ParameterList([torch.randn(700_001)])
    optimizer, values = fd.DistributedAdam(model.parameters()), model[0].clone()
    fd.save_checkpoint(tmp_path, model, optimizer)
    model[0].data.zero_()
    for position in (2**20 - 1, 2**20, 4 * 700_001 - 1):
        flip(data_file(tmp_path, 0), position)
        with pytest.raises(fd.DamagedCheckpointError, match="checksum"):
            fd.load_checkpoint(tmp_path, model, optimizer)
        assert not model[0].any()
        flip(data_file(tmp_path, 0), position)
    fd.load_checkpoint(tmp_path, model, optimizer)
    assert torch.equal(model[0], values)


def tied():
    model = mlp()
    model[2].weight = model[0].weight
    return model


def load_other_models(folder):
    fd.save_checkpoint(folder / "c", *build())
    for model, message in [
        (mlp(width=48), r"another model: its '0.weight' has shape \(32, 32\), not \(48, 48\)"),
        (mlp(depth=4), r"another model: it lacks '8.weight' and 3 more"),
        (mlp()[:-1], r"another model: it also has '7.weight'"),
        (tied(), r"another model: its '0.weight' is not tied"),
    ]:
        optimizer = fd.DistributedAdam(model.parameters())
        before = snapshot(model, optimizer)
        with pytest.raises(fd.CheckpointError, match=message):
            fd.load_checkpoint(folder / "c", model, optimizer)
        assert_same_snapshots(snapshot(model, optimizer), before)
    model = mlp()
    with pytest.raises(fd.CheckpointError, match=r"'0.weight' is in the saved optimizer"):
        fd.load_checkpoint(folder / "c", model, fd.DistributedAdam(model[1:].parameters()))
    with pytest.raises(fd.CheckpointError, match=r"not a checkpoint. Name one in it, such as '.*c'"):
        fd.load_checkpoint(folder, *build())


def test_checkpoint_of_another_model_is_rejected(ranks, tmp_path):
    ranks.run(2, load_other_models, folder=tmp_path)


@contextmanager
def disk_full_at(nbytes):
    """Simulate a full disk by limiting the size of every file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def fill_the_disk(folder):
    def small(seed):  # so that the manifest is the largest file
        return nn.ParameterList(torch.zeros(1) for _ in range(30))

    for make, full_rank, room in ((mlp, 1, 1000), (mlp, 0, 1000), (small, 0, 2000)):
        model, optimizer = build(make, None)
        fd.save_checkpoint(folder / "old", model, optimizer, "kept")
        files = sorted(folder.rglob("*"))
        with disk_full_at(room if rank() == full_rank else 2**30):
            for name in ("old", "new"):
                with pytest.raises(fd.CheckpointError, match="File too large"):
                    fd.save_checkpoint(folder / name, model, optimizer, "lost")
            with pytest.raises(fd.CheckpointError, match="File too large"):
                fd.save_checkpoint(folder / "old", model, optimizer, background=True).wait()
            fd.save_checkpoint(folder / "old", model, optimizer, background=True)
            with pytest.raises(fd.CheckpointError, match=r"earlier background save failed.*File too large"):
                fd.save_checkpoint(folder / "old", model, optimizer, background=True)
        assert fd.load_checkpoint(folder / "old", model, optimizer) == "kept"
        assert sorted(folder.rglob("*")) == files


def test_full_disk_raises_and_keeps_the_old_checkpoint(ranks, tmp_path):
    ranks.run(2, fill_the_disk, folder=tmp_path)


def save_and_die_at(moment, folder, state, extra):
    """Save in a child that is killed at its `moment`th file system call. Return False if it finished."""
    if (child := os.fork()) == 0:
        calls = itertools.count()

        def count(_frame, event, function):
            touches = event.startswith("c_") and (
                function.__module__ in ("posix", "io", "_io") or function.__name__ in ("write", "flush")
            )
            if touches and function.__name__ not in ("fspath", "stat", "lstat") and next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.setprofile(count)
            fd.save_checkpoint(folder, *state, extra)
            sys.setprofile(None)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def kill_at_every_moment(parent):
    def make(value):
        model = nn.ParameterList([torch.full((3,), value)])
        return model, fd.DistributedAdam(model.parameters(), kernels="torch")

    old, new, probe, folder = make(1.0), make(2.0), make(0.0), parent / "c"
    fd.save_checkpoint(folder, *old, 1)
    for replaces in (True, False):
        found = []
        for moment in itertools.count():
            fd.save_checkpoint(folder, *old, 1)
            assert [path.name for path in parent.iterdir()] == ["c"] and len(list(folder.iterdir())) == 2
            if not replaces:
                folders.remove(folder)
            killed = save_and_die_at(moment, folder, new, 2)
            found.append(fd.load_checkpoint(folder, *probe) if folder.exists() else 0)
            assert not found[-1] or probe[0][0].tolist() == [found[-1]] * 3
            if not killed:
                break
        assert found == sorted(found) and set(found[:-1]) == {int(replaces), 2} and len(found) > 30


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(ranks, tmp_path):
    ranks.run(1, kill_at_every_moment, parent=tmp_path)


def test_background_save_finishes_before_interpreter_exit(tmp_path):
    script = (
        "import sys, fp8_distopt as fd; from tests.models import build\n"
        "fd.save_checkpoint(sys.argv[1], *build(recipe=None), 'whole', background=True)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "c"], check=True, cwd=Path(__file__).parents[2])
    assert fd.load_checkpoint(tmp_path / "c", *build(recipe=None)) == "whole"


def test_other_files_in_the_directory_are_untouched(tmp_path):
    (tmp_path / "rank-0.bin").write_text("mine")
    for _ in range(2):
        fd.save_checkpoint(tmp_path, *build())
    assert (tmp_path / "rank-0.bin").read_text() == "mine"
    with pytest.raises(fd.CheckpointError, match="is a file"):
        fd.save_checkpoint(tmp_path / "rank-0.bin", *build())


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_unpickles_nothing(tmp_path):
    folder, marker, state = tmp_path / "c", tmp_path / "ran", build()
    fd.save_checkpoint(folder, *state, {"rng": torch.get_rng_state()})
    (folder / ".metadata").write_bytes(pickle.dumps(Touch(marker)))  # what stock DCP would unpickle
    with (
        mock.patch.multiple(pickle, load=None, loads=None, Unpickler=None),
        mock.patch.object(torch, "load", None),
    ):
        fd.load_checkpoint(folder, *state)
    for path in (data_file(folder, 0), folder / MANIFEST):
        path.write_bytes(pickle.dumps(Touch(marker)).ljust(path.stat().st_size))
        with pytest.raises(fd.DamagedCheckpointError):
            fd.load_checkpoint(folder, *state)
    assert not marker.exists()


def disagree(folder):
    model, optimizer = build()
    with pytest.raises(fd.CheckpointError, match="Give every rank the same path"):
        fd.save_checkpoint(folder / f"rank{rank()}", model, optimizer)
    with pytest.raises(fd.ConfigError, match="cannot be saved"):
        fd.save_checkpoint(folder / "c", model, optimizer, object() if rank() else None)
    assert not list(folder.iterdir())

    with pytest.raises(fd.RankMismatchError, match=r"save_checkpoint\(\), while others called step\(\)"):
        if rank() == 0:
            fd.save_checkpoint(folder / "c", model, optimizer)
        loss_of(model, 0).backward()
        optimizer.step()
    optimizer.zero_grad()
    train(model, optimizer, 1)

    for name in "01":
        fd.save_checkpoint(folder / name, model, optimizer)
    with pytest.raises(fd.CheckpointError, match="Give every rank the same checkpoint"):
        fd.load_checkpoint(folder / str(rank()), model, optimizer)

    alone = build(process_group=[dist.new_group([number]) for number in range(2)][rank()])
    if rank() == 0:
        fd.save_checkpoint(folder / "stage", *alone)
    dist.barrier()
    if rank() == 1:
        with pytest.raises(fd.CheckpointError, match="each process group a folder of its own"):
            fd.save_checkpoint(folder / "stage", *alone)


def test_ranks_that_disagree_all_get_an_error(ranks, tmp_path):
    ranks.run(2, disagree, folder=tmp_path)


def test_two_saves_at_once_do_not_mix(tmp_path):
    other = folders.SaveTransaction(tmp_path / "c", [0, 1])
    with pytest.raises(fd.CheckpointError, match="Another save is writing"):
        fd.save_checkpoint(tmp_path / "c", *build())
    other.close()


def test_corruption_during_the_load_invalidates_the_optimizer(tmp_path):
    model, optimizer = build(Zoo)
    fd.save_checkpoint(tmp_path, model, optimizer)
    with (
        mock.patch(
            "fp8_distopt.checkpoint.reader.CheckpointReader.verify",
            lambda *_: flip(data_file(tmp_path, 0), 0),
        ),
        pytest.raises(fd.DamagedCheckpointError),
    ):
        fd.load_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(fd.UsageError, match="only partly written"):
        optimizer.step()


def test_a_damaged_checkpoint_gives_no_state_to_a_frozen_parameter(tmp_path):
    fd.save_checkpoint(tmp_path, *build())
    raw = bytearray(data_file(tmp_path, 0).read_bytes())
    raw[100] ^= 1
    data_file(tmp_path, 0).write_bytes(raw)
    model = fd.convert_to_fp8(mlp())
    model[0].requires_grad_(False)
    optimizer = fd.DistributedAdam(model.parameters(), kernels="torch")
    before = optimizer.memory_report()
    with pytest.raises(fd.DamagedCheckpointError):
        fd.load_checkpoint(tmp_path, model, optimizer)
    assert optimizer.memory_report() == before


def test_a_save_deletes_nothing_through_a_link(tmp_path):
    state = build()
    fd.save_checkpoint(tmp_path / "c", *state, "old")
    (kept := tmp_path / "elsewhere" / "kept").parent.mkdir()
    kept.touch()
    (tmp_path / "c" / folders._TICKETS).symlink_to(kept.parent)
    fd.save_checkpoint(tmp_path / "c", *state, "new")
    assert kept.exists() and fd.load_checkpoint(tmp_path / "c", *state) == "new"
