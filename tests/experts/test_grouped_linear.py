"""The three matmuls of a stack, against FP64 products of each expert's operands as torch rounds them."""

import itertools
import math
from functools import partial
from unittest import mock

import pytest
import torch

import fp8_distopt as fd
from fp8_distopt.fp8 import expert_matmuls
from fp8_distopt.fp8.grouped_linear import grouped_linear
from fp8_distopt.fp8.matmul import GradTarget, StochasticAdd
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.weight import as_parameter
from fp8_distopt.kernels import reference, select_kernels
from fp8_distopt.kernels.interface import AdditionSeed, Operand
from fp8_distopt.recipes import E4M3, MX_BLOCK, Block, resolve_recipe
from fp8_distopt.runtime import devices
from tests.experts.models import RECIPES, Moe
from tests.models import batch, interpreted
from tests.oracle import Oracle, assert_same_bits, rounded_to_fp8

COUNTS = [5, 0, 131, 16, 1, 0]


def stack(recipe, cached=True, dtype=torch.float32, device="cpu"):
    values = torch.randn(len(COUNTS), 144, 160) * 4.0 ** -torch.arange(len(COUNTS)).view(-1, 1, 1)
    values = values.to(device, dtype)
    return values, as_parameter(Fp8Storage.quantize(values, resolve_recipe(recipe), cached), dtype)


def check_three_matmuls(recipe, inputs_first=False, counts=COUNTS, tolerance=1e-6, spare=0, **options):
    """`spare` rows follow the last group."""
    groups = counts if isinstance(counts, expert_matmuls.Groups) else torch.tensor(counts)
    (values, weight), counts = stack(recipe, **options), getattr(groups, "counts", groups).tolist()
    recipe, (inputs, outputs) = weight.fp8.recipe, (144, 160) if inputs_first else (160, 144)
    x = torch.randn(sum(counts) + spare, inputs).to(values).requires_grad_()
    grad = torch.randn(len(x), outputs).to(values)
    y = grouped_linear(x, weight, groups, inputs_first=inputs_first)
    y.backward(grad)
    assert not y[sum(counts) :].any() and not x.grad[sum(counts) :].any()

    of_weight = partial(rounded_to_fp8, dtype=recipe.weight.dtype, block=recipe.weight_block)
    of_input = partial(rounded_to_fp8, dtype=recipe.activation.dtype, block=recipe.input_block)
    of_grad = partial(rounded_to_fp8, dtype=recipe.gradient.dtype, block=recipe.input_block)
    for matrix, weight_grad, *by_rows in zip(
        values,
        weight.grad,
        *(t.detach()[: sum(counts)].split(counts) for t in (x, grad, y, x.grad)),
        strict=True,
    ):
        rows, grads, output, input_grad = by_rows
        if not len(rows):
            assert not weight_grad.any()
            continue
        stored = of_weight(matrix)
        forward, backward = (
            (of_weight(stored.t()), stored) if inputs_first else (stored, of_weight(stored.t()))
        )
        product = of_grad(grads.t()) @ of_input(rows.t()).t()
        for actual, expected in [
            (output, of_input(rows) @ forward.t()),
            (input_grad, of_grad(grads) @ backward.t()),
            (weight_grad, product.t() if inputs_first else product),
        ]:
            assert actual.dtype == x.dtype
            torch.testing.assert_close(
                actual.double(), expected, rtol=0, atol=tolerance * expected.abs().max()
            )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("inputs_first", "cached"), [(False, True), (True, True), (True, False)])
def test_each_expert_multiplies_as_a_layer_of_its_own(recipe, inputs_first, cached):
    check_three_matmuls(recipe, inputs_first, cached=cached)


@pytest.mark.parametrize("spare", [0, 7])
@pytest.mark.parametrize("counts", [COUNTS, [0] * len(COUNTS)])
def test_experts_may_have_no_rows_and_rows_no_expert(counts, spare):
    check_three_matmuls("blockwise", counts=counts, spare=spare)


@pytest.mark.parametrize("inputs_first", [False, True])
def test_the_native_path_on_the_cpus_own_scaled_mm(monkeypatch, inputs_first):
    monkeypatch.setattr(devices, "fp8_matmul_problem", lambda device: None)
    with mock.patch("fp8_distopt.fp8.matmul.scaled_mm", wraps=torch._scaled_mm) as scaled_mm:
        check_three_matmuls("current", inputs_first)
    assert scaled_mm.call_count == 3 * sum(map(bool, COUNTS))


@pytest.fixture
def grouped(monkeypatch):
    """The grouped kernels, in Triton's interpreter."""
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "triton")
    monkeypatch.setattr(devices, "has_fp8_units", lambda device: True)
    expert_matmuls._grouped_kernels.cache_clear()
    yield
    expert_matmuls._grouped_kernels.cache_clear()


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "inputs_first", "cached", "dtype"),
    [
        ("current", False, False, torch.bfloat16),
        ("blockwise", True, True, torch.float32),
        ("mxfp8", False, False, torch.float32),
    ],
)
def test_the_grouped_kernels_read_no_count_on_the_host(grouped, recipe, inputs_first, cached, dtype):
    tolerance = 2**-7 if dtype == torch.bfloat16 else 1e-4  # values underflow apart under shared scales
    groups = expert_matmuls.Groups(torch.tensor(COUNTS))
    check_three_matmuls(recipe, inputs_first, groups, tolerance, 7 * (not cached), cached=cached, dtype=dtype)
    assert "sizes" not in vars(groups)


@interpreted
@pytest.mark.slow
def test_grouped_gradients_add_up_in_the_bucket(grouped):
    model = Moe(inner=16)
    oracle, optimizer = (
        Oracle(model),
        fd.DistributedAdam(fd.convert_to_fp8(model).parameters(), kernels="triton"),
    )
    for micro_batch, rows in enumerate((1, 0, 9)):
        oracle.observe(model(batch(micro_batch, rows=rows)).square().sum()).backward()
    optimizer.step()
    oracle.step()
    oracle.check(optimizer)


@pytest.fixture(params=[pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not devices.has_fp8_units(torch.device("cuda", 0)):
        pytest.skip("needs FP8 units")
    return request.param


@pytest.mark.parametrize("block", [None, Block(1, 128), MX_BLOCK], ids=["tensor", "blockwise", "mxfp8"])
def test_a_group_may_start_and_stop_anywhere_in_the_kernels_steps(device, block):
    bounds = [0, 5, 5, 128, 128, 512, 900, 1040]
    factors = 2 ** torch.arange(1056, device=device).div(128).floor().remainder(2)  # so that scales differ
    a, b = (torch.randint(-2, 3, (rows, 1056), device=device) * factors for rows in (80, 144))  # exact sums
    casts = (reference.quantize(x, E4M3, data=True, transposed=False, block=block) for x in (a, b))
    operands = [Operand(cast.data, cast.scale, E4M3, block) for cast in casts]
    expected = torch.stack([a[:, i:j] @ b[:, i:j].t() for i, j in itertools.pairwise(bounds)])
    actual, ends = torch.full_like(expected, math.nan), torch.tensor(bounds[1:], device=device).int()
    select_kernels("triton", a.device).multiply_columns(*operands, ends, actual, False)
    assert torch.equal(actual, expected)


def test_the_grouped_kernel_adds_to_bf16_with_the_noise_of_a_separate_addition(device):
    a, b = (torch.randint(-8, 8, (rows, 32), device=device).float() for rows in (48, 16))  # exact sums
    operands = [Operand(*reference.quantize(x, E4M3, data=True, transposed=False)[:2], E4M3) for x in (a, b)]
    product = torch.stack([a[:, own] @ b[:, own].t() for own in (slice(5), slice(5, 32))])
    actual, seed = torch.randn_like(product).bfloat16(), AdditionSeed(torch.tensor([0, 9]).to(device), 1, 5)
    expected, ends = actual.clone(), torch.tensor([5, 32], dtype=torch.int32, device=device)
    select_kernels("triton", a.device).multiply_columns(*operands, ends, actual, True, seed)
    reference.accumulate(expected.view(-1), product.view(-1), *seed)
    assert_same_bits(actual, expected)


def test_each_expert_adds_to_bf16_without_bias_and_with_noise_of_its_own():
    grads = torch.ones(2, 64, 64, dtype=torch.bfloat16)
    target = GradTarget(grads, StochasticAdd(grads, reference, AdditionSeed(torch.tensor([3]), 0, 5)))
    for expert in range(2):
        target.of_expert(expert).add(torch.full((64, 64), 2**-9))
    assert not torch.equal(*grads)
    torch.testing.assert_close(grads.float().mean((1, 2)) - 1, torch.full((2,), 2**-9), rtol=0.1, atol=0)


@interpreted
def test_grouped_kernels_that_fail_their_self_test_are_not_used(grouped, monkeypatch, caplog):
    monkeypatch.setattr("fp8_distopt.kernels.gpu.multiply_rows", lambda *arguments: arguments[-1].zero_())
    check_three_matmuls("current", counts=[0, 0, 3, 0, 0, 0])
    assert "failed a self-test (a wrong product)" in caplog.text


def test_a_capture_that_would_read_the_counts_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "is_capturing", lambda device: True)
    with pytest.raises(fd.UsageError, match=r"cannot capture.*Triton kernels"):
        check_three_matmuls("current")


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_on_a_gpu(monkeypatch, recipe, inputs_first, kernels):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", kernels)
    device = torch.device("cuda", 0)
    groups = expert_matmuls.Groups(torch.tensor(COUNTS, device=device))
    check_three_matmuls(recipe, inputs_first, groups, 2**-6, 7, dtype=torch.bfloat16, device=device)
    assert ("sizes" not in vars(groups)) == (kernels == "triton" and devices.has_fp8_units(device))


@pytest.mark.parametrize("inputs_first", [False, True])
def test_second_derivatives_and_transforms_follow_the_dense_stack(inputs_first):
    (_, weight), counts = stack("current"), torch.tensor(COUNTS)
    x = rounded_to_fp8(
        torch.randn(sum(COUNTS) + 7, 144 if inputs_first else 160), torch.float8_e4m3fn
    ).float()
    results = []
    for each in (weight, weight.dequantize().requires_grad_()):

        def loss(rows, each=each):
            return grouped_linear(rows, each, counts, inputs_first=inputs_first).square().sum()

        rows = x.clone().requires_grad_()
        grads = torch.autograd.grad(loss(rows), (rows, each), create_graph=True)
        seconds = torch.autograd.grad(sum(grad.square().sum() for grad in grads), (rows, each))
        results.append([*grads, *seconds, torch.func.grad(loss)(x)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 0.1 * expected.norm()  # the outer backward rounds to E5M2


@pytest.mark.parametrize(
    ("rows", "counts", "message"),
    [(2, [3, 1, 0, 0, 0, 0], "add up to 4, for 2 rows"), (2, [1, 1], "6 experts")],
)
def test_counts_that_do_not_fit_are_refused(rows, counts, message):
    with pytest.raises(fd.UsageError, match=message):
        grouped_linear(torch.ones(rows, 160), stack("current")[1], torch.tensor(counts))


@pytest.mark.parametrize("recipe", RECIPES)
def test_reading_some_experts_decodes_only_those(monkeypatch, recipe):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    _, weight = stack(recipe)
    whole = weight.dequantize()
    for select, experts in [
        (lambda t: t[3], 1),
        (lambda t: t[-1].t()[5:, ::3], 1),
        (lambda t: t[1:4:2, -1], 3),
        (lambda t: t.view(-1)[2 * 144 * 160 - 1 : 2 * 144 * 160 + 1], 2),
        (lambda t: t[:, 7], 6),
    ]:
        with mock.patch.object(reference, "dequantize", wraps=reference.dequantize) as decode:
            assert_same_bits(select(weight).clone(), select(whole))
        assert [len(call.args[0]) for call in decode.call_args_list] == [experts]
