"""Byte transposes, 16 by 16 in vector registers."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from fp8_distopt.kernels.cpu.runtime import kernel
from fp8_distopt.kernels.interface import TILE

BLOCK = 16


def _generate_block(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """LLVM's generic shuffles, which become SSE unpacks on x86 and NEON zips on Arm."""
    row_type = ir.VectorType(ir.IntType(8), BLOCK)

    def row_address(first_argument: int, row: int) -> Any:
        array, start, stride = arguments[first_argument : first_argument + 3]
        data = context.make_array(signature.args[first_argument])(context, builder, array).data
        offset = builder.add(start, builder.mul(stride, stride.type(row)))
        return builder.bitcast(builder.gep(data, [offset]), row_type.as_pointer())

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


@kernel()
def transpose(data: np.ndarray, cache: np.ndarray, matrices: np.ndarray, tile_matrix: np.ndarray) -> None:
    for tile in prange(tile_matrix.size):
        first_tile, offset, cache_offset, rows, columns, _, _ = matrices[tile_matrix[tile]]
        tile_row, tile_column = divmod(np.int64(tile) - first_tile, (columns + TILE - 1) // TILE)
        for column in range(tile_column * TILE, min((tile_column + 1) * TILE, columns), BLOCK):
            for row in range(tile_row * TILE, min((tile_row + 1) * TILE, rows), BLOCK):
                source, target = offset + row * columns + column, cache_offset + column * rows + row
                _transpose_block(data, source, columns, cache, target, rows)
