"""The reference kernels give the same bits on XLA as on the CPU, with no operator left to the host."""

import pytest
import torch

from fp8_distopt.kernels import reference
from fp8_distopt.kernels.formats import fp8_wire_bytes
from fp8_distopt.kernels.interface import DelayedScaleState, RoundingSeed
from fp8_distopt.kernels.reference import noise, state
from fp8_distopt.recipes import E4M3, E5M2, MX_BLOCK, Block
from fp8_distopt.runtime import bits
from tests.kernels.test_codec import assert_decodes_like_torch, formats, hard_floats, torchs_codes
from tests.oracle import assert_same_bits
from tests.xla.replicas import fallbacks, on_replicas


def on_xla(function, *tensors):
    before = fallbacks()
    (result,) = on_replicas(1, lambda rank, device: function(*(tensor.to(device) for tensor in tensors)))
    assert fallbacks() == before
    return result


def assert_same_on_both(function, *tensors):
    for actual, expected in zip(on_xla(function, *tensors), function(*tensors), strict=True):
        if expected.is_floating_point():  # a NaN's payload may differ
            assert torch.equal(actual.isnan(), expected.isnan())
            actual, expected = (tensor.masked_fill(tensor.isnan(), 0) for tensor in (actual, expected))
        assert_same_bits(actual, expected)


@formats
def test_the_codec_is_torchs_cast(fmt):
    def both_ways(values, codes):
        return reference.encode(values, fmt), reference.decode(codes, fmt)

    codes, values = on_xla(both_ways, hard_floats(), torch.arange(256, dtype=torch.uint8))
    assert_same_bits(codes, torchs_codes(hard_floats(), fmt))
    assert_decodes_like_torch(values, fmt)


@pytest.mark.parametrize(("fmt", "block"), [(E5M2, None), (E4M3, Block(128, 128)), (E4M3, MX_BLOCK)])
@pytest.mark.parametrize("outlier", [1e20, torch.inf, torch.nan])
def test_quantizing_keeps_outliers_and_shows_non_finite_values(fmt, block, outlier):
    def there_and_back(x):
        data, scale, transposed, transposed_scale = reference.quantize(
            x, fmt, data=True, transposed=True, block=block
        )
        return [
            reference.dequantize(data, scale, fmt, torch.float32, block),
            reference.dequantize(transposed, transposed_scale, fmt, torch.bfloat16, block),
        ]

    x = torch.randn(144, 48) * torch.logspace(-20, 5, 144)[:, None]
    x[130, 3] = outlier
    assert_same_on_both(there_and_back, x)


def test_a_delayed_scale_does_not_hide_an_infinity():
    def cast(x, scale, amax_bits):
        amax_bits = amax_bits.clone()
        codes = reference.quantize(
            x, E4M3, data=True, transposed=False, delay=DelayedScaleState(scale, amax_bits)
        ).data
        return reference.decode(codes, E4M3), amax_bits

    x = torch.randn(16, 16) * 1000
    x[1, 2] = torch.inf
    assert_same_on_both(cast, x, torch.tensor([0.5]), torch.tensor([-1], dtype=torch.int32))


def test_noise_remainders_and_the_wire():
    def run(values, grads, param_ids, steps):
        seed = RoundingSeed(param_ids, param_ids * 1000, steps, 2**31 - 2)
        wire = grads.new_zeros(2, fp8_wire_bytes(3), dtype=torch.uint8)
        reference.encode_wire(grads, wire, 0)
        summed = torch.zeros_like(grads[0])
        reference.sum_wire(wire, grads[0], 0, summed, False, seed)
        weight, remainder = state.split(state.nudge_ties(values))
        return noise.for_chunks(seed, 2), summed, weight, remainder, state.join(weight, remainder)

    grads = torch.randn(2, 3, 256).bfloat16()
    grads[1, 1, 7] = torch.inf
    values = hard_floats()
    values = values[values.abs() >= 2**-100]  # XLA flushes subnormal numbers to zero
    assert_same_on_both(
        run, values, grads, torch.arange(3, dtype=torch.int32), torch.tensor([1, 9, 2**24 + 1])
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_master_keeps_its_low_bits_unless_its_weight_was_written(dtype):
    master = torch.randn(256)
    weight = master.to(dtype)
    weight[::2] = 3.0
    expected = torch.where(torch.arange(256) % 2 == 0, 3.0, master)
    assert_same_bits(on_xla(state.apply_user_writes, master, weight), expected)


def test_integers_divide_exactly_beyond_a_floats_digits():
    dividends, divisors = torch.randint(2**31, (1000,)), torch.randint(1, 4096, (1000,))
    assert torch.equal(on_xla(bits.floor_divide, dividends, divisors), dividends // divisors)
