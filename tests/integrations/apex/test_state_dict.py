"""State dicts in version 2 of Apex's format."""

import io

import pytest
import torch

import fp8_distopt as fd
from tests import oracle
from tests.integrations.apex.twins import EXACT, Twins, build
from tests.models import Zoo, mlp, train

pytestmark = pytest.mark.filterwarnings("ignore:The buckets")


def as_bytes(state):
    torch.save(state, stream := io.BytesIO())
    return stream.getvalue()


def from_bytes(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def as_apex_would_save(twins):
    saved = twins.reference.state_dict()
    masters = [master for group in twins.reference.param_groups for master in group["params"]]
    state = {
        index: {"param": masters[index].detach(), "exp_avg": own["exp_avg"], "exp_avg_sq": own["exp_avg_sq"]}
        for index, own in saved["state"].items()
    }
    keys = ("lr", "betas", "eps", "weight_decay", "params")
    groups = [
        {key: group[key] for key in keys} | {"bias_correction": True} for group in saved["param_groups"]
    ]
    return {"state": {"step": int(saved["state"][0]["step"]), **state}, "param_groups": groups, "format": 2}


def write_and_read():
    twins = Twins().train(2)
    expected, saved = as_apex_would_save(twins), twins.optimizer.state_dict()
    torch.testing.assert_close(saved, expected, **EXACT)
    assert type(saved["state"]["step"]) is int

    twins.model = mlp(depth=2, seed=5)
    twins.params, twins.optimizer = list(twins.model.parameters()), build(twins.model, lr=9.0, eps=1.0)
    twins.optimizer.load_state_dict(from_bytes(as_bytes(expected)))
    twins.train(2).compare()


def test_state_dict_matches_apexs_format(ranks):
    ranks.run(2, write_and_read)


def zoo(seed, **options):
    model = fd.convert_to_fp8(Zoo(seed), recipe="delayed")
    return model, build(model, param_sync_dtype=torch.int64, **options)


def save_zoo(**options):
    model, optimizer = zoo(0, **options)
    train(model, optimizer, 3)
    saved = optimizer.state_dict()
    assert len(saved["state"]) == 1 + len(list(model.parameters()))
    assert all(
        t.is_contiguous() for key, own in saved["state"].items() if key != "step" for t in own.values()
    )
    return as_bytes([model.state_dict(), saved, oracle.snapshot(model, optimizer)])


def load_zoo(data, **options):
    weights, saved, expected = from_bytes(data)
    model, optimizer = zoo(1, bucket_cap_mb=0.01, **options)
    model.load_state_dict(weights)
    optimizer.load_state_dict(saved)
    oracle.assert_same_snapshots(oracle.snapshot(model, optimizer), expected)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}], ids=["fp32", "bf16"])
def test_state_dict_loads_at_any_world_size(ranks, options):
    data = ranks.run(2, save_zoo, **options)[1]
    load_zoo(data, **options)
    ranks.run(2, load_zoo, data=save_zoo(**options), **options)


def test_sharded_checkpoints_work_too(tmp_path):
    models = [mlp(seed=seed) for seed in range(2)]
    optimizers = [build(model, param_sync_dtype=torch.bfloat16) for model in models]
    train(models[0], optimizers[0], 2)
    fd.save_checkpoint(tmp_path / "step", models[0], optimizers[0])
    fd.load_checkpoint(tmp_path / "step", models[1], optimizers[1])
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, 2)
    oracle.assert_same_snapshots(*map(oracle.snapshot, models, optimizers))


def test_frozen_parameters_are_listed_and_get_no_state():
    model = fd.convert_to_fp8(mlp(depth=1))
    model[0].weight.requires_grad_(False)
    optimizer = build(model)
    saved = from_bytes(as_bytes(optimizer.state_dict()))
    oracle.assert_same_bits(saved["state"][0]["param"], model[0].weight.dequantize())
    optimizer.load_state_dict(saved)
    assert optimizer.memory_report()["held"]["frozen_weights"] == 32 * 32


def test_other_formats_are_refused():
    model = mlp(depth=1)
    optimizer = build(model)
    saved = optimizer.state_dict()
    with pytest.raises(fd.ConfigError, match="state_dict_format=2"):
        optimizer.state_dict(state_dict_format=1)
    for state, message in [
        ({"format": 1}, "state_dict_format=2"),
        ({"gathered_states": []}, "state_dict_format=2"),
        ({"state": {"buckets": [], "step": 3}, "param_groups": []}, "state_dict_format=2"),
        (saved | {"format": 3}, "unknown"),
        (torch.optim.AdamW(mlp().parameters()).state_dict(), "not Apex's format 2"),
        ("model.pt", "not Apex's format 2"),
        (saved | {"state": {"step": 1}}, "has no 'param'"),
        (build(mlp(depth=2)).state_dict(), "same groups"),
        (build(mlp(16, depth=1)).state_dict(), "has shape"),
    ]:
        with pytest.raises(fd.ConfigError, match=message):
            optimizer.load_state_dict(state)
    torch.testing.assert_close(optimizer.state_dict(), saved)
