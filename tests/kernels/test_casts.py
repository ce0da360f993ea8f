import math

import pytest
import torch

from fp8_distopt.kernels.interface import MatrixTable
from fp8_distopt.recipes import E4M3, E5M2
from tests.oracle import assert_same_bits, expected_cast, expected_scale

formats = pytest.mark.parametrize("fmt", [E4M3, E5M2], ids=lambda fmt: fmt.name)


def hard_values(dtype):
    """Every finite code of `dtype`, every tie between two, and the FP32 neighbours of both."""
    integer = {1: torch.uint8, 2: torch.int16}[dtype.itemsize]
    codes = torch.arange(2 ** (8 * dtype.itemsize - 1)).to(integer).view(dtype).double()
    codes = codes[codes.isfinite()]
    points = torch.cat([codes, (codes[1:] + codes[:-1]) / 2]).float()
    values = torch.cat([points, points.nextafter(codes.max().float()), points.nextafter(torch.tensor(0.0))])
    return torch.cat([values, -values])


@formats
@pytest.mark.parametrize("scale", [1.0, 2.0**-40, 2.0**30])
def test_casts_equal_torchs_on_every_code_tie_and_subnormal(kernels, device, fmt, scale):
    values = hard_values(fmt.dtype).view(2, -1)
    cast = kernels.quantize((values * scale).to(device), fmt, data=True, transposed=False)
    assert cast.scale.item() == scale
    assert_same_bits(cast.data, values.to(fmt.dtype).view(torch.uint8))


@formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_byte_decodes_as_in_torch(kernels, device, fmt, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    actual = kernels.dequantize(codes.to(device), torch.tensor(2.0**-10, device=device), fmt, dtype).cpu()
    expected = (codes.view(fmt.dtype).float() * 2.0**-10).to(dtype)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits(actual[~actual.isnan()], expected[~expected.isnan()])


@formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 16), (37, 48), (144, 272), (0, 16)])
def test_both_orientations_hold_the_same_cast(kernels, device, fmt, dtype, shape):
    x = (torch.randn(shape[::-1]) * 3).to(dtype).t()
    codes, scale = expected_cast(x, fmt.dtype)
    for strided in (x, x.contiguous()):
        cast = kernels.quantize(strided.to(device), fmt, data=True, transposed=True)
        assert cast.scale.item() == scale
        assert cast.data.is_contiguous() and cast.transposed.is_contiguous()
        assert_same_bits(cast.data, codes)
        assert_same_bits(cast.transposed, codes.t())


@formats
def test_the_scale_is_the_smallest_power_of_two_that_fits(kernels, device, fmt):
    top = torch.tensor(fmt.max_value)
    edges = [0.0, 1e-44, 1e-38, 1.0, 1.75, 3.4e38, top.item(), top.nextafter(2 * top).item()]
    for amax in torch.tensor(edges).tolist():
        x = torch.tensor([[0.0, -amax]], device=device)
        scale = kernels.quantize(x, fmt, data=True, transposed=False).scale
        assert scale.item() == expected_scale(amax, fmt.dtype), amax


@formats
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_non_finite_value_is_not_hidden_by_saturation(kernels, device, fmt, bad):
    x = torch.ones(80, 64, device=device)
    x[77, 5] = bad
    cast = kernels.quantize(x, fmt, data=True, transposed=False)
    assert kernels.dequantize(cast.data, cast.scale, fmt, torch.float32).isnan().all()


def test_transposes_touch_only_their_own_bytes(kernels, device):
    entries = [(256, 0, 16, 16), (512, 256, 144, 48), (8192, 7424, 32, 400), (32768, 20224, 256, 128)]
    data = torch.randint(0, 256, (70_000,), dtype=torch.uint8)
    expected = torch.full((54_000,), 7, dtype=torch.uint8)
    cache = expected.to(device, copy=True)
    kernels.transpose(data.to(device), cache, MatrixTable.build(entries, device))
    for start, cache_start, rows, columns in entries:
        matrix = data[start : start + rows * columns].view(rows, columns)
        expected[cache_start : cache_start + rows * columns] = matrix.t().flatten()
    assert_same_bits(cache, expected)
