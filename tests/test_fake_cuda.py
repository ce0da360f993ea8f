"""A whole iteration on fake `cuda` tensors, which check devices and shapes but hold no values."""

import ctypes
import math
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import fp8_distopt as fd
from fp8_distopt import devices
from fp8_distopt.tensors import is_dense
from tests.replay import tensors_in

GPU = torch.device("cuda", 0)
aten = torch.ops.aten


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.matmuls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Stricter than torch, which lets a CPU scalar through: a graph would freeze it.
        assert all(tensor.device == GPU for tensor in tensors_in((args, kwargs))), func
        if func is torch.ops.fp8_distopt.multiply_with_padded_scales.default:
            check_cublas_rules(*args[:4])
            self.matmuls.append((aten._scaled_mm, args[1].dtype))
        if func.overloadpacket is aten._scaled_mm:
            check_cublas_rules(*args, **kwargs)
        if func.overloadpacket in (aten._scaled_mm, aten.mm, aten.addmm, aten.addmm_):
            self.matmuls.append((func.overloadpacket, args[1].dtype))
        if func is aten._scaled_mm.out:  # which fake tensors lack
            return kwargs["out"].copy_(aten._scaled_mm.default(*args[:4], out_dtype=kwargs["out"].dtype))
        return func(*args, **kwargs)


def check_cublas_rules(
    a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, fast=False, out=None
):
    assert a.is_contiguous() and b.t().is_contiguous()
    assert a.shape[1] % 16 == 0 and b.shape[1] % 16 == 0 and a.shape[1] == b.shape[0]
    assert (a.dtype, b.dtype) != (torch.float8_e5m2, torch.float8_e5m2)
    check_scales(a, b, scale_a, scale_b)
    assert bias is None or bias.dtype == out_dtype != torch.float32
    assert out is None or (
        out.is_contiguous() and out.shape == (a.shape[0], b.shape[1]) and out.dtype == out_dtype
    )
    assert all(
        t.storage_offset() * t.itemsize % 16 == 0 for t in tensors_in((a, b, scale_a, scale_b, bias, out))
    )


def check_scales(a, b, scale_a, scale_b):
    (rows, summed), columns = a.shape, b.shape[1]
    if scale_a.dtype == scale_b.dtype == torch.float8_e8m0fnu:
        assert summed % 32 == 0 and scale_a.is_contiguous() and scale_b.is_contiguous()
        for scale, outer in ((scale_a, rows), (scale_b, columns)):
            assert scale.numel() == math.ceil(outer / 128) * 128 * math.ceil(summed / 128) * 4
        return
    assert scale_a.dtype == scale_b.dtype == torch.float32
    if scale_a.dim() == scale_b.dim() == 0:
        return
    blocks = math.ceil(summed / 128)
    assert rows % 4 == 0 and scale_a.shape == (rows, blocks) and scale_a.t().is_contiguous()
    by_row = scale_b.shape == (blocks, columns) and scale_b.is_contiguous()
    assert by_row or (scale_b.shape == (blocks, math.ceil(columns / 128)) and scale_b.t().is_contiguous())


@pytest.fixture(autouse=True)
def _device_guard():
    """A CPU build of torch has no guard for `cuda`, which indexing and `copy_` ask for. Lend it the CPU's."""
    if torch.backends.cuda.is_built():
        yield
        return
    if sys.platform != "linux":
        pytest.skip("needs a CUDA build of torch, or Linux")
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]
    yield
    guards[1] = None


def backward(loss, optimizer):
    """Autograd's engine needs a real accelerator's streams, so this runs a chain's nodes itself."""
    hooks = optimizer._engine.hooks
    indices = {id(entry.param): entry.index for entry in optimizer._engine.entries}
    pending, other_grads = [(loss.grad_fn, torch.ones_like(loss))], []
    with (
        torch.no_grad(),
        mock.patch.object(hooks, "_notice_backward"),
        mock.patch("fp8_distopt.optim.grad_hooks._accumulator_will_run", return_value=True),
    ):
        while pending:
            node, grad = pending.pop()
            if not hasattr(node, "variable"):
                grads = getattr(node, "apply", node)(grad)
                grads = grads if isinstance(grads, tuple) else (grads,)
                pending += [
                    (edge, g) for (edge, _), g in zip(node.next_functions, grads, strict=False) if edge
                ]
            elif id(node.variable) in indices:
                fitted = (
                    None if grad is None else grad.sum_to_size(node.variable.shape).to(node.variable.dtype)
                )
                hooks._take_gradient(indices[id(node.variable)], (fitted,))
            else:
                other_grads.append(grad)
    return other_grads


@pytest.fixture(params=["torch", "triton"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", request.param)
    if request.param == "triton":
        pytest.importorskip("triton")

        def check_instead(kernel, grid, *arguments, **constants):
            assert all(grid)
            assert all(tensor.device == GPU and is_dense(tensor) for tensor in tensors_in(arguments))

        monkeypatch.setattr("fp8_distopt.kernels.gpu.run", check_instead)


@pytest.mark.parametrize(
    ("capability", "recipe", "precision", "native"),
    [
        ((8, 0), "current", "full", False),
        ((8, 9), "current", "full", True),
        ((9, 0), "delayed", "compact", True),
        ((9, 0), "blockwise", "balanced", True),
        ((9, 0), "mxfp8", "full", False),
        ((10, 0), "mxfp8", "compact", True),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "batch_shape", "transpose_cache"),
    [(torch.bfloat16, (2, 16), True), (torch.float32, (3, 7), False), (torch.float16, (1,), True)],
)
def test_an_iteration_stays_on_the_gpu(
    monkeypatch, kernels, capability, recipe, precision, native, dtype, batch_shape, transpose_cache
):
    monkeypatch.setattr(devices, "compute_capability", lambda device: capability)
    if recipe == "blockwise" and torch.__version__ < "2.11":
        pytest.skip("needs torch 2.11")
    with FakeTensorMode():
        options = {"device": GPU, "dtype": dtype}
        model = nn.Sequential(
            nn.Linear(32, 160, **options), nn.LayerNorm(160, **options), nn.Linear(160, 64, **options)
        )
        fd.convert_to_fp8(model, recipe, transpose_cache=transpose_cache)
        optimizer = fd.DistributedAdam(
            model.parameters(), model=model, max_grad_norm=1.0, precision=precision
        )
        x = torch.randn(*batch_shape, 32, **options, requires_grad=True)
        with Watch() as watch:
            for _ in range(2):
                (x_grad,) = backward(model(x).sum(), optimizer)
            optimizer.step()
            optimizer.zero_grad()
    assert optimizer.grad_norm.device == GPU and (x_grad.dtype, x_grad.shape) == (dtype, x.shape)
    assert isinstance(model[0].weight, fd.Fp8Weight)
    assert len(watch.matmuls) == 2 * 2 * 3
    if native:
        assert {operator for operator, _ in watch.matmuls} == {aten._scaled_mm}
    else:
        assert {dtype for _, dtype in watch.matmuls} == {torch.bfloat16}
