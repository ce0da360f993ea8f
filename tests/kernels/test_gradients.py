import math

import pytest
import torch

from fp8_distopt.kernels.formats import fp8_wire_bytes
from fp8_distopt.kernels.interface import RoundingSeed
from fp8_distopt.layout import CHUNK
from tests.kernels.rounding import specified_bf16
from tests.kernels.test_casts import uneven
from tests.oracle import assert_same_bits, rounded_to_fp8

RANKS, CHUNKS, RANK = 3, 11, 1


def make_seed(device):
    chunk_ids = torch.arange(CHUNKS, dtype=torch.int32, device=device)
    return RoundingSeed(chunk_ids // 4, chunk_ids, torch.tensor([5, 6, 7], device=device), 12345)


def send_and_sum(kernels, grads, wire_dtype, out, add):
    wire = grads.view(RANKS, -1).bfloat16()
    if wire_dtype == torch.uint8:
        wire = grads.new_full((RANKS, fp8_wire_bytes(CHUNKS)), 255, dtype=torch.uint8)
        kernels.encode_wire(grads, wire, RANK)
    kernels.sum_wire(wire, grads[RANK], RANK, out, add, make_seed(grads.device))
    return out.cpu()


wires = pytest.mark.parametrize("wire_dtype", [torch.uint8, torch.bfloat16])


@wires
@pytest.mark.parametrize("add", [False, True])
def test_the_wire_rounds_each_other_rank_once_and_sums_in_fp32(kernels, device, wire_dtype, add):
    grads, earlier = uneven(RANKS * CHUNKS, CHUNK).view(RANKS, CHUNKS, CHUNK), torch.randn(CHUNKS, CHUNK)
    total = earlier.clone() if add else torch.zeros_like(earlier)
    for rank, part in enumerate(grads):
        sent = (
            part.bfloat16()
            if wire_dtype == torch.bfloat16
            else rounded_to_fp8(part, torch.float8_e4m3fn, (1, CHUNK))
        )
        total += part if rank == RANK else sent.float()
    assert_same_bits(send_and_sum(kernels, grads.to(device), wire_dtype, earlier.to(device), add), total)


@wires
def test_a_bf16_sum_is_rounded_without_bias_and_with_the_specified_noise(kernels, device, wire_dtype):
    grads = torch.full((RANKS, CHUNKS, CHUNK), 2.0**-11, dtype=torch.bfloat16)
    out = torch.ones(CHUNKS, CHUNK, dtype=torch.bfloat16)
    actual = send_and_sum(kernels, grads.to(device), wire_dtype, out.to(device, copy=True), True)
    assert (actual.double().mean() - 1) * 2**11 == pytest.approx(3, rel=0.15)
    assert_same_bits(actual, specified_bf16(out.double() + grads.double().sum(0), make_seed("cpu")))


@wires
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_non_finite_gradient_survives_the_wire(kernels, device, wire_dtype, bad):
    grads = torch.ones(RANKS, CHUNKS, CHUNK, dtype=torch.bfloat16, device=device)
    for rank in range(RANKS):
        grads[rank, 2 * rank, 7] = bad
    total = send_and_sum(kernels, grads, wire_dtype, grads[RANK], False)
    assert (~total.isfinite()).any(dim=1).nonzero().view(-1).tolist() == [0, 2, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_small_addends_are_not_lost_in_bf16(kernels, device, dtype):
    target, steps = torch.ones(3001, dtype=torch.bfloat16, device=device), torch.tensor([0, 9], device=device)
    addend = torch.full_like(target, 2.0**-10, dtype=dtype)
    addend[-1] = math.nan
    expected, chunk_ids = torch.ones(3000), torch.arange(-(-3001 // CHUNK))
    for salt in range(0, 8000, 1000):
        kernels.accumulate(target, addend, steps, 1, salt)
        seed = RoundingSeed(torch.ones_like(chunk_ids), chunk_ids, steps, salt)
        expected = specified_bf16(expected.double() + 2.0**-10, seed)
    assert (target[:-1].double().mean().item() - 1) * 2**10 == pytest.approx(8, rel=0.06)
    assert target[-1].isnan() and target[-1].view(torch.int16) == 0x7FC0
    assert_same_bits(target[:-1], expected)
