"""The two kernels around Muon's orthogonalization."""

import dataclasses
import math

import pytest
import torch

from fp8_distopt.kernels import interface as columns
from fp8_distopt.kernels import reference
from fp8_distopt.layout import CHUNK
from fp8_distopt.precision import PRESETS
from fp8_distopt.recipes import E4M3, MX_BLOCK
from tests.kernels.test_step import OWNERS, copy_of, make_shard, make_table
from tests.oracle import assert_same_bits
from tests.tiers import slow

LR, MOMENTUM, DECAY = 0.02, 0.9, 0.1


def for_muon(shard):
    formats = dataclasses.replace(shard.formats, state=shard.formats.state[:1])
    scales = shard.state_scales[:, :2].contiguous()
    return dataclasses.replace(shard, formats=formats, state=shard.state[:1], state_scales=scales)


def run_muon(kernels, shard, dtype):
    """Both kernels with nothing between them, which is Nesterov's SGD. Parameter 1 is unused."""
    row = {
        columns.ACTIVE: 1,
        columns.GRAD_SCALE: 0.5,
        columns.MIX1: 1 - MOMENTUM,
        columns.LOOKAHEAD: MOMENTUM,
        columns.MUON_DECAY: 1 - LR * DECAY,
        columns.MUON_LR: LR,
    }
    device = shard.grad.device
    coefficients = shard.grad.new_tensor([[row[c] for c in sorted(row)]] * 4, dtype=shard.formats.arithmetic)
    coefficients[1, columns.ACTIVE] = 0
    steps, table = torch.full((4,), 3, device=device), make_table(device)
    direction = torch.full_like(shard.grad, math.nan, dtype=dtype)
    kernels.momentum(shard, coefficients, steps, direction)
    kernels.descend(shard, coefficients, steps, table, direction)
    return direction, table


@pytest.mark.parametrize("stored", [torch.float32, *slow(torch.float64)], ids=str)
def test_the_formulas_are_torchs_and_an_unused_parameter_gets_a_zero_direction(kernels, device, stored):
    shard = for_muon(make_shard(stored, torch.randn(len(OWNERS), CHUNK), OWNERS, device))
    active = shard.param_ids != 1
    shard.grad[~active] = math.nan
    before = copy_of(shard)
    direction, _ = run_muon(kernels, shard, torch.float32)

    momentum = before.state[0].lerp(before.grad / 2, 1 - MOMENTUM)
    update = (before.grad / 2).lerp(momentum, MOMENTUM)
    master = before.master * (1 - LR * DECAY) - LR * update
    for actual, expected in ((shard.state[0], momentum), (direction, update.float()), (shard.master, master)):
        torch.testing.assert_close(actual[active], expected[active], rtol=1e-6, atol=1e-6)
    assert not direction[~active].any()
    assert_same_bits(shard.master[~active], before.master[~active])
    assert_same_bits(shard.state[0][~active], before.state[0][~active])


FORMATS = [
    (E4M3, "compact", torch.float32, False),
    *slow(
        (torch.bfloat16, "balanced", torch.bfloat16, False),
        (torch.float16, "full", torch.bfloat16, False),
        (E4M3, "compact", torch.float32, True),
    ),
]


@pytest.mark.parametrize(
    ("stored", "preset", "dtype", "is_mx"), FORMATS, ids=lambda v: getattr(v, "name", str(v))
)
def test_every_back_end_writes_the_references_bytes(kernels, device, stored, preset, dtype, is_mx):
    local_scales = torch.zeros(len(OWNERS), 8, dtype=torch.uint8, device=device)
    options = {"block": MX_BLOCK, "local_scales": local_scales} if is_mx else {}
    master = torch.randn(len(OWNERS), CHUNK)
    before = for_muon(make_shard(stored, master, OWNERS, device, PRESETS[preset], **options))
    results = []
    for back_end in (kernels, reference):
        direction, table = run_muon(back_end, shard := copy_of(before), dtype)
        written = [shard.master, *shard.state, shard.state_scales, shard.weight, direction, table.amax_bits]
        results.append(written + [shard.local_scales] * is_mx)
        assert not torch.equal(shard.weight, before.weight)
    for actual, expected in zip(*results, strict=True):
        assert_same_bits(actual, expected)
