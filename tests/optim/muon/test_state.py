"""Muon's state in checkpoints and state dicts, and to and from torch's own optimizers."""

import copy
from collections import UserList

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import fp8_distopt as fd
from tests.optim.muon.oracle import SETTINGS, MuonOracle, Network, build, exactly, train, train_beside
from tests.optim.state.test_dcp import App
from tests.optim.state.test_state_dicts import through_a_file
from tests.oracle import assert_same_bits, assert_same_snapshots, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:The pool")
TRIPLES = [(3.4, -4.7, 2.0), (2.0, -1.5, 0.5)]


def save(way, folder, model, optimizer):
    if way == "checkpoint":
        return fd.save_checkpoint(folder, model, optimizer)
    return dcp.save({"app": App(model, optimizer)}, checkpoint_id=folder)


def load(way, folder, model, optimizer):
    if way == "checkpoint":
        return fd.load_checkpoint(folder, model, optimizer)
    return dcp.load({"app": App(model, optimizer)}, checkpoint_id=folder)


def save_and_go_on(way, folder, **options):
    model, optimizer = build("delayed", ns_coefficients=TRIPLES, ns_steps=2, momentum=0.9, **options)
    train(model, optimizer, 2)
    save(way, folder, model, optimizer)
    saved = snapshot(model, optimizer)
    train(model, optimizer, 2, first=2)
    return saved, snapshot(model, optimizer)


def resume(way, folder, **options):
    model, optimizer = build("delayed", seed=1, **options)
    load(way, folder, model, optimizer)
    loaded = snapshot(model, optimizer)
    train(model, optimizer, 2, first=2)
    return loaded, snapshot(model, optimizer)


@pytest.mark.parametrize(("way", "precision"), [("checkpoint", "compact"), ("dcp", "full")])
def test_it_resumes_bit_for_bit_and_reshards(ranks, tmp_path, way, precision):
    options = {"way": way, "folder": tmp_path / "saved", "precision": precision}
    saved, final = ranks.run(2, save_and_go_on, **options)[0]
    assert saved["layers.0.weight/momentum_buffer"].any() and saved["lm_head.weight/exp_avg"].any()
    assert_same_snapshots(ranks.run(2, resume, **options)[0][1], final)
    for size in (1, 3):
        assert_same_snapshots(ranks.run(size, resume, shard_grads=True, **options)[0][0], saved)


def through_state_dicts():
    model, optimizer = build("delayed")
    train(model, optimizer, 2)
    by_algorithm = {name: optimizer.full_state_dict(algorithm=name) for name in ("muon", "adamw")}
    for saved in (optimizer.state_dict(), optimizer.full_state_dict(), by_algorithm):
        other = build("delayed", seed=1, bucket_cap_mb=100)
        other[1].load_state_dict(through_a_file(saved))
        assert_same_snapshots(snapshot(*other), snapshot(model, optimizer))


def test_each_kind_of_state_dict_restores_everything(ranks):
    ranks.run(3, through_state_dicts)


def to_torch_and_back():
    oracle = MuonOracle(model := Network(), exact=True, momentum=0.8)
    _, optimizer = build(model=model, momentum=0.8, ns_dtype=torch.float32)
    train_beside([oracle], model, optimizer, 2)
    pair = {"muon": oracle.optimizer.muon, "adamw": oracle.optimizer.adamw}
    for name, theirs in pair.items():
        theirs.state.clear()
        theirs.load_state_dict(optimizer.full_state_dict(algorithm=name))
    train_beside([oracle], model, optimizer, 2, first=2)
    oracle.check_distances(optimizer)

    # The masters in torch's state are two steps old by now.
    _, optimizer = build(model=model, ns_dtype=torch.float32)
    optimizer.load_state_dict({name: theirs.state_dict() for name, theirs in pair.items()})
    train_beside([oracle], model, optimizer, 2, first=4)
    oracle.check_distances(optimizer)


def test_state_moves_to_torchs_two_optimizers_and_back(ranks):
    ranks.run(2, to_torch_and_back)


def step(model, optimizer):
    model(torch.eye(16, dtype=model[0].weight.dtype)).square().sum().backward()
    with exactly():
        optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("way", ["state_dict", "dcp"])
def test_a_run_of_torchs_muon_continues(tmp_path, way):
    model = nn.Sequential(nn.Linear(16, 9, bias=False), nn.Linear(9, 20, bias=False))
    theirs = torch.optim.Muon(model.parameters(), **SETTINGS, adjust_lr_fn="match_rms_adamw")
    step(model, theirs)
    ours = fd.DistributedMuon((twin := copy.deepcopy(model)).parameters(), ns_dtype=torch.float32)
    if way == "dcp":
        dcp.save(get_optimizer_state_dict(model, theirs), checkpoint_id=tmp_path)
        dcp.load(loaded := get_optimizer_state_dict(twin, ours), checkpoint_id=tmp_path)
        set_optimizer_state_dict(twin, ours, loaded)
    else:
        ours.load_state_dict(theirs.state_dict())
    step(model, theirs), step(twin, ours)
    torch.testing.assert_close(list(twin.parameters()), list(model.parameters()), rtol=0, atol=1e-5)


@pytest.mark.parametrize("way", ["state_dict", "dcp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_master_that_torchs_muon_has_carried_along_is_ignored(tmp_path, dtype, way):
    model = nn.Sequential(nn.Linear(16, 9, bias=False)).to(dtype)
    ours = fd.DistributedMuon((twin := copy.deepcopy(model)).parameters(), kernels="torch")
    theirs = torch.optim.Muon(model.parameters())
    theirs.load_state_dict(ours.state_dict())
    step(model, theirs)
    if way == "dcp":
        save(way, tmp_path, model, theirs)
        load(way, tmp_path, twin, ours)
    else:
        twin.load_state_dict(model.state_dict())
        ours.load_state_dict(theirs.state_dict())
    assert_same_bits(twin[0].weight, model[0].weight)


def test_settings_in_other_classes_of_list_are_saved_as_plain_values(tmp_path):
    model = nn.Linear(4, 4, bias=False)
    group = {"params": model.parameters(), "split": UserList([3, 1])}
    for triples in (np.array(TRIPLES), UserList(map(UserList, TRIPLES))):
        optimizer = fd.DistributedMuon([group], kernels="torch")
        optimizer.param_groups[0].update(ns_coefficients=triples, ns_steps=2)
        fd.save_checkpoint(tmp_path / "saved", model, optimizer)
        (saved,) = through_a_file(optimizer.full_state_dict())["param_groups"]
        assert (saved["split"], saved["ns_coefficients"]) == ((3, 1), tuple(TRIPLES))


def test_the_wrong_state_is_refused_and_changes_nothing(tmp_path):
    adam = fd.DistributedAdam((other := Network(1)).parameters(), kernels="torch")
    fd.save_checkpoint(tmp_path / "adam", other, adam)
    model, optimizer = build()
    before, muon = snapshot(model, optimizer), optimizer.full_state_dict(algorithm="muon")
    with pytest.raises(fd.CheckpointError, match="no 'momentum_buffer'"):
        fd.load_checkpoint(tmp_path / "adam", model, optimizer)
    for saved, message in [
        ({"muon": muon}, "no optimizer's state dict under 'adamw'"),
        ({"muon": muon, "adamw": {"state": {}, "param_groups": []}}, "has 0 group"),
        ({"muon": muon, "adamw": muon}, "saved groups have"),
    ]:
        with pytest.raises(fd.ConfigError, match=message):
            optimizer.load_state_dict(saved)
    assert_same_snapshots(snapshot(model, optimizer), before)
