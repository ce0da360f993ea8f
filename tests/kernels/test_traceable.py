"""The custom operators keep the contract that `torch.compile` relies on."""

import pytest
import torch

from fp8_distopt.fp8 import matmul
from fp8_distopt.kernels import traceable
from fp8_distopt.recipes import E4M3, MX_BLOCK, Block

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


def test_every_operator_is_checked():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fp8_distopt::")]
    assert len(names) >= 3 and all(f"test_{name.partition('::')[2]}" in globals() for name in names)
