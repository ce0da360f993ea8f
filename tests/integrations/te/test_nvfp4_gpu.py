"""NVFP4 weights on the installed Transformer Engine, with its own kernels."""

import pytest
import torch

from tests.integrations.te import support
from tests.integrations.te.test_gpu import gpu_ranks  # noqa: F401
from tests.integrations.te.test_nvfp4 import BLOCKS, follow_adamw

pytestmark = pytest.mark.gpu


def skip_reason():
    return support.library().is_nvfp4_available(return_reason=True)[1]


def train_and_multiply(name):
    model, optimizer = follow_adamw(name, "cuda", torch.bfloat16)
    # The real matmuls, against the weight that the optimizer means them to read.
    weight = optimizer.full_state(model.up.weight)["master"]
    x = torch.randn(128, 160, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn(128, 288, device="cuda", dtype=torch.bfloat16)
    with support.library().fp8_autocast(fp8_recipe=model.recipe):
        y = model.up(x)
    y.backward(grad)
    for actual, expected in ((y - model.up.bias, x.float() @ weight.t()), (x.grad, grad.float() @ weight)):
        assert (actual - expected).norm() < 0.3 * expected.norm()  # a wrong layout would give about 1.4


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("size", [1, 2])
def test_linear_layers_follow_adamw(gpu_ranks, name, size):  # noqa: F811
    if reason := gpu_ranks.run(1, skip_reason, "nccl")[0]:
        pytest.skip(reason)
    gpu_ranks.run(size, train_and_multiply, "nccl", name=name)
