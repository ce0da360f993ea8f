"""Byte transposes, 16 by 16 in vector registers."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from fp8_distopt.kernels.cpu.runtime import address_of, inline, kernel, on_the_stack, prefetcher
from fp8_distopt.kernels.interface import TILE

BLOCK = 16


def _generate_block(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """LLVM's generic shuffles, which become SSE unpacks on x86 and NEON zips on Arm."""
    row_type = ir.VectorType(ir.IntType(8), BLOCK)

    def row_address(first_argument: int, row: int) -> Any:
        array, start, stride = arguments[first_argument : first_argument + 3]
        offset = builder.add(start, builder.mul(stride, stride.type(row)))
        return builder.bitcast(
            address_of(context, builder, signature.args[first_argument], array, offset), row_type.as_pointer()
        )

    def interleave(left: Any, right: Any, first: int) -> Any:
        lanes = [first + lane // 2 + BLOCK * (lane % 2) for lane in range(BLOCK)]
        return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(ir.IntType(32), BLOCK), lanes))

    half = BLOCK // 2
    rows = [builder.load(row_address(0, row), align=1) for row in range(BLOCK)]
    for _ in range(4):  # each round rotates the 8 bits of (row, column) by one
        rows = [interleave(rows[row], rows[row + half], first) for row in range(half) for first in (0, half)]
    for row, vector in enumerate(rows):
        builder.store(vector, row_address(3, row), align=1)


def _typed_block(
    _context: Any, source: Any, start: Any, stride: Any, target: Any, target_start: Any, target_stride: Any
) -> Any:
    return types.void(source, types.int64, types.int64, target, types.int64, types.int64), _generate_block


_transpose_block = intrinsic(_typed_block)


_tile_on_the_stack, _prefetch_row = on_the_stack(TILE * TILE), prefetcher(TILE)


@inline
def _transpose_tile(data: Any, source: int, cache: Any, target: int, shape: Any, size: Any) -> None:
    """By way of the stack: rows that lie a power of two apart would evict each other half used."""
    (rows, columns), (height, width), tile = shape, size, _tile_on_the_stack(data)
    for row in range(0, height, BLOCK):
        for line in range(row, row + BLOCK):
            _prefetch_row(data, source + line * columns + TILE)
            _prefetch_row(cache, target + line * rows)
        for column in range(0, width, BLOCK):
            _transpose_block(data, source + row * columns + column, columns, tile, column * TILE + row, TILE)
    for column in range(width):
        if height == TILE:
            for row in range(TILE):
                cache[np.uint64(target + column * rows + row)] = tile[column * TILE + row]
        else:
            for row in range(height):
                cache[np.uint64(target + column * rows + row)] = tile[column * TILE + row]


@kernel()
def transpose(data: np.ndarray, cache: np.ndarray, matrices: np.ndarray, tile_matrix: np.ndarray) -> None:
    for tile in prange(tile_matrix.size):
        first_tile, offset, cache_offset, rows, columns, _, _ = matrices[tile_matrix[tile]]
        tile_row, tile_column = divmod(np.int64(tile) - first_tile, (columns + TILE - 1) // TILE)
        top, left = tile_row * TILE, tile_column * TILE
        size = min(TILE, rows - top), min(TILE, columns - left)
        source, target = offset + top * columns + left, cache_offset + left * rows + top
        _transpose_tile(data, source, cache, target, (rows, columns), size)
