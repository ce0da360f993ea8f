"""Native matmuls with a published folder's scales, which are no powers of two."""

import pytest
import torch
import transformers

import fp8_distopt as fd
from fp8_distopt.fp8.matmul import native_problem
from fp8_distopt.recipes import Block
from tests.oracle import rounded_to_fp8
from tests.weight_files.folders import assert_has_the_files, dequantized, in_files, write_folder

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


def test_the_blockwise_matmul_takes_the_files_scales(tmp_path):
    if problem := native_problem(GPU, Block(1, 128)):
        pytest.skip(problem)
    folder = write_folder(tmp_path, "llama", inner=384)
    # By default transformers needs the `kernels` package, and fetches kernels from the Hub.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map=GPU, use_kernels=False
    )
    layer = fd.convert_to_fp8(model, "blockwise", frozen=True).model.layers[0].mlp.up_proj
    assert layer.weight.fp8.native_matmul
    check_products(layer, dequantized(*in_files(folder)["model.layers.0.mlp.up_proj.weight"]))
    del layer
    assert_has_the_files(model.cpu(), folder)


def check_products(layer, weight):
    x, grad = torch.randn(48, 256).bfloat16(), torch.randn(48, 384).bfloat16()
    given = x.to(layer.weight.device, copy=True).requires_grad_()
    (y := layer(given)).backward(grad.to(y.device))
    for actual, left, right in ((y, x, weight.t()), (given.grad, grad, weight)):
        expected = rounded_to_fp8(left.float(), torch.float8_e4m3fn, (1, 128)).float() @ right
        # A weight that was rounded again would be off by 2^-5.
        assert (actual.detach().cpu().float() - expected).norm() < 2**-7 * expected.norm()
