"""The software codec against torch's own casts."""

import pytest
import torch

from fp8_distopt.kernels import reference
from fp8_distopt.recipes import E4M3, E5M2
from tests.oracle import assert_same_bits

formats = pytest.mark.parametrize("fmt", [E4M3, E5M2], ids=lambda fmt: fmt.name)


def hard_floats():
    """Each of FP32's upper halves, with the lower halves that decide a tie, and with a random one."""
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    noise = torch.randint(2**16, upper.shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    return torch.cat([upper, upper | 1, upper | 0xFFFF, upper | noise]).view(torch.float32)


def torchs_codes(values, fmt):
    clamped = torch.where(values.isnan(), values, values.clamp(-fmt.max_value, fmt.max_value))
    return clamped.to(fmt.dtype).view(torch.uint8)


def assert_decodes_like_torch(values, fmt):
    expected = torch.arange(256, dtype=torch.uint8).view(fmt.dtype).float()
    assert torch.equal(values.isnan(), expected.isnan())
    assert_same_bits(values[~expected.isnan()], expected[~expected.isnan()])


@formats
def test_encoding_is_torchs_saturating_cast(fmt):
    assert_same_bits(reference.encode(hard_floats(), fmt), torchs_codes(hard_floats(), fmt))


@formats
def test_every_byte_decodes_as_in_torch(fmt):
    assert_decodes_like_torch(reference.decode(torch.arange(256, dtype=torch.uint8), fmt), fmt)
