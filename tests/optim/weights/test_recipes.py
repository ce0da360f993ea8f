"""Each recipe's weights stay the cast of their masters, whatever cuts their blocks."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_distopt as fd
from tests.models import BACK_ENDS, batch, mlp, train
from tests.optim.rules.test_precision import assert_same_on_all_ranks
from tests.oracle import Oracle, assert_is_cast_of, assert_same_snapshots, expected_scale, rank, snapshot
from tests.tiers import product

RECIPES = ["delayed", "blockwise", "mxfp8"]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def ragged():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 272), nn.Tanh(), nn.Linear(272, 160), nn.Tanh(), nn.Linear(160, 48))


def follow_adamw(recipe, kernels):
    model = ragged()
    oracle = Oracle(model, lr=0.1)
    fd.convert_to_fp8(model, recipe, lambda _, name: name != "4")
    fd.convert_to_fp8(model, recipe, transpose_cache=False)
    optimizer = fd.DistributedAdam(model.parameters(), 0.1, model=model, kernels=kernels)
    first_scale = model[2].weight.scale.clone()
    for step in range(2):
        oracle.observe(model(batch(step)).square().mean()).backward()
        optimizer.step()
        oracle.step()
        oracle.check(optimizer)
    assert not torch.equal(model[2].weight.scale, first_scale)


@pytest.mark.parametrize(
    ("recipe", "kernels"),
    product(RECIPES, BACK_ENDS, slow_if=lambda recipe, kernels: recipe != "delayed" and kernels == "triton"),
)
def test_blocks_may_cross_shards_and_edges(ranks, recipe, kernels):
    ranks.run(3, follow_adamw, recipe=recipe, kernels=kernels)


def write_from_outside(recipe, precision):
    def build(model):
        return fd.DistributedAdam(model.parameters(), 0.0, model=model, precision=precision, kernels="torch")

    def check_casts():
        for layer in model[::2]:
            master = optimizer.full_state(layer.weight)["master"]
            assert (master - layer.weight).abs().max() <= master.abs().max() / 16

    model = fd.convert_to_fp8(ragged(), recipe)
    optimizer = build(model)
    for layer in model[::2]:
        assert_is_cast_of(layer.weight, optimizer.full_state(layer.weight)["master"])
    train(model, optimizer, 1)
    other = {name: torch.randn_like(value) * 40 for name, value in model.state_dict().items()}
    for write in (lambda: model.load_state_dict(other), lambda: model[2].weight.data[:50].mul_(0.013)):
        write()
        check_casts()
        written = copy.deepcopy(model.state_dict())
        train(model, optimizer, 1)
        torch.testing.assert_close(model.state_dict(), written, rtol=0, atol=2e-3)
    torch.testing.assert_close(model[0].weight.dequantize(), other["0.weight"], rtol=1 / 16, atol=0.01)

    masters = [optimizer.full_state(layer.weight)["master"] for layer in model[::2]]
    optimizer = build(model)
    for layer, master in zip(model[::2], masters, strict=True):
        assert torch.equal(optimizer.full_state(layer.weight)["master"], master)
    assert_same_on_all_ranks(snapshot(model, optimizer))


@pytest.mark.parametrize("precision", ["full", "compact"])
@pytest.mark.parametrize("recipe", ["current", *RECIPES])
@pytest.mark.slow
def test_outside_writes_and_a_new_optimizer_keep_the_masters(ranks, recipe, precision):
    ranks.run(3, write_from_outside, recipe=recipe, precision=precision)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_survives_copying_pickling_and_freezing(recipe):
    model, x = fd.convert_to_fp8(ragged(), recipe), batch(0)
    expected, file = model(x), io.BytesIO()
    model[0].requires_grad_(False)
    optimizer = fd.DistributedAdam(model.parameters(), model=model)
    torch.save(model, file)
    file.seek(0)
    for twin in (model, copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(twin(x), expected)
    frozen = model[0].weight.dequantize()
    train(model, optimizer, 2)
    assert torch.equal(model[0].weight.dequantize(), frozen)


def keep_a_history(algorithm, margin):
    layer = fd.convert_to_fp8(
        nn.Linear(32, 32), fd.DelayedScaling(history=3, margin=margin, algorithm=algorithm)
    )
    optimizer, seen = fd.DistributedAdam(layer.parameters(), lr=0), []
    weight_amax = optimizer.full_state(layer.weight)["master"].abs().max().item()
    for step, amax in enumerate([3.0, 100.0, 0.1, 0.2, 0.001, 7.0]):
        own = amax if rank() == step % dist.get_world_size() else amax / 50
        layer(torch.full((2, 32), 1e6)).sum().backward()
        optimizer.zero_grad()
        layer(torch.full((2, 32), 1e6))
        for share in (1, 0.1):
            layer(torch.full((2, 32), own * share)).backward(torch.full((2, 32), own * share / 1000))
        with torch.no_grad():
            layer(torch.full((2, 32), 1e6))
        optimizer.step()
        seen.append(amax)
        top = max(seen[-3:]) if algorithm == "max" else amax
        expected = [(weight_amax, E4M3), (top * 2**margin, E4M3), (top * 2**margin / 1000, E5M2)]
        assert layer.weight.delayed_scales.tolist() == [expected_scale(*pair) for pair in expected]
        assert_is_cast_of(layer.weight, optimizer.full_state(layer.weight)["master"])

    limit, spike = 448 * layer.weight.delayed_scales[1].item(), torch.eye(32) * 1e5
    torch.testing.assert_close(layer(spike), layer.weight.t() * limit + layer.bias)
    del optimizer
    assert layer(spike).abs().max() > 1e4


@pytest.mark.parametrize(("algorithm", "margin"), [("max", 0), ("most_recent", 2)])
def test_delayed_scales_follow_the_history_of_all_ranks(ranks, algorithm, margin):
    ranks.run(2, keep_a_history, algorithm=algorithm, margin=margin)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_a_forward_does_not_move_delayed_scales(reentrant):
    results = []
    for run in (lambda model, x: model(x), lambda model, x: checkpoint(model, x, use_reentrant=reentrant)):
        model = fd.convert_to_fp8(mlp(), fd.DelayedScaling(algorithm="most_recent"))
        optimizer = fd.DistributedAdam(model.parameters(), 0.01)
        for step in range(4):
            run(model, (batch(step) * 3**step).requires_grad_()).square().mean().backward()
            optimizer.step()
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)


def test_decaying_a_weight_from_outside_keeps_an_int16_masters_low_bits():
    layer = fd.convert_to_fp8(nn.Linear(256, 256, bias=False))
    optimizer = fd.DistributedAdam(layer.parameters(), precision="compact")
    before = optimizer.full_state(layer.weight)["master"]
    layer.weight.data.mul_(0.9999)
    after = optimizer.full_state(layer.weight)["master"]
    assert (after - before * 0.9999).abs().max() < 1e-5
    assert_is_cast_of(layer.weight, after)
