"""Converted models that the released version pickled keep loading. A pickle names modules by their paths."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fp8_distopt as fd
from tests.oracle import assert_same_snapshots
from tests.released.pickles import NAMES, observe, optimizer_for, output_of, train

FIXTURES = Path(__file__).parent / "fixtures" / "pickles"


@pytest.fixture(autouse=True)
def _torch_kernels(monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")


def unpickle(name):
    return torch.load(FIXTURES / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", NAMES)
def test_it_has_the_same_weights_master_and_output(name):
    model, expected = unpickle(name), load_file(FIXTURES / f"{name}.safetensors")
    assert isinstance(model[0], torch.nn.Linear) and isinstance(model[0].weight, fd.Fp8Weight)
    seen = observe(model)
    # Another CPU may add a matmul's products in another order.
    torch.testing.assert_close(seen.pop("output"), expected.pop("output"))
    assert_same_snapshots(seen, expected)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "frozen"])
def test_it_trains_on(name):
    model = unpickle(name)
    before = output_of(model).square().mean().item()
    train(model, optimizer_for(model))
    assert output_of(model).square().mean() < 0.8 * before
