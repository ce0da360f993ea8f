import io
import os
import pickle
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.checkpoint.export import export_tensors
from fp8_distopt.integrations.apex import DistributedFusedAdam
from tests import oracle
from tests.integrations.te import support
from tests.integrations.te.support import RECIPES, Model, build, on_ranks, snapshot, train, values

pytestmark = pytest.mark.integration


def library_version():
    return tuple(map(int, sys.modules["transformer_engine"].__version__.split(".")[:2]))


def trust_extra_state():
    """Newer versions unpickle their amax histories only if asked to."""
    os.environ["NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"] = "1"


@pytest.mark.parametrize("name", RECIPES)
@on_ranks(2)
def test_a_resumed_run_has_the_same_bits(name, tmp_path):
    trust_extra_state()

    def start(seed, **options):
        model = Model(name, seed)
        model.down.weight.requires_grad_(False)
        return model, build(model, **options)

    model, optimizer = start(0)
    train(model, optimizer, range(2))
    fd.save_checkpoint(tmp_path, model, optimizer)
    saved, file = snapshot(model, optimizer), io.BytesIO()
    torch.save([model.state_dict(), optimizer.full_state_dict()], file)
    exported, _ = export_tensors(tmp_path, "fp8")
    for layer in ("up", "down"):
        codes = saved.get(f"{layer}.weight/data", saved.get(f"{layer}.weight/rowwise_data"))
        assert torch.equal(exported[f"{layer}.weight"].view(torch.uint8), codes)
    train(model, optimizer, range(2, 4))
    expected = snapshot(model, optimizer)

    for through_files in (True, False):
        model, optimizer = start(1, bucket_cap_mb=1, shard_size=1 if through_files else 2)
        if through_files:
            fd.load_checkpoint(tmp_path, model, optimizer)
        else:
            weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            model.load_state_dict(weights)
            if name == "mxfp8" and library_version() < (2, 16):
                return  # its own load may quantize the frozen weight again
            optimizer.load_state_dict(state)
        oracle.assert_same_snapshots(snapshot(model, optimizer), saved)
        train(model, optimizer, range(2, 4))
        oracle.assert_same_snapshots(snapshot(model, optimizer), expected)


@on_ranks(2)
def test_a_layers_extra_state_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    class HidesInAStorage:
        def __reduce__(self):
            torch.save(MakesAFolder(), inner := io.BytesIO())
            return torch.storage._load_from_bytes, (inner.getvalue(),)

    trust_extra_state()
    model = Model("delayed")
    optimizer = build(model)
    for payload in (MakesAFolder(), HidesInAStorage()):
        state = torch.frombuffer(bytearray(pickle.dumps(payload)), dtype=torch.uint8)
        with mock.patch.object(model.up, "get_extra_state", return_value=state):
            fd.save_checkpoint(tmp_path / "c", model, optimizer)
        with pytest.raises(fd.CheckpointError, match=r"up._extra_state.*never runs code"):
            fd.load_checkpoint(tmp_path / "c", model, optimizer)
    assert not (tmp_path / "ran").exists()


@on_ranks(2)
def test_state_moves_between_recipes_and_to_our_own_weights():
    model = Model("current")
    optimizer = build(model)
    train(model, optimizer, range(2))
    state, master = optimizer.full_state_dict(), optimizer.full_state(model.up.weight)["master"]

    ours = fd.convert_to_fp8(nn.Sequential(nn.Linear(160, 288), nn.Linear(288, 160), nn.Linear(160, 32)))
    build(ours).load_state_dict(state)
    oracle.assert_is_cast_of(ours[0].weight, master)
    for name in ("delayed", "mxfp8"):
        model = Model(name, seed=1)
        optimizer = build(model)
        optimizer.load_state_dict(state)
        assert torch.equal(optimizer.full_state(model.up.weight)["master"], master)
        support.assert_current(model, optimizer)
        torch.testing.assert_close(values(model.up.weight), master, rtol=0.07, atol=1e-3)


@on_ranks(2)
def test_a_small_factor_on_a_weight_is_not_undone():
    model = Model("current")
    optimizer = build(model)
    train(model, optimizer, range(2))
    master = optimizer.full_state(model.up.weight)["master"]
    with torch.no_grad():
        model.up.weight.mul_(0.98)
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, [2])
    torch.testing.assert_close(optimizer.full_state(model.up.weight)["master"], master * 0.98)


@on_ranks(1)
def test_apexs_state_dict_has_a_plain_copy_of_a_frozen_weight():
    model = Model("current")
    model.up.weight.requires_grad_(False)
    saved = DistributedFusedAdam(model.parameters()).state_dict()["state"][0]["param"]
    assert type(saved) is torch.Tensor and torch.equal(saved, values(model.up.weight))


@on_ranks(1)
def test_a_tensor_that_was_pickled_beside_megatron_loads():
    from fp8_distopt.checkpoint.pickles import sanitize_state

    ours, theirs = b"torch.storage\n_load_from_bytes", b"megatron.core.safe_globals\nsafe_load_from_bytes"
    raw = pickle.dumps(torch.arange(3.0), protocol=3).replace(ours, theirs)
    assert theirs in raw
    state = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
    clean = sanitize_state(Model("delayed", 0), "up._extra_state", state)
    assert pickle.loads(clean.numpy().tobytes()).tolist() == [0, 1, 2]
