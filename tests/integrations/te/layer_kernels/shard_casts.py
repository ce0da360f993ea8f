"""The kernels with which Megatron's own optimizer casts a flat shard of a master into an FP8 weight."""

import torch
import torch.nn.functional as F

from tests.integrations.te import kernels

_MX_BLOCKS = (1, 32), (32, 1)


def _block_amax(shard, amax, shape, start, block):
    whole = F.pad(shard.abs().float(), (start, shape[0] * shape[1] - start - len(shard)))
    largest = F.max_pool2d(whole.view(1, *shape), block, ceil_mode=True)[0]
    amax[: largest.shape[0], : largest.shape[1]] = largest


def _cast(shard, codes, scales, shape, start, block, dtype):
    own = kernels._spread(scales, block, shape).flatten().narrow(0, start, len(shard))
    codes.view(torch.uint8).copy_(kernels._codes(shard.float() * own, dtype))


def compute_amax(shard, amax):
    amax.copy_(shard.abs().amax())


def multi_tensor_compute_scale_and_scale_inv(chunk_size, skip, lists, fp8_max, power_of_two, least):
    for amax, scale, inverse in zip(*lists, strict=True):
        amax = amax.clamp(min=least)
        scale.copy_(torch.full_like(amax, fp8_max).div(amax).masked_fill(amax == 0, 1))
        if power_of_two:
            scale.view(torch.int32).bitwise_and_(0x7F800000)
        torch.reciprocal(scale, out=inverse)


def multi_tensor_compute_scale_inv_e8m0(chunk_size, skip, lists):
    for amax, exponent in zip(*lists, strict=True):
        exponent.copy_((amax.double() / 448).log2().ceil().add(127).clamp(min=0))


def fp8_block_scaling_compute_partial_amax(shard, amax, rows, columns, start, side):
    _block_amax(shard, amax, (rows, columns), start, (side, side))


def fp8_block_scaling_partial_cast(shard, codes, scales, rows, columns, start, side, dtype):
    _cast(shard, codes, scales, (rows, columns), start, (side, side), kernels.DTYPES[dtype.name])


def mxfp8_scaling_compute_partial_amax(shard, by_row, by_column, rows, columns, start):
    for amax, block in zip((by_row, by_column), _MX_BLOCKS, strict=True):
        _block_amax(shard, amax, (rows, columns), start, block)


def mxfp8_scaling_partial_cast(shard, by_row, by_column, row_scales, column_scales, rows, columns, start):
    for codes, exponents, block in zip(
        (by_row, by_column), (row_scales, column_scales), _MX_BLOCKS, strict=True
    ):
        scales = torch.exp2(127 - exponents.float())
        _cast(shard, codes, scales, (rows, columns), start, block, torch.float8_e4m3fn)


KERNELS = {name: value for name, value in vars().items() if callable(value) and not name.startswith("_")}
