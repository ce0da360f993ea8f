import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import fp8_distopt as fd
from fp8_distopt.fp8 import matmul
from fp8_distopt.runtime import devices
from tests.models import BACK_ENDS, batch, loss_of, mlp
from tests.oracle import Oracle, rounded_to_fp8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def check_three_matmuls(
    layer, batch_shape, transpose_cache=True, tolerance=1e-6, wrap=lambda layer: layer, recipe="current"
):
    """Against FP64 products of operands rounded by torch, in blocks along the reduction dimension."""
    weight_block, block, grad_dtype = {
        "blockwise": ((128, 128), (1, 128), E4M3),
        "mxfp8": ((1, 32), (1, 32), E4M3),
    }.get(recipe, (None, None, E5M2))

    def flip(matrix):
        return matrix.t() if isinstance(layer, Conv1D) else matrix

    nn.init.normal_(layer.bias)
    outputs, inputs = flip(layer.weight).shape
    if block:
        layer.weight.data.mul_(torch.randn(layer.weight.shape[0], 1).exp().to(layer.weight))
    stored = rounded_to_fp8(layer.weight.detach(), E4M3, weight_block)
    weight, transposed = stored, rounded_to_fp8(stored.t(), E4M3, weight_block)
    weight, transposed = (transposed, weight) if isinstance(layer, Conv1D) else (weight, transposed)
    fd.convert_to_fp8(layer, recipe, transpose_cache=transpose_cache)
    sizes = torch.randn(*batch_shape, 1).exp() if block else 1
    x = (torch.randn(*batch_shape, inputs) * sizes).to(layer.bias).requires_grad_()
    grad = (torch.randn(*batch_shape, outputs) * 1e-3 / sizes).to(layer.bias)
    y = wrap(layer)(x)
    y.backward(grad)

    rows, grads = x.detach().view(-1, inputs), grad.view(-1, outputs)
    x8, x8t = (rounded_to_fp8(matrix, E4M3, block) for matrix in (rows, rows.t()))
    grad8, grad8t = (rounded_to_fp8(matrix, grad_dtype, block) for matrix in (grads, grads.t()))
    pairs = [
        (y, (x8 @ weight.t() + layer.bias).view(y.shape)),
        (x.grad, (grad8 @ transposed.t()).view(x.shape)),
        (layer.weight.grad, flip(grad8t @ x8t.t())),
        (layer.bias.grad, grads.double().sum(0)),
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


WIDE_LAYERS = pytest.mark.parametrize(
    "make", [lambda: nn.Linear(272, 160), lambda: Conv1D(160, 272)], ids=["Linear", "Conv1D"]
)


@WIDE_LAYERS
@pytest.mark.parametrize(("batch_shape", "transpose_cache"), [((3, 47), True), ((5,), False), ((0,), True)])
@pytest.mark.parametrize("recipe", ["delayed", "blockwise", "mxfp8"])
def test_each_recipe_quantizes_with_its_own_blocks_and_formats(recipe, make, batch_shape, transpose_cache):
    check_three_matmuls(make(), batch_shape, transpose_cache, recipe=recipe)


def test_mxfp8_scales_are_swizzled_as_cublas_documents():
    scales = torch.randint(1, 255, (200, 9), dtype=torch.uint8)
    flat = matmul._swizzle(scales).view(torch.uint8).view(-1)
    for row, column in itertools.product(range(200), range(9)):
        tile = row // 128 * 3 + column // 4
        assert flat[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] == scales[row, column]
    assert flat.count_nonzero() == scales.numel()


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_each_backend_in_bf16(monkeypatch, kernels):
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


@pytest.mark.parametrize("batch_shape", [(5,), (2, 16)])
@pytest.mark.parametrize("transpose_cache", [True, False])
@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(32, 48), lambda: Conv1D(48, 32)], ids=["Linear", "Conv1D"]
)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_native_path_on_the_cpus_own_scaled_mm(monkeypatch, compiled, make, transpose_cache, batch_shape):
    monkeypatch.setattr(devices, "fp8_matmul_problem", lambda device: None)
    torch.compiler.reset()
    wrap = partial(torch.compile, backend="aot_eager", fullgraph=True, disable=not compiled)
    with torch.profiler.profile() as profile:
        check_three_matmuls(make(), batch_shape, transpose_cache, wrap=wrap)
    assert sum(event.name == "aten::_scaled_mm" for event in profile.events()) >= 3


def test_the_native_path_writes_and_adds_into_the_bucket(monkeypatch):
    monkeypatch.setattr(devices, "fp8_matmul_problem", lambda device: None)
    model = mlp()
    oracle, optimizer = Oracle(model), fd.DistributedAdam(fd.convert_to_fp8(model).parameters())
    layers = sum(isinstance(param, fd.Fp8Weight) for param in model.parameters())
    monkeypatch.setattr(matmul, "scaled_mm", scaled_mm := mock.Mock(wraps=matmul.scaled_mm))
    for micro, direct_writes in enumerate((layers, 0)):  # the second micro-batch adds to the first
        loss = oracle.observe(loss_of(model, micro))
        scaled_mm.reset_mock()
        loss.backward()
        assert scaled_mm.call_count == 2 * layers - 1  # the first layer's input needs no gradient
        assert sum("out" in call.kwargs for call in scaled_mm.call_args_list) == direct_writes
    optimizer.step()
    oracle.step()
    oracle.check(optimizer)


def train_under_inductor(device, recipe="current", batch_sizes=(16, 16, 21, 32)):
    """Against AdamW on the compiled model's own gradients, and against the eager model."""
    torch.compiler.reset()
    model = mlp(depth=2).to(device)
    oracle = Oracle(model, lr=0.05)
    optimizer = fd.DistributedAdam(fd.convert_to_fp8(model, recipe).parameters(), lr=0.05, model=model)
    compiled = torch.compile(model, fullgraph=True)
    for step, rows in enumerate(batch_sizes):
        x = batch(step, rows=rows).to(device)
        with torch.no_grad():
            expected = model(x)
        torch.testing.assert_close(compiled(x), expected, rtol=0.02, atol=0.02)
        ours, eager = (
            torch.autograd.grad(run(x).square().mean(), model[0].weight)[0] for run in (compiled, model)
        )
        assert (ours - eager).norm() < 0.1 * eager.norm()
        oracle.observe(compiled(x).square().mean(), retain_graph=False)
        compiled(x).square().mean().backward()
        optimizer.step()
        oracle.step()
        oracle.check(optimizer)
    if recipe == "delayed":  # the eager runs above left amaxes too
        earlier = model[0].weight.delayed_scales.clone()
        (compiled(x * 64).square().mean() * 2**20).backward()
        optimizer.step()
        assert (model[0].weight.delayed_scales > earlier)[1:].all()


@pytest.mark.parametrize("recipe", ["delayed", "blockwise", "mxfp8"])
@pytest.mark.slow
def test_each_recipe_trains_under_inductor(recipe):
    train_under_inductor("cpu", recipe, batch_sizes=(16, 16))


@pytest.mark.slow
def test_a_model_trains_under_inductor_with_changing_batch_sizes():
    train_under_inductor("cpu")


class SharedLayer(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.shared, self.other, self.recompute = nn.Linear(32, 32), nn.Linear(32, 32), recompute

    def body(self, x):
        return self.shared(self.other(self.shared(x) * 2) * 2)

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self.recompute else self.body(x)


def recorded_amaxes(scope, backend=None):
    """Return the amaxes of two steps, each with two forwards before one backward, and one forward alone."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model = fd.convert_to_fp8(SharedLayer(recompute=scope == "checkpointed"), "delayed")
    optimizer, amaxes = fd.DistributedAdam(model.parameters(), model=model), []
    for module in {"each layer": list(model.children()), "one layer": [model.shared]}.get(scope, [model]):
        module.compile(backend=backend or "eager", fullgraph=True, disable=backend is None)
    for size in (1 / 64, 64):  # the larger values are in the second forward, then in the first
        (model(torch.randn(16, 32) * size).sum() * size + model(torch.randn(16, 32)).sum()).backward()
        model(torch.randn(16, 32) * 1024)
        amaxes += [layer.weight.delayed_amaxes.tolist() for layer in model.children()]
        optimizer.step()
        optimizer.zero_grad()
    return amaxes


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("scope", ["model", "checkpointed", "each layer", "one layer"])
def test_compiled_code_records_the_same_amaxes_as_eager_code(monkeypatch, scope, backend):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")  # whose writes autograd's version checks see
    assert recorded_amaxes(scope, backend) == recorded_amaxes(scope)


def test_a_frozen_weight_still_propagates_input_gradients():
    layer = fd.convert_to_fp8(nn.Linear(32, 48)).requires_grad_(False)
    x = torch.randn(4, 32, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(4, 32))
    assert layer.weight.grad is None


@pytest.mark.parametrize(
    ("x", "message"), [(torch.ones(4, 16), "32 features"), (torch.ones(32).half(), "autocast")]
)
def test_a_wrong_input_shape_or_dtype_raises(x, message):
    with pytest.raises(fd.UsageError, match=message):
        fd.convert_to_fp8(nn.Linear(32, 48))(x)
