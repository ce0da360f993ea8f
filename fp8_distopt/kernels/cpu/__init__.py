"""Fused CPU kernels in Numba. This file hands tensors to the loops, which see only NumPy arrays."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch

from fp8_distopt.kernels.cpu import casts, codec, step, tiles
from fp8_distopt.kernels.cpu.runtime import launch
from fp8_distopt.kernels.interface import MatrixTable, Quantized, Shard
from fp8_distopt.recipes import Fp8Format


def sum_squares(grad: torch.Tensor, out: torch.Tensor) -> None:
    launch(step.sum_squares, grad.numpy(), out.numpy())


def adam(shard: Shard, coefficients: torch.Tensor, amax: torch.Tensor) -> None:
    tensors = (shard.owners, coefficients, shard.grad, shard.master, shard.exp_avg, shard.exp_avg_sq)
    arrays = [tensor.numpy() for tensor in tensors]
    if shard.fp8_format is not None:
        amax_bits = amax.numpy().view(np.uint32)
        launch(step.adam_fp8, *arrays, shard.weight.numpy(), amax_bits, codec.describe(shard.fp8_format))
    elif shard.weight.dtype == torch.bfloat16:
        launch(step.adam_bf16, *arrays, shard.weight.view(torch.uint16).numpy())
    elif shard.weight.dtype == torch.float16:
        launch(step.adam_fp16, *arrays, shard.weight.view(torch.uint16).numpy())
    else:
        launch(step.adam_plain, *arrays)


def recast(shard: Shard, multipliers: torch.Tensor) -> None:
    assert shard.fp8_format is not None
    arrays = [tensor.numpy() for tensor in (shard.owners, multipliers, shard.master, shard.weight)]
    launch(step.recast, *arrays, codec.describe(shard.fp8_format))


def transpose(data: torch.Tensor, cache: torch.Tensor, table: MatrixTable) -> None:
    launch(tiles.transpose, data.numpy(), cache.numpy(), table.matrices.numpy(), table.tile_matrix.numpy())


def quantize(x: torch.Tensor, fmt: Fp8Format, *, data: bool, transposed: bool) -> Quantized:
    values = x.detach().float().contiguous()
    codes = values.new_empty(values.shape, dtype=torch.uint8)
    scale = values.new_empty(())
    flat = (values.numpy().reshape(-1), codes.numpy().reshape(-1), scale.numpy().reshape(1))
    launch(casts.quantize, *flat, codec.describe(fmt), fmt.max_exponent)
    return Quantized(codes if data else None, _transposed(codes) if transposed else None, scale)


def dequantize(data: torch.Tensor, scale: torch.Tensor, fmt: Fp8Format, dtype: torch.dtype) -> torch.Tensor:
    values = data.new_empty(data.shape, dtype=torch.float32)
    flat = (data.numpy().reshape(-1), values.numpy().reshape(-1))
    launch(casts.dequantize, *flat, np.float32(scale.item()), codec.describe(fmt))
    return values.to(dtype)


def _transposed(codes: torch.Tensor) -> torch.Tensor:
    rows, columns = codes.shape
    if rows % tiles.BLOCK or columns % tiles.BLOCK or not codes.numel():
        return codes.t().contiguous()
    result = codes.new_empty(columns, rows)
    transpose(codes.view(-1), result.view(-1), _single_matrix(rows, columns))
    return result


@lru_cache(maxsize=256)
def _single_matrix(rows: int, columns: int) -> MatrixTable:
    return MatrixTable.build([(0, 0, rows, columns)], torch.device("cpu"))
