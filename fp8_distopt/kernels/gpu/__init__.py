"""Triton kernels for CUDA, ROCm and XPU. This file chooses their grids and launches them."""

from __future__ import annotations

from typing import Any

import torch

from fp8_distopt.kernels.gpu import casts, gradients, step
from fp8_distopt.kernels.interface import TILE, Delay, MatrixTable, Quantized, RoundingSeed, ScaleTable, Shard
from fp8_distopt.layout import CHUNK
from fp8_distopt.recipes import E4M3, Block, Fp8Format
from fp8_distopt.runtime import devices

# Fused multiply-adds would round differently from the other back ends, and memory is the limit anyway.
COMPILER_OPTIONS = {"enable_fp_fusion": False}

# How much a program takes, as tuned on an H100. ROWS counts chunks.
_ADAM = {"ROWS": 4, "num_warps": 4}
_RECAST = {"PASSES": 16, "ROWS": 8, "num_warps": 4}
_GRADS = {"ROWS": 8, "num_warps": 4}
_RUN = {"BLOCK": 8192, "num_warps": 8}
_SMALL_TILE = {"SIDE": 64, "num_warps": 4}
_MX_TILE = {"SIDE": 64, "num_warps": 2}
_LARGE_TILE = {"SIDE": TILE, "num_warps": 8}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """BF16 travels as int16."""
    if all(grid):
        arguments = tuple(
            a.view(torch.int16) if getattr(a, "dtype", None) == torch.bfloat16 else a for a in arguments
        )
        with devices.made_current(arguments[0].device):
            run(kernel, grid, *arguments, **constants, **COMPILER_OPTIONS)


def run(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel[grid](*arguments, **constants)


def sum_squares(grad: torch.Tensor, out: torch.Tensor) -> None:
    launch(step.sum_squares, _cover(len(grad), _GRADS["ROWS"]), grad, out, len(grad), **_GRADS)


def adam(shard: Shard, coefficients: torch.Tensor, steps: torch.Tensor, table: ScaleTable) -> None:
    chunks = len(shard.owners)
    state = (shard.grad, shard.master, *shard.state, shard.state_scales)
    arguments = (shard.owners, shard.places, coefficients, steps, *state, shard.weight, shard.own_scales)
    launch(step.adam, _cover(chunks, _ADAM["ROWS"]), *arguments, *table, chunks, **_scaling(shard), **_ADAM)


def recast(shard: Shard, table: ScaleTable) -> None:
    chunks = len(shard.owners)
    arguments = (shard.owners, shard.places, shard.master, shard.state_scales, shard.weight, *table[:2])
    launch(
        step.recast,
        _cover(chunks, _RECAST["PASSES"] * _RECAST["ROWS"]),
        *arguments,
        chunks,
        SCALE_COLUMNS=shard.state_scales.shape[1],
        **_scaling(shard),
        **_RECAST,
    )


def transpose(data: torch.Tensor, cache: torch.Tensor, table: MatrixTable) -> None:
    tiles = (len(table.tile_matrix),)
    launch(casts.transpose, tiles, data, cache, table.matrices, table.tile_matrix, **_LARGE_TILE)


def requantize(buffers: Quantized, table: MatrixTable, fmt: Fp8Format) -> None:
    tiles, cast = (len(table.tile_matrix),), _cast(fmt, table.matrices.device)
    launch(casts.requantize, tiles, *buffers, table.matrices, table.tile_matrix, **cast, **_LARGE_TILE)


def quantize(
    x: torch.Tensor,
    fmt: Fp8Format,
    *,
    data: bool,
    transposed: bool,
    block: Block | None = None,
    delay: Delay | None = None,
) -> Quantized:
    result = Quantized.empty(x, block, data, transposed)
    values, cast = x.detach().contiguous(), _cast(fmt, x.device)
    if block is not None:
        strides = [n for scale in result[1::2] for n in ((0, 0) if scale is None else scale.stride())]
        tile = _block_tile(block, x.device)
        launch(casts.cast_blocks, _tiles(x, tile), values, *result, *x.shape, *strides, **cast, **tile)
        return result
    scale = result.scale if data else result.transposed_scale
    if scale is not None and not x.numel():
        scale.fill_(1)
    amax_bits, (delayed, recorded) = x.new_zeros(1, dtype=torch.int32), delay or (None, None)
    launch(casts.amax, _cover(x.numel(), _RUN["BLOCK"]), values, amax_bits, delayed, x.numel(), **_RUN)
    arguments = (values, amax_bits, delayed, recorded, scale, result.data, result.transposed, *x.shape)
    launch(casts.cast_and_transpose, _tiles(x, _SMALL_TILE), *arguments, **cast, **_SMALL_TILE)
    return result


def dequantize(
    data: torch.Tensor, scale: torch.Tensor, fmt: Fp8Format, dtype: torch.dtype, block: Block | None = None
) -> torch.Tensor:
    values, numel = data.new_empty(data.shape, dtype=dtype), data.numel()
    if block is None:
        launch(
            casts.dequantize,
            _cover(numel, _RUN["BLOCK"]),
            data,
            scale,
            values,
            numel,
            E4M3=fmt == E4M3,
            **_RUN,
        )
    else:
        arguments = (data, scale, values, *data.shape, *scale.stride())
        tile = _block_tile(block, data.device)
        launch(casts.dequantize_blocks, _tiles(data, tile), *arguments, E4M3=fmt == E4M3, **tile)
    return values


def accumulate(
    target: torch.Tensor, addend: torch.Tensor, steps: torch.Tensor, owner: int, salt: int
) -> None:
    numel = len(target)
    launch(
        gradients.accumulate,
        _cover(numel, _GRADS["ROWS"] * CHUNK),
        target,
        addend,
        steps,
        owner,
        salt,
        numel,
        **_GRADS,
    )


def encode_wire(grads: torch.Tensor, wire: torch.Tensor, rank: int) -> None:
    ranks, chunks, _ = grads.shape
    grid, hardware = (*_cover(chunks, _GRADS["ROWS"]), ranks - 1), devices.casts_fp8_exactly(wire.device)
    launch(gradients.encode_wire, grid, grads, wire, wire.shape[1], chunks, rank, HARDWARE=hardware, **_GRADS)


def sum_wire(
    wire: torch.Tensor, own: torch.Tensor, rank: int, out: torch.Tensor, add: bool, seed: RoundingSeed
) -> None:
    arguments = (wire, own, out, *seed[:3], wire.shape[1], len(own), rank, seed.salt)
    launch(
        gradients.sum_wire, _cover(len(own), _GRADS["ROWS"]), *arguments, RANKS=len(wire), ADD=add, **_GRADS
    )


def _cover(count: int, size: int) -> tuple[int]:
    return (-(-count // size),)


def _tiles(matrix: torch.Tensor, tile: dict[str, int]) -> tuple[int]:
    (down,), (across,) = (_cover(size, tile["SIDE"]) for size in matrix.shape)
    return (down * across,)


def _block_tile(block: Block, device: torch.device) -> dict[str, int]:
    small = (
        _MX_TILE if devices.casts_fp8_exactly(device) else _SMALL_TILE
    )  # integer casts need more registers
    tile = small if block.columns <= small["SIDE"] else _LARGE_TILE
    return {"HEIGHT": block.rows, "WIDTH": block.columns, **tile}


def _cast(fmt: Fp8Format | None, device: torch.device) -> dict[str, bool]:
    return {"E4M3": fmt == E4M3, "HARDWARE": fmt is not None and devices.casts_fp8_exactly(device)}


def _scaling(shard: Shard) -> dict[str, int]:
    rows, columns = shard.block or (0, 0)
    return {"BLOCK_ROWS": rows, "BLOCK_COLUMNS": columns, **_cast(shard.fp8_format, shard.weight.device)}
