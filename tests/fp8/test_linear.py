from functools import partial

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import fp8_distopt as fd
from fp8_distopt import devices
from tests.models import BACK_ENDS, batch, loss_of, mlp
from tests.oracle import Oracle, rounded_to_fp8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def check_three_matmuls(layer, batch_shape, transpose_cache=True, tolerance=1e-6, wrap=lambda layer: layer):
    """Against FP64 products of operands rounded by torch."""

    def flip(matrix):
        return matrix.t() if isinstance(layer, Conv1D) else matrix

    nn.init.normal_(layer.bias)
    weight = flip(rounded_to_fp8(layer.weight.detach(), E4M3))
    fd.convert_to_fp8(layer, transpose_cache=transpose_cache)
    x = torch.randn(*batch_shape, 32).to(layer.bias).requires_grad_()
    grad = (torch.randn(*batch_shape, 48) * 1e-3).to(layer.bias)
    y = wrap(layer)(x)
    y.backward(grad)

    x8, grad8 = rounded_to_fp8(x.detach(), E4M3), rounded_to_fp8(grad, E5M2)
    pairs = [
        (y, x8 @ weight.t() + layer.bias),
        (x.grad, grad8 @ weight),
        (layer.weight.grad, flip(grad8.view(-1, 48).t() @ x8.view(-1, 32))),
        (layer.bias.grad, grad.view(-1, 48).double().sum(0)),
    ]
    for actual, expected in pairs:
        assert actual.dtype == x.dtype
        size = expected.abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * size)


@pytest.mark.parametrize("transpose_cache", [True, False])
@pytest.mark.parametrize("batch_shape", [(), (5,), (2, 3, 7), (32,), (0,)])
@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(32, 48), lambda: Conv1D(48, 32)], ids=["Linear", "Conv1D"]
)
def test_all_three_matmuls_take_fp8_operands(make, batch_shape, transpose_cache):
    check_three_matmuls(make(), batch_shape, transpose_cache)


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_each_back_end_in_bf16(monkeypatch, kernels):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", kernels)
    check_three_matmuls(nn.Linear(32, 48).bfloat16(), (9,), tolerance=2**-8)


def test_backward_reads_the_cache_and_forward_does_not():
    layer = fd.convert_to_fp8(nn.Linear(32, 48, bias=False))
    layer.weight.transposed_codes.zero_()
    x = torch.randn(4, 32, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert y.all() and not x.grad.any()


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_dtypes_of_a_plain_linear(input_dtype):
    seen = []
    for layer in (nn.Linear(32, 48), fd.convert_to_fp8(nn.Linear(32, 48))):
        x = torch.randn(4, 32, dtype=input_dtype, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x)
            y.relu_().sum().backward()
        seen.append([t.dtype for t in (y, x.grad, layer.weight.grad, layer.bias.grad)])
    assert seen[0] == seen[1]


def test_autocast_does_not_round_the_gradient_matmuls():
    layer, x, grads = fd.convert_to_fp8(nn.Linear(32, 48)), torch.randn(64, 32), []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            grads += torch.autograd.grad(layer(x).sum(), layer.weight)
    assert torch.equal(*grads)


def test_a_second_derivative_is_refused():
    x = torch.randn(4, 32, requires_grad=True)
    with pytest.raises(fd.UsageError, match="filter="):
        torch.autograd.grad(fd.convert_to_fp8(nn.Linear(32, 48))(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("batch_shape", [(5,), (2, 16)])
@pytest.mark.parametrize("transpose_cache", [True, False])
@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(32, 48), lambda: Conv1D(48, 32)], ids=["Linear", "Conv1D"]
)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_native_path_on_the_cpus_own_scaled_mm(monkeypatch, compiled, make, transpose_cache, batch_shape):
    monkeypatch.setattr(devices, "fp8_matmul_obstacle", lambda device: None)
    torch.compiler.reset()
    wrap = partial(torch.compile, backend="aot_eager", fullgraph=True, disable=not compiled)
    with torch.profiler.profile() as profile:
        check_three_matmuls(make(), batch_shape, transpose_cache, wrap=wrap)
    assert sum(event.name == "aten::_scaled_mm" for event in profile.events()) >= 3


def test_the_native_path_writes_and_adds_into_the_bucket(monkeypatch):
    monkeypatch.setattr(devices, "fp8_matmul_obstacle", lambda device: None)
    model = mlp()
    oracle, optimizer = Oracle(model), fd.DistributedAdam(fd.convert_to_fp8(model).parameters())
    for micro in range(2):
        oracle.observe(loss_of(model, micro)).backward()
    optimizer.step()
    oracle.step()
    oracle.check(optimizer)


def train_under_inductor(device):
    """Against AdamW on the compiled model's own gradients, and against the eager model's output."""
    torch.compiler.reset()
    model = mlp(depth=2).to(device)
    oracle = Oracle(model, lr=0.05)
    optimizer = fd.DistributedAdam(fd.convert_to_fp8(model).parameters(), lr=0.05, model=model)
    compiled = torch.compile(model, fullgraph=True)
    for step, rows in enumerate([16, 16, 21, 32]):
        x = batch(step, rows=rows).to(device)
        torch.testing.assert_close(compiled(x), model(x), rtol=0.02, atol=0.02)
        oracle.observe(compiled(x).square().mean(), retain_graph=False)
        compiled(x).square().mean().backward()
        optimizer.step()
        oracle.step()
        oracle.check(optimizer)


def test_a_model_trains_under_inductor_with_changing_batch_sizes():
    train_under_inductor("cpu")


def test_a_frozen_weight_still_passes_gradients_on():
    layer = fd.convert_to_fp8(nn.Linear(32, 48)).requires_grad_(False)
    x = torch.randn(4, 32, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(4, 32))
    assert layer.weight.grad is None


@pytest.mark.parametrize(
    ("x", "message"), [(torch.ones(4, 16), "32 features"), (torch.ones(32).half(), "autocast")]
)
def test_a_wrong_input_is_named(x, message):
    with pytest.raises(fd.UsageError, match=message):
        fd.convert_to_fp8(nn.Linear(32, 48))(x)
