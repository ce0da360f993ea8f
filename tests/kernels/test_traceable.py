"""The custom operators keep the contract that `torch.compile` relies on."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs

from fp8_distopt.fp8 import compiled, compiled_experts, matmul
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.kernels import traceable
from fp8_distopt.recipes import E4M3, MX_BLOCK, RECIPES, Block
from tests.oracle import assert_same_bits, expected_cast

ops = torch.ops.fp8_distopt
BLOCKS = [None, Block(1, 128), Block(128, 128), MX_BLOCK]
pytestmark = pytest.mark.usefixtures("selected_kernels")


@pytest.fixture(params=["torch", "numba"])
def selected_kernels(request, monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", request.param)


@pytest.mark.parametrize(("data", "transposed"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(("block", "delayed"), [*((block, False) for block in BLOCKS), (None, True)])
def test_quantize(block, delayed, data, transposed):
    scale = torch.tensor([0.25]) if delayed else None
    arguments = torch.randn(48, 160), "e4m3", data, transposed, list(block or ()), scale
    torch.library.opcheck(ops.quantize.default, arguments)


def test_quantize_by_a_scale_from_the_graph():
    arguments = torch.randn(48, 160), "e4m3", True, True, [], torch.tensor([0.25]), False
    torch.library.opcheck(ops.quantize.default, arguments)


def check_compiled_casts(device, backend):
    """The largest values lie on both sides of a change of scale."""
    torch.compiler.reset()
    cast = partial(traceable.quantize, fmt=E4M3, data=True, transposed=True)
    compiled_cast = torch.compile(lambda x: cast(x / 2), backend=backend, fullgraph=True)
    for largest in (0, 7, 7.03125, -3e38, math.inf, math.nan):
        x = torch.rand(48, 160).bfloat16() * bool(largest)
        x[5, 9] = largest
        actual = compiled_cast(x.to(device))
        if math.isfinite(largest):
            codes, scale = expected_cast(x.float() / 2, E4M3.dtype)
            assert actual.scale == actual.transposed_scale == scale
            assert_same_bits(actual.data.cpu(), codes)
            assert_same_bits(actual.transposed.cpu(), codes.t())
        else:
            assert actual.scale.isnan() and actual.data.view(E4M3.dtype).float().isnan().all()


def test_a_compiled_cast_takes_its_amax_in_the_graph():
    check_compiled_casts("cpu", recorder := AotEagerAndRecordGraphs())
    (graph,) = recorder.fw_graphs
    assert "aten.amax" in graph.code


@pytest.mark.parametrize("block", BLOCKS)
def test_dequantize(block):
    codes, scale, _, _ = traceable.quantize(
        torch.randn(48, 160), E4M3, data=True, transposed=False, block=block
    )
    torch.library.opcheck(ops.dequantize.default, (codes, scale, "e4m3", torch.bfloat16, list(block or ())))


def test_multiply_with_padded_scales(monkeypatch):
    """The CPU has no blockwise FP8 matmul, and opcheck cannot compare float8 tensors. Both are stand-ins."""

    def scaled_mm(a, b, a_scale, b_scale, out_dtype):
        left = a.float() * a_scale.repeat_interleave(128, 1)
        right = b.float() * b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (left @ right).to(out_dtype)

    monkeypatch.setattr(matmul, "scaled_mm", scaled_mm)
    a, b = torch.randn(4, 256).bfloat16(), torch.randn(128, 256).bfloat16().t()
    arguments = a, b, torch.rand(2, 4).t(), torch.rand(1, 2).t(), torch.bfloat16
    torch.library.opcheck(ops.multiply_with_padded_scales.default, arguments)


def test_bitcast_copy():
    torch.library.opcheck(ops.bitcast_copy.default, (torch.randn(4, 8), torch.int32))


def stored(*shape):
    return Fp8Storage.quantize(torch.randn(*shape), RECIPES["current"], True)


def test_after_gather():
    torch.library.opcheck(compiled.after_gather, (torch.ones(1), torch.ones(2), torch.tensor([0])))


def test_distinct():
    torch.library.opcheck(compiled.distinct, (torch.tensor([0]),))


def test_write_grad(monkeypatch):
    """`opcheck` runs outside backward, so a stand-in takes the gradient in place of the autograd node."""
    a, b = stored(16, 32), stored(48, 32)
    grad = SimpleNamespace(fp8=a, target=None, finish=lambda product: product.new_zeros(()))
    monkeypatch.setattr(compiled, "WeightGrad", lambda handle: grad)
    arguments = a.data, a.scale, b.data, b.scale, "e4m3", "e4m3", [], torch.float32, torch.bfloat16
    torch.library.opcheck(compiled._write_grad, (*arguments, torch.tensor([0])))


def experts():
    """Return the tokens of two experts of 48 x 32, their counts, and the arguments for their weights."""
    fp8 = stored(2, 48, 32)
    tensors = [fp8.data, fp8.scale, fp8.transposed, fp8.transposed_scale, None]
    weights = tensors, None, "current e4m3 e4m3 e5m2", False, torch.float32
    return torch.randn(8, 32), torch.tensor([3, 5]), weights


def test_experts_forward():
    x, counts, weights = experts()
    torch.library.opcheck(compiled_experts._forward, (x, counts, *weights))


def test_experts_backward():
    x, counts, weights = experts()
    arguments = torch.randn(8, 48), x, counts, True, True, torch.float32, *weights
    torch.library.opcheck(compiled_experts._backward, arguments)


def test_every_operator_is_checked():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fp8_distopt::")]
    assert len(names) >= 3 and all(f"test_{name.partition('::')[2]}" in globals() for name in names)
