"""Triton kernels for CUDA, ROCm and XPU. This file chooses their grids and launches them."""

from __future__ import annotations

from typing import Any

import torch

from fp8_distopt.kernels.gpu import casts, gradients, grouped, int4, muon, step
from fp8_distopt.kernels.gpu.segments import JoinedMatrices, JoinedShards, join_matrices, join_shards  # noqa: F401
from fp8_distopt.kernels.interface import (
    TILE,
    AdditionSeed,
    DelayedScaleState,
    MatrixTable,
    Operand,
    Quantized,
    RoundingSeed,
    ScaleTable,
    Shard,
    WireSeed,
)
from fp8_distopt.layout import CHUNK
from fp8_distopt.recipes import E4M3, Block, Fp8Format
from fp8_distopt.runtime import devices

# Fused multiply-adds would round differently from the other backends, and the kernels are memory-bound.
COMPILER_OPTIONS = {"enable_fp_fusion": False}

# The work per program, as tuned on an H100. ROWS counts chunks.
_ADAM = {"ROWS": 4, "num_warps": 4}
_RECAST = {"PASSES": 16, "ROWS": 8, "num_warps": 4}
_GRADS = {"ROWS": 8, "num_warps": 4}
_INT4 = {"ROWS": 4, "num_warps": 1}
_FLAT = {"BLOCK": 8192, "num_warps": 8}
_SMALL_TILE = {"SIDE": 64, "num_warps": 4}
_MX_TILE = {"SIDE": 64, "num_warps": 2}
_REQUANTIZE = {"SIDE": 32, "num_warps": 1}
_LARGE_TILE = {"SIDE": TILE, "num_warps": 8}
# Three stages fit the shared memory of an Ada GPU. A matmul's sums may be fused.
_MATMUL = {"ACROSS": 128, "num_stages": 3, "enable_fp_fusion": True}
_BY_ROWS = {"DOWN": 128, "num_warps": 8, **_MATMUL}
_BY_COLUMNS = {"DOWN": 64, "num_warps": 4, **_MATMUL}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launch a kernel unless its grid is empty. BF16 tensors are passed as int16."""
    if all(grid):
        arguments = tuple(
            a.view(torch.int16) if getattr(a, "dtype", None) == torch.bfloat16 else a for a in arguments
        )
        with devices.made_current(arguments[0].device):
            run(kernel, grid, *arguments, **COMPILER_OPTIONS | constants)


def run(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel[grid](*arguments, **constants)


def sum_squares(grad: torch.Tensor, out: torch.Tensor) -> None:
    launch(step.sum_squares, _grid(len(grad), _GRADS["ROWS"]), grad, out, None, len(grad), **_GRADS)


def sum_joined_squares(shards: Shard, squares: torch.Tensor) -> None:
    grid, extent = _cover(shards, _GRADS["ROWS"])
    launch(step.sum_squares, grid, shards.grad, squares, *extent, **_GRADS)


def adam(shard: Shard, coefficients: torch.Tensor, steps: torch.Tensor, table: ScaleTable) -> None:
    grid, extent = _cover(shard, _ADAM["ROWS"])
    state = (shard.grad, shard.master, *shard.state, shard.state_scales)
    ids = (shard.param_ids, shard.chunk_ids)
    arguments = (*ids, coefficients, steps, *state, shard.weight, shard.local_scales)
    launch(step.adam, grid, *arguments, *table, *extent, **_scaling(shard), **_ADAM)


def momentum(shard: Shard, coefficients: torch.Tensor, steps: torch.Tensor, direction: torch.Tensor) -> None:
    (grid, extent), ids = _cover(shard, _ADAM["ROWS"]), (shard.param_ids, shard.chunk_ids)
    arguments = (*ids, coefficients, steps, shard.grad, *shard.state, shard.state_scales, direction)
    launch(muon.momentum, grid, *arguments, *extent, **_ADAM)


def descend(
    shard: Shard, coefficients: torch.Tensor, steps: torch.Tensor, table: ScaleTable, direction: torch.Tensor
) -> None:
    (grid, extent), ids = _cover(shard, _ADAM["ROWS"]), (shard.param_ids, shard.chunk_ids)
    state = (direction, shard.master, shard.state_scales, shard.weight, shard.local_scales)
    arguments = (*ids, coefficients, steps, *state, *table, *extent)
    launch(muon.descend, grid, *arguments, **_scaling(shard), **_ADAM)


def recast(shard: Shard, table: ScaleTable) -> None:
    grid, extent = _cover(shard, _RECAST["PASSES"] * _RECAST["ROWS"])
    arguments = (shard.param_ids, shard.chunk_ids, shard.master, shard.state_scales, shard.weight, *table[:2])
    columns = shard.state_scales.shape[1]
    launch(step.recast, grid, *arguments, *extent, SCALE_COLUMNS=columns, **_scaling(shard), **_RECAST)


def transpose(data: torch.Tensor, cache: torch.Tensor, table: MatrixTable) -> None:
    tiles = (len(table.tile_matrix),)
    launch(casts.transpose, tiles, data, cache, *_matrix_tables(table), **_LARGE_TILE)


def requantize(buffers: Quantized, table: MatrixTable, fmt: Fp8Format) -> None:
    grid = (len(table.tile_matrix) * (TILE // _REQUANTIZE["SIDE"]) ** 2,)
    cast = _cast_args(fmt, table.matrices.device)
    launch(casts.requantize, grid, *buffers, *_matrix_tables(table), **cast, **_REQUANTIZE)


def quantize(
    x: torch.Tensor,
    fmt: Fp8Format,
    *,
    data: bool,
    transposed: bool,
    block: Block | None = None,
    delay: DelayedScaleState | None = None,
) -> Quantized:
    result = Quantized.empty(x, block, data, transposed)
    values, cast = x.detach().contiguous(), _cast_args(fmt, x.device)
    if block is not None:
        strides = [n for scale in result[1::2] for n in ((0, 0) if scale is None else scale.stride())]
        tile = _block_tile(block, x.device)
        launch(casts.cast_blocks, _tile_grid(x, tile), values, *result, *x.shape, *strides, **cast, **tile)
        return result
    scale = result.scale if data else result.transposed_scale
    if scale is not None and not x.numel():
        scale.fill_(1)
    (blocks,), (delayed, recorded) = _grid(x.numel(), _FLAT["BLOCK"]), delay or (None, None)
    parts = min(blocks, casts.MOST_AMAXES.value)
    amaxes = x.new_empty(parts, dtype=torch.int32)
    launch(casts.amax, (parts,), values, amaxes, delayed, x.numel(), **_FLAT)
    arguments = (values, amaxes, parts, delayed, recorded, scale, result.data, result.transposed, *x.shape)
    launch(casts.cast_and_transpose, _tile_grid(x, _SMALL_TILE), *arguments, **cast, **_SMALL_TILE)
    return result


def dequantize(
    data: torch.Tensor, scale: torch.Tensor, fmt: Fp8Format, dtype: torch.dtype, block: Block | None = None
) -> torch.Tensor:
    values, numel = data.new_empty(data.shape, dtype=dtype), data.numel()
    if block is None:
        grid = _grid(numel, _FLAT["BLOCK"])
        launch(casts.dequantize, grid, data, scale, values, numel, E4M3=fmt == E4M3, **_FLAT)
    else:
        arguments = (data, scale, values, *data.shape, *scale.stride())
        tile = _block_tile(block, data.device)
        launch(casts.dequantize_blocks, _tile_grid(data, tile), *arguments, E4M3=fmt == E4M3, **tile)
    return values


def multiply_rows(rows: Operand, stack: Operand, ends: torch.Tensor, out: torch.Tensor) -> None:
    experts, outputs, depth = stack.codes.shape
    grid = (*_grid(outputs, _BY_ROWS["ACROSS"]), len(out) // _BY_ROWS["DOWN"] + min(experts + 1, len(out)))
    tensors = (_as_fp8(rows), rows.scale, _as_fp8(stack), stack.scale, out, ends)
    sizes = (experts, len(out), outputs, depth, *_scale_strides(rows), *_scale_strides(stack))
    constants = {"EXPERTS": 1 << experts.bit_length(), "BLOCK_ROWS": stack.block.rows if stack.block else 1}
    launch(grouped.multiply_rows, grid, *tensors, *sizes, **_steps(rows), **constants, **_BY_ROWS)


def multiply_columns(
    a: Operand, b: Operand, ends: torch.Tensor, out: torch.Tensor, add: bool, seed: AdditionSeed | None = None
) -> None:
    experts, height, width = out.shape
    grid = (*_grid(width, _BY_COLUMNS["ACROSS"]), *_grid(height, _BY_COLUMNS["DOWN"]), experts)
    tensors = (_as_fp8(a), a.scale, _as_fp8(b), b.scale, out, ends, *(seed or (None, 0, 0)))
    sizes = (height, width, a.codes.shape[1], *_scale_strides(a), *_scale_strides(b))
    launch(grouped.multiply_columns, grid, *tensors, *sizes, **_steps(a), ADD=add, **_BY_COLUMNS)


def _as_fp8(operand: Operand) -> torch.Tensor:
    return operand.codes.view(operand.fmt.dtype)


def _scale_strides(operand: Operand) -> tuple[int, ...]:
    return (*operand.scale.stride(), *(() if operand.block else (0, 0)))


def _steps(operand: Operand) -> dict[str, int]:
    return {"STEP": operand.block.columns if operand.block else TILE, "BLOCKS": operand.block is not None}


def accumulate(
    target: torch.Tensor, addend: torch.Tensor, steps: torch.Tensor, param_id: int, salt: int
) -> None:
    grid = _grid(len(target), _GRADS["ROWS"] * CHUNK)
    launch(gradients.accumulate, grid, target, addend, steps, param_id, salt, len(target), **_GRADS)


def encode_wire(grads: torch.Tensor, wire: torch.Tensor, rank: int) -> None:
    ranks, chunks, _ = grads.shape
    grid = (*_grid(chunks, _GRADS["ROWS"]), ranks - (rank < ranks))
    hardware = devices.casts_fp8_exactly(wire.device)
    launch(gradients.encode_wire, grid, grads, wire, wire.shape[1], chunks, rank, HARDWARE=hardware, **_GRADS)


def encode_int4(grads: torch.Tensor, wire: torch.Tensor, rank: int, seed: WireSeed) -> None:
    ranks, chunks, _ = grads.shape
    grid = (*_grid(chunks, _INT4["ROWS"]), ranks - (rank < ranks))
    arguments = (grads, wire, seed.step, wire.shape[1], chunks, rank, seed.salt, seed.first_chunk)
    launch(int4.encode_int4, grid, *arguments, **_INT4)


def sum_wire(
    wire: torch.Tensor, own: torch.Tensor, rank: int, out: torch.Tensor, add: bool, seed: RoundingSeed
) -> None:
    arguments = (wire, own, out, *seed[:3], wire.shape[1], len(own), rank, seed.salt)
    work = _INT4 if wire.dtype == torch.int8 else _GRADS
    launch(gradients.sum_wire, _grid(len(own), work["ROWS"]), *arguments, RANKS=len(wire), ADD=add, **work)


def _grid(count: int, size: int) -> tuple[int]:
    return (-(-count // size),)


def _cover(shard: Shard, rows: int) -> tuple[tuple[int, ...], tuple[torch.Tensor | None, int]]:
    """Return the grid for programs of `rows` chunks, and the arguments `segments` and `chunks`."""
    if isinstance(shard, JoinedShards):
        return (*_grid(shard.segment_chunks, rows), len(shard.segments)), (shard.segments, 0)
    return _grid(len(shard.param_ids), rows), (None, len(shard.param_ids))


def _matrix_tables(table: MatrixTable) -> tuple[torch.Tensor | None, ...]:
    return table.matrices, table.tile_matrix, table.addresses if isinstance(table, JoinedMatrices) else None


def _tile_grid(matrix: torch.Tensor, tile: dict[str, int]) -> tuple[int]:
    (down,), (across,) = (_grid(size, tile["SIDE"]) for size in matrix.shape)
    return (down * across,)


def _block_tile(block: Block, device: torch.device) -> dict[str, int]:
    # Casts in integer arithmetic need more registers, and so more warps.
    small = _MX_TILE if devices.casts_fp8_exactly(device) else _SMALL_TILE
    tile = small if block.columns <= small["SIDE"] else _LARGE_TILE
    return {"HEIGHT": block.rows, "WIDTH": block.columns, **tile}


def _cast_args(fmt: Fp8Format | None, device: torch.device) -> dict[str, bool]:
    return {"E4M3": fmt == E4M3, "HARDWARE": fmt is not None and devices.casts_fp8_exactly(device)}


def _scaling(shard: Shard) -> dict[str, int]:
    rows, columns = shard.block or (0, 0)
    return {"BLOCK_ROWS": rows, "BLOCK_COLUMNS": columns, **_cast_args(shard.fp8_format, shard.weight.device)}
