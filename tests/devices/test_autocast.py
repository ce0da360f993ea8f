"""The FP8 linear against `nn.Linear`: the same dtypes out, and an error for the same inputs."""

import contextlib
import itertools

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.runtime import devices
from tests.devices.fakes import faked, gradients
from tests.fp8.test_linear import check_three_matmuls

NOMINAL = (torch.float32, torch.bfloat16, torch.float16)
AUTOCASTS = pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def _plain_kernels(monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")


@contextlib.contextmanager
def autocast(kind, dtype):
    """`torch.autocast` turns itself off where it finds no CUDA device, but its dispatch key works."""
    with torch.autocast(kind, dtype, enabled=False):
        torch.set_autocast_enabled(kind, dtype is not None)
        yield


def run(layer, input_dtype, bias_dtype, dtype):
    """Return the leaf tensors and the output, which is None after an error."""
    device = layer.weight.device
    x = torch.ones(2, 8, 16, dtype=input_dtype, device=device, requires_grad=input_dtype.is_floating_point)
    layer.bias = bias_dtype and nn.Parameter(torch.zeros(32, dtype=bias_dtype, device=device))
    leaves = [x, *layer.parameters()]
    try:
        with autocast(device.type, dtype):
            return leaves, layer(x)
    except RuntimeError as error:
        assert isinstance(error, fd.UsageError) == isinstance(layer.weight, fd.Fp8Weight), error
        return leaves, None


def layers(weight_dtype, device):
    plain, converted = (nn.Linear(16, 32, dtype=weight_dtype, device=device) for _ in range(2))
    return plain, fd.convert_to_fp8(converted)


@AUTOCASTS
@pytest.mark.parametrize("weight_dtype", NOMINAL, ids=str)
def test_every_mix_of_dtypes_on_the_cpu(weight_dtype, dtype):
    pair, worked = layers(weight_dtype, "cpu"), 0
    inputs = (*NOMINAL, torch.float64, torch.float8_e4m3fn, torch.int32, torch.complex64)
    for mix in itertools.product(inputs, (None, *NOMINAL, torch.float64)):
        outcomes = []
        for layer in pair:
            leaves, y = run(layer, *mix, dtype)
            outcomes.append(y is not None and [t.dtype for t in (y, *torch.autograd.grad(y.sum(), leaves))])
        assert outcomes[0] == outcomes[1], mix
        worked += bool(outcomes[0])
    assert worked == (16 if dtype else 2)


@AUTOCASTS
@pytest.mark.parametrize(("kind", "native"), [("cuda", True), ("cuda", False), ("xpu", True), ("mps", False)])
def test_dtypes_on_fake_devices(monkeypatch, kind, native, dtype):
    """Fake operators let some wrong dtypes through, so the CPU's layer says which mixes are errors."""
    monkeypatch.setattr(devices, "fp8_matmul_problem", lambda device: None if native else "It decodes")
    f32, bf16, f16 = NOMINAL
    mixes = [(f32, f32, f32), (bf16, bf16, None), (f16, f16, f16), (f32, bf16, f16), (bf16, f16, f32)]
    mixes += [(f32, torch.float64, f32), (f32, f32, torch.float64), (f16, f16, bf16)]
    for weight_dtype, *mix in mixes:
        is_error = run(nn.Linear(16, 32, dtype=weight_dtype), *mix, dtype)[1] is None
        with faked(kind) as device:
            plain, converted = layers(weight_dtype, device)
            leaves, y = run(converted, *mix, dtype)
            assert (y is None) == is_error, mix
            if not is_error:
                assert y.dtype == run(plain, *mix, dtype)[1].dtype == (dtype or weight_dtype)
                with autocast(kind, dtype):
                    grads = {id(leaf): grad.dtype for leaf, grad in gradients(y)}
                assert grads == {id(leaf): leaf.dtype for leaf in leaves}


def test_another_devices_autocast_changes_nothing():
    with faked("xpu") as device, autocast("cpu", torch.bfloat16), autocast("cuda", torch.float16):
        x = torch.ones(4, 16, device=device)
        assert [layer(x).dtype for layer in layers(torch.float32, device)] == [torch.float32] * 2


@pytest.mark.parametrize("dtype", NOMINAL, ids=str)
def test_an_accelerators_decoded_product_is_as_precise_as_the_layers_dtype(monkeypatch, dtype):
    monkeypatch.setattr(devices, "emulation_dtype", lambda device: torch.bfloat16)
    check_three_matmuls(nn.Linear(32, 48).to(dtype), (9,), tolerance=max(torch.finfo(dtype).eps, 1e-6))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_compiled_layer_follows_autocast(dtype):
    torch.compiler.reset()
    layer, x = fd.convert_to_fp8(nn.Linear(16, 32)), torch.randn(4, 16)
    with torch.autocast("cpu", dtype):
        compiled, eager = torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x)
    assert compiled.dtype == dtype and torch.equal(compiled, eager)
    grads = [torch.autograd.grad(y.sum(), list(layer.parameters())) for y in (compiled, eager)]
    torch.testing.assert_close(*grads)
