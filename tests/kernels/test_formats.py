"""Low-precision masters and moments, and block scales inside the Adam kernel."""

import math

import pytest
import torch

import fp8_distopt as fd
from fp8_distopt.kernels import interface as columns
from fp8_distopt.kernels import reference
from fp8_distopt.kernels.reference import state
from fp8_distopt.layout import CHUNK
from fp8_distopt.precision import PRESETS
from fp8_distopt.recipes import E4M3, MX_BLOCK, Block
from tests.kernels.conftest import ALL_BACK_ENDS
from tests.kernels.rounding import specified_noise, specified_rounding
from tests.kernels.test_casts import hard_values, uneven
from tests.kernels.test_step import (
    BETAS,
    DECAY,
    EPS,
    LR,
    OWNERS,
    STEP,
    as_chunks,
    copy_of,
    make_coefficients,
    make_shard,
    make_table,
    run_adam,
    tensor_of,
)
from tests.oracle import assert_same_bits, expected_block_cast, per_element, scales_in_fp32

CASES = pytest.mark.parametrize(
    ("stored", "preset"),
    [(E4M3, "compact"), (E4M3, "balanced"), (torch.bfloat16, "compact"), (torch.float32, "balanced")],
    ids=lambda value: getattr(value, "name", str(value)),
)


def spacing(stored, exact):
    """The distance between the two values of a format on either side of `exact`, or a little more."""
    top = exact.abs().amax(dim=1, keepdim=True)
    if stored == torch.int16:
        return top * 2.0**-14
    if stored == torch.int8:
        return (2 * 127 * (exact.abs() / top).sqrt() + 1) * top / 127**2
    if stored == torch.uint8:
        return 4 * (255 * (exact / top) ** 0.25 + 1) ** 3 * top / 255**4
    return exact.abs() * torch.finfo(stored).eps


def adamw_step(shard, chunks):
    """Return the master and both moments of some chunks after a step of torch's AdamW in FP64."""
    param, *moments = (values[chunks].double() for values in state.decode(shard))
    param.grad = shard.grad[chunks].double() / 2
    adamw = torch.optim.AdamW([param], LR, BETAS, EPS, DECAY)
    adamw.state[param] = {"step": torch.tensor(STEP - 1.0), "exp_avg": moments[0], "exp_avg_sq": moments[1]}
    adamw.step()
    return param, *moments


@CASES
def test_each_value_is_an_unbiased_rounding_of_adamws_result(kernels, device, stored, preset):
    shard = make_shard(stored, torch.randn(len(OWNERS), CHUNK), OWNERS, device, PRESETS[preset])
    before, coefficients, active = copy_of(shard), make_coefficients(shard), shard.param_ids != 1
    coefficients[1, columns.ACTIVE] = 0
    run_adam(kernels, shard, coefficients)

    param, *moments = adamw_step(before, active)
    dtypes = [
        shard.master.dtype if shard.fp8_format else torch.float32,
        shard.state[0].dtype,
        shard.state[1].dtype,
    ]
    for dtype, actual, exact in zip(dtypes, state.decode(shard), (param, *moments), strict=True):
        error = (actual[active] - exact) / (spacing(dtype, exact) + 2e-6)
        assert error.abs().max() <= 1
        assert dtype == torch.float32 or (error * exact.sign()).mean().abs() < 0.02
    for key in ("master", "exp_avg", "exp_avg_sq", "state_scales", "weight"):
        assert_same_bits(tensor_of(shard, key)[~active], tensor_of(before, key)[~active])
    master = state.decode(shard)[0][active]
    cast = (
        (master * 64).clamp(-448, 448).to(E4M3.dtype).view(torch.uint8)
        if shard.fp8_format
        else master.to(stored)
    )
    assert_same_bits(shard.weight[active], cast)


@CASES
def test_stochastic_rounding_uses_the_specified_noise(kernels, device, stored, preset):
    shard = make_shard(stored, torch.randn(len(OWNERS), CHUNK), OWNERS, device, PRESETS[preset])
    exact = adamw_step(copy_of(shard), slice(None))
    seed = columns.RoundingSeed(shard.param_ids, shard.chunk_ids, torch.full((4,), STEP), 0)
    run_adam(kernels, shard, make_coefficients(shard))
    dtypes = [
        shard.master.dtype if shard.fp8_format else torch.float32,
        *(slot.dtype for slot in shard.state),
    ]
    for column, actual in enumerate(state.decode(shard)):
        if dtypes[column] != torch.float32:
            scale, noise = shard.state_scales[:, column, None].cpu().double(), specified_noise(seed, column)
            expected, margin = specified_rounding(exact[column].cpu(), dtypes[column], scale, noise)
            clear = margin > 0.02  # FP32 arithmetic may tip the others
            assert clear.float().mean() > 0.9
            torch.testing.assert_close(actual.cpu().double()[clear], expected[clear], rtol=1e-6, atol=1e-7)


@CASES
@pytest.mark.parametrize("back_end", [name for name in ALL_BACK_ENDS if name != "torch"])
def test_every_backend_rounds_like_the_cpu_reference(kernels, device, stored, preset):
    shards = []
    for back_end, chunk_id in ((kernels, device), (reference, torch.device("cpu"))):
        torch.manual_seed(1)
        shards.append(make_shard(stored, torch.randn(len(OWNERS), CHUNK), OWNERS, chunk_id, PRESETS[preset]))
        run_adam(back_end, shards[-1], make_coefficients(shards[-1]))
    for key in ("exp_avg", "exp_avg_sq"):
        assert_same_bits(tensor_of(shards[0], key), tensor_of(shards[1], key))
    # torch's own square root on the CPU is sometimes one ulp off, which can tip a rounding.
    ours, theirs = (state.decode(shard)[0].cpu() for shard in shards)
    assert ((ours - theirs).abs() > 1e-6).float().mean() < 0.002


def test_a_second_moment_never_rounds_to_zero_and_padding_stays_zero(kernels, device):
    shard = make_shard(E4M3, torch.zeros(2, CHUNK), [0, 0], device, PRESETS["compact"])
    for tensor in (shard.grad, shard.master, shard.state[0], shard.state[1]):
        tensor.zero_()
    shard.grad[0, :2] = torch.tensor([1.0, 1e-12])
    run_adam(kernels, shard, make_coefficients(shard))
    master, exp_avg, exp_avg_sq = (values.view(-1) for values in state.decode(shard))
    assert exp_avg_sq[1] > 0
    assert not any(values[2:].any() for values in (master, exp_avg, exp_avg_sq))


def test_a_bf16_weight_and_its_remainder_are_exactly_fp32():
    subnormals = torch.arange(0, 2**18, 2**10 - 1, dtype=torch.int32).view(torch.float32)
    master = torch.cat(
        [hard_values(torch.bfloat16), subnormals, -subnormals, torch.tensor([1 + 2**-20, math.inf])]
    )
    weight, remainder = state.split(master)
    assert_same_bits(state.join(weight, remainder), master)
    to_even = master.bfloat16()
    assert torch.equal((weight.double() - master).abs()[:-1], (to_even.double() - master).abs()[:-1])
    assert state.join(*state.split(torch.tensor([math.nan]))).isnan()


@pytest.mark.usefixtures("many_values")
def test_a_remainder_gives_the_step_of_an_fp32_master(kernels, device):
    values = hard_values(torch.bfloat16)
    master = as_chunks(values[(values.abs() > 1e-30) & (values.abs() < 1e30)][::7])
    shards = []
    for precision in (fd.Precision(master="remainder"), fd.Precision()):
        torch.manual_seed(1)
        shards.append(make_shard(torch.bfloat16, master, [0] * len(master), device, precision))
    short, plain = shards
    torch._foreach_copy_([short.grad, *short.state], [plain.grad, *plain.state])
    torch._foreach_copy_([short.weight, short.master], state.split(plain.master))

    coefficients = make_coefficients(plain, lr=0)
    for shard in shards:
        run_adam(kernels, shard, coefficients)
    assert_same_bits(state.decode(short)[0].cpu()[master != 0], master[master != 0])

    coefficients[:, columns.DECAY] = 2  # every tie lands on another tie
    for shard in shards:
        run_adam(kernels, shard, coefficients)
    joined = state.decode(short)[0]
    assert_same_bits(short.weight, plain.weight)
    assert_same_bits(short.weight, joined.bfloat16())
    rounds_down_to_even = (plain.master.view(torch.int32) & 0x1FFFF) == 0x8000
    assert rounds_down_to_even.any()
    assert torch.equal(plain.master.view(torch.int32) - joined.view(torch.int32), rounds_down_to_even.int())


def test_a_stale_remainder_does_not_corrupt_a_zeroed_weight(kernels, device):
    shard = make_shard(torch.bfloat16, torch.zeros(1, CHUNK), [0], device, fd.Precision(master="remainder"))
    run_adam(kernels, shard, make_coefficients(shard, lr=0))
    assert not shard.weight.any() and state.decode(shard)[0].abs().max() < 1e-38


@pytest.mark.parametrize("block", [Block(128, 128), MX_BLOCK], ids=str)
def test_blocks_that_cross_chunks_find_their_slots(kernels, device, block):
    """The shard starts inside a 144x272 matrix, and ends in its padding."""
    matrix, skipped, first = uneven(144, 272), 5, 4
    grid = block.grid(*matrix.shape)
    whole = torch.cat([matrix.view(-1, CHUNK), torch.zeros(2, CHUNK)])
    shard = make_shard(E4M3, whole[skipped:], [1] * (len(whole) - skipped), device, block=block)
    shard.chunk_ids.add_(skipped)
    table = make_table(
        device, 1.0, [(0, 1, 1, 1), (first, 144, 17, 1), (0, 1, 1, 1), (0, 1, 1, 1)], first + math.prod(grid)
    )
    table.multipliers[first:] = 2.0 ** torch.randint(-3, 4, grid).view(-1)

    def expected_codes():
        scaled = matrix * per_element(table.multipliers[first:].view(grid).cpu(), block, matrix.shape)
        return scaled.clamp(-448, 448).to(E4M3.dtype).view(torch.uint8).view(-1, CHUNK)[skipped:]

    run_adam(kernels, shard, make_coefficients(shard, lr=0), table)
    assert_same_bits(shard.weight[:-2], before := expected_codes())
    matrix.view(-1)[: skipped * CHUNK] = 0
    amaxes = torch.nn.functional.max_pool2d(matrix.abs()[None], tuple(block), ceil_mode=True).view(-1)
    assert torch.equal(table.amax_bits[first:].clamp(min=0).view(torch.float32).cpu(), amaxes)

    table.multipliers[first:] *= 4 * torch.randint(2, grid, device=device).view(-1)
    kernels.recast(shard, table)
    moved = (
        per_element(table.multipliers[first:].view(grid).cpu(), block, matrix.shape).reshape(-1, CHUNK) != 0
    )
    assert_same_bits(shard.weight[:-2], torch.where(moved[skipped:], expected_codes(), before))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # from Triton's interpreter
def test_a_non_finite_master_raises_only_the_amax_of_its_own_block(kernels, device):
    """With rows of 16, each of these blocks shares a vector of the CPU's kernel with another."""
    master = torch.full((16, 16), -0.0)
    master[0, 15], master[3, 0], master[4, 15], master[5, 0] = math.nan, -math.inf, -2, 1
    shard = make_shard(E4M3, master.view(1, CHUNK), [0], device, block=MX_BLOCK)
    table = make_table(device, 1.0, [(0, 16, 1, 1)] * 4, 16)
    run_adam(kernels, shard, make_coefficients(shard, lr=0), table)
    amaxes = table.amax_bits.view(torch.float32).cpu()
    torch.testing.assert_close(amaxes, master.abs().amax(1), rtol=0, atol=0, equal_nan=True)
    assert not amaxes.signbit().any()


def test_mxfp8_blocks_inside_chunks_are_scaled_by_the_adam_kernel(kernels, device):
    master, scales = uneven(5, CHUNK), torch.zeros(5, 8, dtype=torch.uint8, device=device)
    shard = make_shard(E4M3, master, [0] * 5, device, block=MX_BLOCK, local_scales=scales)
    run_adam(kernels, shard, make_coefficients(shard))
    codes, expected = expected_block_cast(shard.master, E4M3.dtype, MX_BLOCK)
    assert_same_bits(shard.weight, codes)
    assert_same_bits(scales_in_fp32(scales), expected)
