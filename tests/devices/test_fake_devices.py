"""A whole iteration on fake `cuda`, `xpu` and `mps` tensors."""

import ast
import contextlib
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fp8_distopt as fd
from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.comm.staged import StagedTransport
from fp8_distopt.doctor import checks, survey
from fp8_distopt.kernels import select_kernels
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.tensors import is_dense
from tests.devices.fakes import backward, faked
from tests.devices.mps_rules import OnlyWhatMpsHas
from tests.replay import tensors_in

aten = torch.ops.aten


class Watch(TorchDispatchMode):
    """Allows host tensors only in the named operators. None allows them in all."""

    def __init__(self, device, may_see_host=()):
        super().__init__()
        self.device, self.may_see_host = device, may_see_host
        self.matmuls, self.dtypes = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        self.dtypes |= {tensor.dtype for tensor in tensors}
        # Stricter than torch, which lets a CPU scalar through: a graph would freeze it.
        if self.may_see_host is not None and func.overloadpacket not in self.may_see_host:
            assert all(tensor.device == self.device for tensor in tensors), func
        if func is torch.ops.fp8_distopt.multiply_with_padded_scales.default:
            assert self.device.type == "cuda"
            check_cublas_rules(*args[:4])
            self.matmuls.append((aten._scaled_mm, args[1].dtype))
        if func.overloadpacket is aten._scaled_mm:
            {"cuda": check_cublas_rules, "xpu": check_onednn_rules}[self.device.type](*args, **kwargs)
        if func.overloadpacket in (aten._scaled_mm, aten.mm, aten.addmm, aten.addmm_):
            self.matmuls.append((func.overloadpacket, args[1].dtype))
        if func is aten._scaled_mm.out:  # which fake tensors lack
            return kwargs["out"].copy_(aten._scaled_mm.default(*args[:4], out_dtype=kwargs["out"].dtype))
        return func(*args, **kwargs)

    def check_matmuls(self, native, dtype):
        if native:
            assert {operator for operator, _ in self.matmuls} == {aten._scaled_mm}
        else:
            assert {operand_dtype for _, operand_dtype in self.matmuls} == {dtype}
            assert not [seen for seen in self.dtypes if "float8" in str(seen)]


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


def check_onednn_rules(
    a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, fast=False, out=None
):
    """Check the rules of torch's aten/src/ATen/native/mkldnn/xpu/ScaledBlas.cpp."""
    assert a.is_contiguous() and b.t().is_contiguous()
    assert a.shape[1] % 16 == 0 and b.shape[1] % 16 == 0 and a.shape[1] == b.shape[0]
    assert {a.dtype, b.dtype} <= {torch.float8_e4m3fn, torch.float8_e5m2}
    assert all(scale.dtype == torch.float32 and scale.numel() == 1 for scale in (scale_a, scale_b))
    assert bias is None or (
        bias.shape == b.shape[1:] and bias.is_floating_point() and bias.itemsize in (2, 4)
    )
    assert out is None or (out.shape == (a.shape[0], b.shape[1]) and out.dtype == out_dtype)
    assert scale_result is None and not fast


@pytest.fixture
def launches(monkeypatch):
    """Record the devices and constants of Triton launches, which are checked instead of run."""
    pytest.importorskip("triton")
    made = []

    def check_instead(kernel, grid, *arguments, **constants):
        assert all(grid)
        assert all(is_dense(t) and "float8" not in str(t.dtype) for t in tensors_in(arguments))
        made.append(({tensor.device for tensor in tensors_in(arguments)}, constants))

    monkeypatch.setattr("fp8_distopt.kernels.gpu.run", check_instead)
    return made


def iterate(
    kind,
    recipe,
    precision,
    layers,
    rules=contextlib.nullcontext,
    may_see_host=(),
    make=fd.DistributedAdam,
    **options,
):
    dtype, batch_shape, transpose_cache = layers
    with faked(kind) as device, rules():
        placed = {"device": device, "dtype": dtype}
        model = nn.Sequential(
            nn.Linear(32, 160, **placed), nn.LayerNorm(160, **placed), nn.Linear(160, 64, **placed)
        )
        fd.convert_to_fp8(model, recipe, transpose_cache=transpose_cache)
        optimizer = make(model.parameters(), model=model, max_grad_norm=1.0, precision=precision, **options)
        x = torch.randn(*batch_shape, 32, **placed, requires_grad=True)
        with Watch(device, may_see_host) as watch:
            for _ in range(2):
                (x_grad,) = backward(model(x).sum(), optimizer)
            optimizer.step()
            optimizer.zero_grad()
            optimizer.wait_for_params()
    assert optimizer.grad_norm.device == device and (x_grad.dtype, x_grad.shape) == (dtype, x.shape)
    assert isinstance(model[0].weight, fd.Fp8Weight)
    assert len(watch.matmuls) == 2 * 2 * 3
    return watch


LAYERS = BF16, FP32, FP16 = (
    (torch.bfloat16, (2, 16), True),
    (torch.float32, (3, 7), False),
    (torch.float16, (1,), True),
)
EACH_RECIPE = pytest.mark.parametrize(
    ("recipe", "precision", "layers"),
    [
        ("current", "full", FP32),
        ("current", "balanced", FP16),
        ("delayed", "compact", BF16),
        ("blockwise", "balanced", FP16),
        ("mxfp8", "compact", FP32),
    ],
)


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
    ("kernels", "layers"), [("torch", FP32), *(("triton", layers) for layers in LAYERS)], ids=str
)
def test_nvidia(monkeypatch, launches, kernels, capability, recipe, precision, native, layers):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", kernels)
    monkeypatch.setattr(devices, "compute_capability", lambda device: capability)
    if recipe == "blockwise" and torch.__version__ < "2.11":
        pytest.skip("needs torch 2.11")
    watch = iterate("cuda", recipe, precision, layers)
    watch.check_matmuls(native, layers[0])
    if kernels == "triton":
        check_launches(launches, watch.device, uses_ptx=capability >= (9, 0))


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float32), ((9, 0), torch.bfloat16)])
def test_muon_stays_on_the_gpu_and_multiplies_in_bf16_where_that_has_units(
    monkeypatch, launches, capability, dtype
):
    monkeypatch.setattr(devices, "compute_capability", lambda device: capability)
    with mock.patch.object(torch, "baddbmm", wraps=torch.baddbmm) as products:
        watch = iterate("cuda", "current", "compact", BF16, make=fd.DistributedMuon)
    assert {call.args[1].dtype for call in products.call_args_list} == {dtype}
    check_launches(launches, watch.device, uses_ptx=capability >= (9, 0))


def check_launches(launches, device, uses_ptx=False):
    assert launches and all(seen == {device} for seen, _ in launches)
    assert any(constants.get("HARDWARE") for _, constants in launches) == uses_ptx


@EACH_RECIPE
def test_rocm_never_sees_a_float8_dtype(monkeypatch, launches, recipe, precision, layers):
    """ROCm reports a compute capability that looks like Hopper's."""
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    with mock.patch.object(devices, "_has_streams", return_value=True):
        capability = devices.compute_capability.__wrapped__(torch.device("cuda", 0))
    monkeypatch.setattr(devices, "compute_capability", lambda device: capability)
    watch = iterate("cuda", recipe, precision, layers)
    watch.check_matmuls(False, layers[0])
    check_launches(launches, watch.device)


@pytest.fixture
def _xpu_has_scaled_mm():
    """Simulate a torch build with XPU support."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm", "XPU"):
            library.impl("_scaled_mm", lambda *args, **kwargs: pytest.fail("a real kernel was called"), "XPU")
        yield


@EACH_RECIPE
@pytest.mark.usefixtures("_xpu_has_scaled_mm")
def test_xpu(launches, recipe, precision, layers):
    watch = iterate("xpu", recipe, precision, layers)
    watch.check_matmuls(recipe in ("current", "delayed"), layers[0])
    check_launches(launches, watch.device)


@pytest.mark.skipif(torch.xpu._is_compiled(), reason="needs a torch without XPU kernels")
def test_xpu_decodes_where_torch_has_no_fp8_matmul(launches):
    iterate("xpu", "current", "full", BF16).check_matmuls(False, torch.bfloat16)


@pytest.mark.slow
@EACH_RECIPE
def test_mps_passes_only_host_tensors_to_gloo(recipe, precision, layers):
    gloo = mock.Mock(SendTransport, rank=1, size=2)
    gloo.order_digest.return_value = 0
    host_operators = (aten.copy_, aten._to_copy, aten.fill_, aten.view, aten.slice, aten.select)
    host_operators += (aten.detach, torch.ops.prim.device)
    watch = iterate(
        "mps", recipe, precision, layers, OnlyWhatMpsHas, host_operators, transport=StagedTransport(gloo)
    )
    watch.check_matmuls(False, layers[0])
    assert {tensor.device.type for call in gloo.mock_calls for tensor in tensors_in(call.args)} == {"cpu"}
    reduction = "reduce_scatter" if precision == "full" else "all_to_all"
    assert {"broadcast", reduction, "all_reduce", "all_gather"} <= {call[0] for call in gloo.mock_calls}


@pytest.mark.usefixtures("_xpu_has_scaled_mm")
@pytest.mark.parametrize(
    ("kind", "expected"),
    [("mps", ("torch", "emulated", "gloo, through copies")), ("xpu", ("triton", "native", "xccl"))],
)
def test_doctor_stays_on_the_device(launches, kind, expected):
    with faked(kind) as device:
        rows = survey.capabilities(device)
        for probe, _ in checks.PROBES.values():
            with Watch(device, may_see_host=None) as watch:
                assert {t.device for t in probe(select_kernels("auto", device), device)} == {device}
            assert torch.float64 not in watch.dtypes
    for row, start in zip(("kernels", "FP8 matmul", "collectives"), expected, strict=True):
        assert rows[row].startswith(start)


def test_triton_kernels_use_nvidia_features_only_on_request():
    guarded, found = set(), []
    for path in (Path(fd.__file__).parent / "kernels" / "gpu").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.If) and ast.unparse(node.test) == "HARDWARE":
                guarded |= {inner for statement in node.body for inner in ast.walk(statement)}
            elif isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
                words = ("inline_asm", "libdevice", ".extra", "cuda", "float8")
                found += [node] * any(word in ast.unparse(node) for word in words)
    assert found and [ast.unparse(node) for node in found if node not in guarded] == []
