"""Transformer Engine's weights are moved in, checked and cast a band at a time."""

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from tests import oracle
from tests.integrations.te import support, test_nvfp4
from tests.integrations.te.support import RECIPES, Model, build, on_ranks, snapshot, train
from tests.optim.weights.test_building import WIDTH, small_slabs, temporaries
from tests.tiers import product

pytestmark = pytest.mark.integration
NAMES = [*RECIPES, *(pytest.param(name, marks=test_nvfp4.pytestmark) for name in test_nvfp4.BLOCKS)]
QUICK = ("current", "nvfp4")


def history(name):
    """Return the state after each way in which masters are made or compared with the codes."""
    model = Model(name)
    optimizer, states = build(model), []
    for change in ("none", "scale", "some rows", "rebuild"):
        with torch.no_grad():
            weight = model.up.weight
            if change == "scale":
                weight.copy_(weight.dequantize() * 1.001)
            elif change == "some rows":
                weight.copy_(weight.dequantize().index_fill(0, torch.arange(120, 140), 0.03))
        optimizer = build(model, bucket_cap_mb=1) if change == "rebuild" else optimizer
        states.append(snapshot(model, optimizer))
        train(model, optimizer, [len(states)] if change == "none" else [])
    return states


@pytest.mark.parametrize("name", product([*NAMES, "blockwise+"], slow_if=lambda name: name not in QUICK))
@on_ranks(2)
def test_bands_change_no_bit(name):
    expected = history(name)
    with small_slabs():
        for actual, whole in zip(history(name), expected, strict=True):
            oracle.assert_same_snapshots(actual, whole)


@pytest.mark.parametrize("name", product(NAMES, slow_if=lambda name: name not in QUICK))
@on_ranks(1)  # whose shard is the whole bucket
def test_no_temporary_grows_with_a_weight(name):
    def measure(rows):
        te, recipe = support.library(), support.recipe_named(name)
        with te.fp8_model_init(recipe=recipe, preserve_high_precision_init_val=True):
            model = nn.Sequential(te.Linear(WIDTH, rows, bias=False, device="cpu"))
        return temporaries(lambda: fd.DistributedAdam(model.parameters(), model=model))

    with small_slabs():
        small, large = measure(512), measure(4096)
    assert large <= 1.05 * small + 4096 * WIDTH / 16, "what grows is a copy of the blocks' scales"
