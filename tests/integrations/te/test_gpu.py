"""On the installed Transformer Engine, with its own kernels."""

import importlib.util

import pytest
import torch

from tests.integrations.te import support
from tests.integrations.te.test_example import assert_the_example_learns
from tests.ranks import RankPool

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", support.RECIPES)]


@pytest.fixture(scope="module")
def gpu_ranks():
    if importlib.util.find_spec("transformer_engine") is None:
        pytest.skip("needs Transformer Engine")
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture
def run(gpu_ranks, name):
    if reason := gpu_ranks.run(1, _skip_reason, "nccl", name=name)[0]:
        pytest.skip(reason)
    return lambda size, job: gpu_ranks.run(size, _afresh, "nccl", job=job, name=name)


def _afresh(job, name):
    """The library all-reduces the amaxes of every layer that it has seen, and rank 0 has run more jobs."""
    importlib.import_module("transformer_engine.pytorch.fp8").FP8GlobalStateManager.reset()
    return job(name)


def _skip_reason(name):
    checks = importlib.import_module("transformer_engine.pytorch.fp8").FP8GlobalStateManager
    kind = {"blockwise": "fp8_block_scaling", "mxfp8": "mxfp8"}.get(name, "fp8")
    return getattr(checks, f"is_{kind}_available")()[1]


def follow_adamw(name, device="cuda"):
    model, optimizer = support.check_against_adamw(name, device, torch.bfloat16)
    # The real matmuls, against the weight that the optimizer means them to read.
    weight = optimizer.full_state(model.up.weight)["master"]
    x = torch.randn(128, 160, device=device, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn(128, 288, device=device, dtype=torch.bfloat16) * 1e-5  # a size that it has seen
    with support.library().fp8_autocast(fp8_recipe=model.recipe):
        y = model.up(x)
    y.backward(grad)
    for actual, expected in ((y - model.up.bias, x.float() @ weight.t()), (x.grad, grad.float() @ weight)):
        assert (actual - expected).norm() < 0.12 * expected.norm()


def fuse(name, device="cuda"):
    for unfused, fused in zip(*support.check_fused_against_unfused(name, device), strict=True):
        assert (fused - unfused).norm() < 0.02 * unfused.norm()


@pytest.mark.parametrize("size", [1, 2])
def test_linear_layers_follow_adamw(run, size):
    run(size, follow_adamw)


def test_fused_accumulation_gives_the_same_gradients(run):
    run(2, fuse)


def test_the_example_learns(run):
    run(1, assert_the_example_learns)
