"""Checkpoints of every released format keep loading. The fixtures are never written again.

Each was saved by `write_fixture` on two ranks, beside the state that the optimizer then reported.
"""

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
