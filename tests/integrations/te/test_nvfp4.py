"""NVFP4 weights, against Transformer Engine's reference quantizer and AdamW."""

import importlib
import io
import math

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.checkpoint.export import export_tensors
from fp8_distopt.integrations.apex import DistributedFusedAdam
from tests import oracle, replay
from tests.integrations.te import stand_in, support
from tests.integrations.te.layer_kernels.nvfp4 import reference_parts
from tests.integrations.te.support import Model, build, on_ranks, snapshot, train, values
from tests.optim.weights.test_overlap import LazyTransport
from tests.tiers import slow_among

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(
        not any(stand_in.WHEEL.glob("*/pytorch/custom_recipes/*nvfp4.py")), reason="this release has no NVFP4"
    ),
]
BLOCKS = ["nvfp4", "nvfp4 1x16"]


def assert_is_cast_of(weight, master):
    """Compare every byte of both copies."""
    for key, expected in reference_parts(master, weight._quantizer.with_2d_quantization).items():
        actual = getattr(weight, f"_{key}")
        assert torch.equal(actual[tuple(map(slice, expected.shape))], expected), key


def assert_current(model, optimizer):
    for weight in model.quantized:
        assert_is_cast_of(weight, optimizer.full_state(weight)["master"])


def addresses(model):
    return [part.data_ptr() for weight in model.quantized for part in support.buffers(weight).values()]


def follow_adamw(name, device="cpu", dtype=torch.float32, **options):
    model = Model(name, dtype=dtype, device=device)
    judge = support.oracle_for(model, max_grad_norm=0.05)
    optimizer = build(model, max_grad_norm=0.05, **options)
    before = addresses(model)
    for step in range(3):
        support.assert_follows(judge, optimizer.full_state)
        assert_current(model, optimizer)
        model(step).backward()
        optimizer.step()
        judge.step()
    assert addresses(model) == before
    optimizer.check_replicas()
    return model, optimizer


@pytest.mark.parametrize("name", BLOCKS)
@on_ranks(3)
def test_weights_are_the_reference_cast_of_masters_that_follow_adamw(name):
    """Three shards cut through rows and blocks."""
    follow_adamw(name, transport=LazyTransport())
    follow_adamw(name, dtype=torch.bfloat16, bucket_cap_mb=1, shard_grads=True)
    follow_adamw(name, shard_size=1)


def awkward_matrices():
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(48, 80, generator=generator)
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2).repeat(48, 5) * normal.sign() * 448
    spread = normal * torch.logspace(0, -12, 48)[:, None] * (torch.arange(80) >= 16)
    return [ties, spread, normal * 1e-36, normal * 1e30, torch.zeros(48, 80)]


@pytest.mark.parametrize("name", BLOCKS)
@on_ranks(2)
def test_ties_zero_blocks_and_extreme_sizes_are_cast_as_the_reference_does(name):
    quantizer, matrices = Model(name).up.weight._quantizer, awkward_matrices()
    weights = [nn.Parameter(quantizer(matrix)) for matrix in matrices]
    for weight, matrix in zip(weights, matrices, strict=True):
        weight.get_high_precision_init_val = lambda matrix=matrix: matrix
        weight.clear_high_precision_init_val = lambda: None
    optimizer = fd.DistributedAdam(weights, lr=0.0, precision="compact")
    optimizer.step()
    for weight, matrix in zip(weights, matrices, strict=True):
        assert torch.equal(optimizer.full_state(weight)["master"], matrix)
        assert_is_cast_of(weight, matrix)


@pytest.mark.parametrize("name", slow_among(BLOCKS, "nvfp4 1x16"))
@on_ranks(2)
def test_a_resumed_run_has_the_same_bits(name, tmp_path):
    def start(seed, **options):
        model = Model(name, seed)
        model.down.weight.requires_grad_(False)
        return model, build(model, **options)

    model, optimizer = start(0)
    train(model, optimizer, range(2))
    fd.save_checkpoint(tmp_path, model, optimizer)
    saved, file = snapshot(model, optimizer), io.BytesIO()
    torch.save([model.state_dict(), optimizer.full_state_dict()], file)
    assert torch.equal(export_tensors(tmp_path, "fp32")[0]["up.weight"], saved["up.weight/master"])
    train(model, optimizer, range(2, 4))
    expected = snapshot(model, optimizer)

    for through_files in (True, False):
        # A checkpoint holds no second quantization of a frozen weight, so that must be there already.
        seed = int(name == "nvfp4" or not through_files)
        model, optimizer = start(seed, bucket_cap_mb=1, shard_size=1 if through_files else 2)
        if through_files:
            fd.load_checkpoint(tmp_path, model, optimizer)
        else:
            weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        oracle.assert_same_snapshots(snapshot(model, optimizer), saved)
        train(model, optimizer, range(2, 4))
        oracle.assert_same_snapshots(snapshot(model, optimizer), expected)

    alone = Model(name, seed=2)
    fd.load_checkpoint(tmp_path, alone)
    assert_is_cast_of(alone.up.weight, saved["up.weight/master"])
    assert torch.equal(values(alone.down.weight), values(model.down.weight))
    other = Model("mxfp8")
    fd.load_checkpoint(tmp_path, other, others_optimizer := build(other))
    assert torch.equal(others_optimizer.full_state(other.up.weight)["master"], saved["up.weight/master"])


@on_ranks(2)
def test_writes_reach_the_masters_and_leave_the_others_exact():
    model = Model("nvfp4")
    optimizer = build(model, lr=0.0)
    up, down = model.quantized
    master = optimizer.full_state(up)["master"]
    with torch.no_grad():
        up._rowwise_data[5, :8] = 0
        down.data = down._quantizer(torch.randn(160, 288, generator=torch.Generator().manual_seed(0)))
    written, before = values(down), values(up)
    train(model, optimizer, [0])
    kept = optimizer.full_state(up)["master"]
    assert before[5, :16].count_nonzero() == 0
    assert torch.equal(kept[6:], master[6:]) and torch.equal(values(up)[5], before[5])
    assert torch.equal(optimizer.full_state(down)["master"], written)
    assert_current(model, optimizer)


@on_ranks(2)
def test_a_later_optimizer_continues_from_the_masters_and_a_bad_step_changes_nothing():
    model = Model("nvfp4", fuse=True)
    train(model, optimizer := build(model), range(2))
    before = snapshot(model, optimizer)
    assert before["up.weight/exp_avg"].any()
    (model(2) * math.inf).backward()
    optimizer.step()
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))]})
    oracle.assert_same_snapshots(snapshot(model, optimizer), before)
    later = DistributedFusedAdam(model.parameters())
    assert torch.equal(later.state_dict()["state"][0]["param"], before["up.weight/master"])
    assert_is_cast_of(model.up.weight, before["up.weight/master"])


@pytest.mark.parametrize("name", slow_among(BLOCKS, "nvfp4 1x16"))
@on_ranks(2)
def test_a_replayed_iteration_has_the_bits_of_an_eager_one(name):
    results = []
    for replayed in (False, True):
        model, x = Model(name), torch.ones(32, 160)
        optimizer = build(model, transport="native")

        def iterate(model=model, optimizer=optimizer, x=x):
            with support.library().fp8_autocast(fp8_recipe=model.recipe):
                model.head(model.down(model.up(x))).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        iterate()
        optimizer.wait_for_params()
        run = replay.capture(iterate)[0] if replayed else iterate
        for number in range(3):
            x.normal_(generator=torch.Generator().manual_seed(10 * number + oracle.rank()))
            run()
        assert_current(model, optimizer)
        results.append(snapshot(model, optimizer))
    oracle.assert_same_snapshots(*results)


@on_ranks(2)
def test_a_columnwise_copy_that_comes_late_or_is_dropped_stays_current():
    model, spare = Model("nvfp4"), Model("nvfp4", seed=1).up.weight
    model.up.weight.update_usage(rowwise_usage=True, columnwise_usage=False)
    optimizer = build(model)
    vars(model.up.weight).update({key: part for key, part in vars(spare).items() if "columnwise" in key})
    model.down.weight.update_usage(rowwise_usage=True, columnwise_usage=False)
    sum(weight.dequantize().sum() for weight in model.quantized).backward()
    optimizer.step()
    assert_current(model, optimizer)


@on_ranks(2)
def test_half_a_byte_is_held_and_gathered_for_each_weight():
    model, transport = Model("nvfp4"), LazyTransport()
    optimizer = fd.DistributedAdam(model.quantized, transport=transport)
    transport.handed.clear()
    optimizer.step()
    report, count = optimizer.memory_report(), 2 * 160 * 288
    assert sum(size for kind, _, size in transport.handed if kind == "gather") == count // 2
    assert (
        report["sent"]["weights"] == report["held"]["weights"] == report["held"]["transposes"] == count // 2
    )
    assert report["held"]["masters"] == 4 * count // 2 and report["held"]["scales"] > count // 8


@on_ranks(1)
def test_other_variants_are_refused_by_name():
    kind = importlib.import_module("transformer_engine.pytorch.tensor.nvfp4_tensor").NVFP4Quantizer
    for options, what in (({"with_rht": True}, "Hadamard"), ({"stochastic_rounding": True}, "stochastic")):
        with pytest.raises(fd.ConfigError, match=f"'w' has .*{what}.* NVFP4BlockScaling"):
            fd.DistributedAdam([("w", nn.Parameter(kind(**options)(torch.ones(32, 32))))])
