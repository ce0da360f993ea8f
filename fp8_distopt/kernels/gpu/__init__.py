"""Triton kernels for CUDA, ROCm and XPU. This file chooses their grids and launches them."""

from __future__ import annotations

from typing import Any

import torch

from fp8_distopt import devices
from fp8_distopt.kernels.gpu import casts, step
from fp8_distopt.kernels.interface import TILE, MatrixTable, Quantized, Shard
from fp8_distopt.recipes import E4M3, Fp8Format

# Fused multiply-adds would round differently from the other back ends, and memory is the limit anyway.
COMPILER_OPTIONS = {"enable_fp_fusion": False}

_ADAM_ROWS = 8
_LIGHT_ROWS = 32  # for kernels that hold one array, not four
_BLOCK = 8192
_CAST_SIDE = 64


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    with devices.made_current(arguments[0].device):
        kernel[(programs,)](*arguments, **constants, **COMPILER_OPTIONS)


def sum_squares(grad: torch.Tensor, out: torch.Tensor) -> None:
    chunks = grad.shape[0]
    launch(step.sum_squares, _cover(chunks, _LIGHT_ROWS), grad, out, chunks, ROWS=_LIGHT_ROWS, num_warps=8)


def adam(shard: Shard, coefficients: torch.Tensor, amax: torch.Tensor) -> None:
    chunks = shard.owners.shape[0]
    state = (shard.grad, shard.master, shard.exp_avg, shard.exp_avg_sq, _storable(shard.weight))
    arguments = (shard.owners, coefficients, *state, amax.view(torch.int32), chunks)
    cast = _cast(shard.fp8_format, amax.device)
    launch(step.adam, _cover(chunks, _ADAM_ROWS), *arguments, ROWS=_ADAM_ROWS, **cast, num_warps=8)


def recast(shard: Shard, multipliers: torch.Tensor) -> None:
    chunks = shard.owners.shape[0]
    arguments = (shard.owners, multipliers, shard.master, shard.weight, chunks)
    cast = _cast(shard.fp8_format, multipliers.device)
    launch(step.recast, _cover(chunks, _LIGHT_ROWS), *arguments, ROWS=_LIGHT_ROWS, **cast, num_warps=8)


def transpose(data: torch.Tensor, cache: torch.Tensor, table: MatrixTable) -> None:
    tiles = table.tile_matrix.shape[0]
    launch(casts.transpose, tiles, data, cache, table.matrices, table.tile_matrix, SIDE=TILE, num_warps=8)


def quantize(x: torch.Tensor, fmt: Fp8Format, *, data: bool, transposed: bool) -> Quantized:
    rows, columns = x.shape
    result = Quantized.empty(x, data, transposed)
    if not x.numel():
        result.scale.fill_(1)
        return result
    values, amax_bits = _storable(x.detach().contiguous()), x.new_zeros(1, dtype=torch.int32)
    launch(casts.amax, _cover(x.numel(), _BLOCK), values, amax_bits, x.numel(), BLOCK=_BLOCK, num_warps=8)
    tiles = _cover(rows, _CAST_SIDE) * _cover(columns, _CAST_SIDE)
    arguments = (values, amax_bits, result.scale, result.data, result.transposed, rows, columns)
    launch(casts.cast_and_transpose, tiles, *arguments, SIDE=_CAST_SIDE, **_cast(fmt, x.device), num_warps=4)
    return result


def dequantize(data: torch.Tensor, scale: torch.Tensor, fmt: Fp8Format, dtype: torch.dtype) -> torch.Tensor:
    values = data.new_empty(data.shape, dtype=dtype)
    if numel := data.numel():
        arguments = (data, scale, _storable(values), numel)
        launch(
            casts.dequantize, _cover(numel, _BLOCK), *arguments, BLOCK=_BLOCK, E4M3=fmt == E4M3, num_warps=8
        )
    return values


def _cover(count: int, size: int) -> int:
    return -(-count // size)


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor


def _cast(fmt: Fp8Format | None, device: torch.device) -> dict[str, bool]:
    return {"E4M3": fmt == E4M3, "HARDWARE": fmt is not None and devices.casts_fp8_exactly(device)}
