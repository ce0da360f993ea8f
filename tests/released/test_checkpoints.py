"""Checkpoints of every released format keep loading. The fixtures are never written again.

Each was saved by a `write_` function below, beside the state that the optimizer then reported.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fp8_distopt as fd
from tests.models import build, train
from tests.oracle import assert_same_snapshots, rank, snapshot

FIXTURES = Path(__file__).parent / "fixtures"
RECIPE_OF = {"full": fd.DelayedScaling(history=4), "balanced": "blockwise", "compact": "mxfp8"}
EXTRA = {"step": 3, "position": (1, 2.5), "rng": torch.arange(3, dtype=torch.uint8)}


class Small(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.fp8, self.bf16, self.fp32 = nn.Linear(32, 16), nn.Linear(16, 17).bfloat16(), nn.Linear(17, 3)
        self.register_buffer("count", torch.tensor(seed))

    def forward(self, x):
        return self.fp32(self.bf16(self.fp8(x).bfloat16()).float())


def write_fixture(folder, preset):
    model, optimizer = build(Small, RECIPE_OF[preset], precision=preset, lr=0.02, betas=(0.8, 0.9))
    train(model, optimizer, 3)
    fd.save_checkpoint(folder / preset, model, optimizer, EXTRA)
    state = {name: tensor.contiguous() for name, tensor in snapshot(model, optimizer).items()}
    if rank() == 0:
        save_file(state, folder / f"{preset}.safetensors")


@pytest.mark.parametrize("preset", RECIPE_OF)
@pytest.mark.parametrize("version", ["format-1"])
def test_it_loads_whole_and_trains_on(version, preset):
    model, optimizer = build(Small, RECIPE_OF[preset], seed=1, precision=preset)
    extra = fd.load_checkpoint(FIXTURES / version / preset, model, optimizer)
    torch.testing.assert_close(extra, EXTRA, rtol=0, atol=0)
    assert_same_snapshots(snapshot(model, optimizer), load_file(FIXTURES / version / f"{preset}.safetensors"))
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]) == (0.02, (0.8, 0.9))
    train(model, optimizer, 1)
    assert optimizer.full_state(model.fp8.weight)["step"] == 4


def load_on_several_ranks():
    for preset in RECIPE_OF:
        test_it_loads_whole_and_trains_on("format-1", preset)


@pytest.mark.parametrize("size", [2, 3])
def test_it_loads_on_the_same_and_on_other_ranks(ranks, size):
    ranks.run(size, load_on_several_ranks)


def with_a_frozen_layer(seed):
    model = Small(seed)
    model.bf16.requires_grad_(False)
    return model


def write_per_rank_fixture(folder):
    """Saved on four ranks, as two replicas. Each rank has its own buffer and `extra`."""
    model, optimizer = build(with_a_frozen_layer, shard_size=2)
    train(model, optimizer, 3)
    model.count.fill_(10 + rank())
    fd.save_checkpoint(folder / "per-rank", model, optimizer, {"rank": rank()})
    state = {name: tensor.contiguous() for name, tensor in snapshot(model, optimizer).items()}
    if rank() == 0:
        save_file(state, folder / "per-rank.safetensors")


def load_per_rank_fixture(folder):
    model, optimizer = build(with_a_frozen_layer, seed=1)
    assert fd.load_checkpoint(folder / "per-rank", model, optimizer) == {"rank": rank()}
    expected = load_file(folder / "per-rank.safetensors") | {"count": torch.tensor(10 + rank())}
    assert_same_snapshots(snapshot(model, optimizer), expected)
    fd.save_checkpoint(folder / "per-rank", model, optimizer)


def test_each_rank_gets_its_own_values_back_and_can_save_over_them(ranks, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "copy")
    with pytest.warns(UserWarning, match="different values of extra"):
        assert fd.load_checkpoint(folder / "per-rank", *build(with_a_frozen_layer)) == {"rank": 0}
    ranks.run(4, load_per_rank_fixture, folder=folder)
    assert len(list((folder / "per-rank").iterdir())) == 5
