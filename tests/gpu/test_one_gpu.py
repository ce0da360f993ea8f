"""The kernels' own GPU tests are in tests/kernels, as parameters of the tests that every back end passes."""

import json
import math

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.cli import main
from fp8_distopt.kernels import select_kernels
from fp8_distopt.kernels.interface import Matrix, MatrixTable, Shard
from fp8_distopt.layout import CHUNK
from fp8_distopt.precision import Format
from fp8_distopt.recipes import E4M3, RECIPES
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.torch_private import CAN_CALL_BACK_FROM_GRAPHS
from tests.fp8.test_linear import WIDE_LAYERS, Conv1D, check_three_matmuls, train_under_inductor
from tests.kernels.test_step import make_coefficients, make_table, run_adam
from tests.kernels.test_traceable import check_compiled_casts
from tests.optim.rules.test_parity import follow_adamw
from tests.optim.test_graphs import FORMATS, SCOPES, compare_trainers, compare_with_eager

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


def test_the_doctor_finds_nothing():
    assert main(["doctor", "--device", str(GPU)]) == 0


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_every_kind_of_parameter_follows_adamw(kernels):
    follow_adamw(kernels, device=GPU)


@pytest.mark.parametrize("decoded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("batch_shape", "transpose_cache"), [((2, 16), True), ((5,), False), ((0,), True)])
@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(32, 48), lambda: Conv1D(48, 32)], ids=["Linear", "Conv1D"]
)
def test_the_three_matmuls(monkeypatch, make, batch_shape, transpose_cache, dtype, decoded):
    if decoded:
        monkeypatch.setattr(devices, "fp8_matmul_problem", lambda device: "this test decodes")
    # One rounding to BF16, or the FP8 units' short partial sums. A wrong operand is off by 2^-4 or more.
    check_three_matmuls(make().to(GPU, dtype), batch_shape, transpose_cache, tolerance=2**-7)


@WIDE_LAYERS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("batch_shape", "transpose_cache"), [((3, 47), True), ((5,), False), ((0,), True)])
@pytest.mark.parametrize("recipe", ["delayed", "blockwise", "mxfp8"])
def test_each_recipes_matmuls(recipe, make, batch_shape, transpose_cache, dtype):
    check_three_matmuls(make().to(GPU, dtype), batch_shape, transpose_cache, tolerance=2**-7, recipe=recipe)


@pytest.mark.parametrize("recipe", ["delayed", "blockwise", "mxfp8"])
def test_each_recipe_follows_adamw(recipe):
    follow_adamw("triton", recipe, device=GPU)


def test_compiled_blockwise_matmuls_find_their_scales():
    torch.compiler.reset()
    layer = nn.Linear(272, 160).to(GPU, torch.bfloat16)
    check_three_matmuls(layer, (3, 47), tolerance=2**-7, wrap=torch.compile, recipe="blockwise")


def test_inductor_finds_the_scale_of_eager_code():
    check_compiled_casts(GPU, "inductor")


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_compiled_model_trains(recipe):
    train_under_inductor(GPU, recipe, batch_sizes=(16, 16, 21) if recipe == "current" else (16, 16))


@pytest.mark.skipif(not CAN_CALL_BACK_FROM_GRAPHS, reason="needs torch 2.11")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_experts_and_layers_write_the_eager_gradients(mode):
    pytest.importorskip("transformers.integrations.moe")
    from tests.experts.models import Moe

    torch.compiler.reset()
    model = fd.convert_to_fp8(Moe().to(GPU))
    optimizer = fd.DistributedAdam(model.parameters(), model=model)
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for step in range(5):  # Inductor replays its CUDA graphs from the third run on
        x, grads = torch.randn(16, 32, device=GPU), []
        for run in (model, compiled):
            optimizer.zero_grad()
            run(x).square().sum().backward()
            grads.append([param.grad.clone() for param in model.parameters()])
        errors = [((ours - eager).norm() / eager.norm()).item() for eager, ours in zip(*grads, strict=True)]
        assert all(error < 0.1 for error in errors), (step, errors)


@pytest.mark.parametrize("options", FORMATS, ids=lambda options: options["recipe"])
def test_replay_equals_eager_in_other_formats(options):
    compare_with_eager("iteration", GPU, "triton", **options)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("scope", SCOPES)
def test_replay_equals_eager(scope, kernels):
    compare_with_eager(scope, GPU, kernels)


def test_the_trainer_gives_the_same_losses_with_a_graph():
    # Attention's backward adds with atomics, so two runs need not be bit-equal.
    torch.testing.assert_close(*compare_trainers(GPU, "auto"), rtol=0.01, atol=0)


@pytest.mark.parametrize(("recipe", "precision"), [("current", "full"), ("delayed", "compact")])
def test_an_iteration_never_waits_for_the_device(recipe, precision):
    model = fd.convert_to_fp8(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).to(GPU), recipe)
    optimizer = fd.DistributedAdam(model.parameters(), model=model, max_grad_norm=1.0, precision=precision)
    x = torch.ones(16, 32, device=GPU)
    try:
        for step, mode in enumerate(["default", "error", "error"]):
            torch.cuda.set_sync_debug_mode(mode)
            model(x).sum().backward()
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.full_state(model[0].weight)["step"] == 3


def test_fp8_converges_like_bf16(tmp_path):
    losses = []
    for run, settings in enumerate([["fp8=false"], ["cuda_graph=true"]]):
        assert (
            main(["train", "--out", str(tmp_path / str(run)), "sample_length=0", "device=cuda", *settings])
            == 0
        )
        losses.append(
            json.loads((tmp_path / str(run) / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]
        )
    assert losses[1] < 2.2
    assert math.isclose(*losses, rel_tol=0.05)


def test_offsets_pass_two_to_the_31(request):
    request.addfinalizer(torch.cuda.empty_cache)  # later tests start other processes on this GPU
    chunks = 2**31 // CHUNK + 16
    if devices.free_bytes(GPU) < 20 * chunks * CHUNK:
        pytest.skip("needs 43 GB of free GPU memory")
    kernels = select_kernels("triton", GPU)
    grad, master, exp_avg, exp_avg_sq = (torch.zeros(chunks, CHUNK, device=GPU) for _ in range(4))
    weight = torch.zeros(chunks, CHUNK, dtype=torch.uint8, device=GPU)
    chunk_ids = torch.arange(chunks, dtype=torch.int32, device=GPU)
    formats, state = fd.Precision().formats(Format.FP8), (exp_avg, exp_avg_sq)
    shard = Shard(formats, chunk_ids * 0, chunk_ids, grad, master, state, grad.new_empty(0, 3), weight, E4M3)
    grad[-1, 1] = 3
    squares, table = torch.zeros(chunks, device=GPU), make_table(GPU)
    kernels.sum_squares(grad, squares)
    run_adam(kernels, shard, make_coefficients(shard), table)
    assert squares[-1] == squares.sum() == 9
    assert table.amax_bits.view(torch.float32)[0] == -master[-1, 1] > 0
    kernels.recast(shard, make_table(GPU, multiplier=256.0))
    code = (master[-1, 1] * 256).to(E4M3.dtype).view(torch.uint8)
    assert weight[-1, 1] == code != 0

    cache, last = torch.zeros_like(weight), (chunks - 1) * CHUNK
    kernels.transpose(weight.view(-1), cache.view(-1), MatrixTable.build([Matrix(last, last, 16, 16)], GPU))
    assert cache[-1, 16] == code
    del shard, master, exp_avg, exp_avg_sq
    cast = kernels.quantize(grad, E4M3, data=True, transposed=True)
    assert cast.transposed[1, -1] == cast.data[-1, 1] != 0
    assert kernels.dequantize(cast.data, cast.scale, E4M3, torch.bfloat16)[-1, 1] == 3
