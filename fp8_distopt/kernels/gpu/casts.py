"""Kernels that cast and transpose whole matrices. Pass None for an output that is not needed."""

import triton
import triton.language as tl

from fp8_distopt import recipes
from fp8_distopt.kernels import interface
from fp8_distopt.kernels.gpu import segments
from fp8_distopt.kernels.gpu.codec import (
    decode_fp8,
    encode_fp8,
    invert,
    load_scale,
    magnitude_bits,
    narrow,
    scale_from_amax,
    store_scale,
    widen,
)

MX = tl.constexpr(recipes.MX_COLUMNS)
TILE = tl.constexpr(interface.TILE)
# Enough programs to fill a GPU, and few enough results for a cast to read in one load.
MOST_AMAXES = tl.constexpr(512)


@triton.jit
def _program_offsets(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _tile_origin(number: tl.tensor, columns: tl.tensor, SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the first row and column of a tile, as int64."""
    across = (columns + SIDE - 1) // SIDE
    return (number // across).to(tl.int64) * SIDE, (number % across).to(tl.int64) * SIDE


@triton.jit
def _tile_indices(
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return row indices [DOWN, 1], column indices [1, ACROSS] and the mask of those inside the matrix."""
    row, column = (top + tl.arange(0, DOWN))[:, None], (left + tl.arange(0, ACROSS))[None, :]
    return row, column, (row < rows) & (column < columns)


@triton.jit
def _scale_indices(
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    SIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Like `_tile_indices`, for the block scales of a tile."""
    down, across = (rows + HEIGHT - 1) // HEIGHT, (columns + WIDTH - 1) // WIDTH
    return _tile_indices(top // HEIGHT, left // WIDTH, down, across, SIDE // HEIGHT, SIDE // WIDTH)


@triton.jit
def _expand(scale: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """Expand a tile's block scales to one per element."""
    DOWN: tl.constexpr = scale.shape[0]
    ACROSS: tl.constexpr = scale.shape[1]
    whole = tl.broadcast_to(scale[:, None, :, None], (DOWN, SIDE // DOWN, ACROSS, SIDE // ACROSS))
    return whole.reshape(SIDE, SIDE)


@triton.jit
def _cast_blocks(
    value: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, E4M3: tl.constexpr, HARDWARE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    SIDE: tl.constexpr = value.shape[0]
    bits = magnitude_bits(value).reshape(SIDE // HEIGHT, HEIGHT, SIDE // WIDTH, WIDTH)
    scale = scale_from_amax(tl.max(tl.max(bits, axis=3), axis=1), E4M3)
    return encode_fp8(value * _expand(invert(scale), SIDE), E4M3, HARDWARE), scale


@triton.jit
def amax(
    values: tl.tensor, amaxes: tl.tensor, delayed: tl.tensor, numel: tl.int64, BLOCK: tl.constexpr
) -> None:
    """Write each program's amax, unless there is a delayed scale. One atomic amax would need zeroing."""
    needed = True if delayed is None else tl.load(delayed) == 0
    if needed:
        largest, blocks = tl.zeros((BLOCK,), tl.int32), (numel + BLOCK - 1) // BLOCK
        for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
            # Last first: the cache holds the end of a new tensor, and then the start for the cast.
            offs = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            value = widen(tl.load(values + offs, mask=offs < numel, other=0))
            largest = tl.maximum(largest, magnitude_bits(value))
        tl.store(amaxes + tl.program_id(0), tl.max(largest))


@triton.jit(do_not_specialize=["parts"])
def cast_and_transpose(
    values: tl.tensor,
    amaxes: tl.tensor,
    parts: int,
    delayed: tl.tensor,
    recorded_bits: tl.tensor,
    scale_out: tl.tensor,
    data: tl.tensor,
    transposed: tl.tensor,
    rows: int,
    columns: int,
    SIDE: tl.constexpr,
    E4M3: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    top, left = _tile_origin(tl.program_id(0), columns, SIDE)
    row, column, mask = _tile_indices(top, left, rows, columns, SIDE, SIDE)
    value = widen(tl.load(values + row * columns + column, mask=mask, other=0))
    scale = 0.0 if delayed is None else tl.load(delayed)
    if scale == 0:
        part = tl.arange(0, MOST_AMAXES).to(tl.int64)
        scale = scale_from_amax(tl.max(tl.load(amaxes + part, mask=part < parts, other=0)), E4M3)
    tl.store(scale_out, scale, mask=tl.program_id(0) == 0)
    scaled = value * tl.div_rn(1.0, scale)
    if delayed is not None:
        scaled += value * 0.0
    codes = encode_fp8(scaled, E4M3, HARDWARE)
    if data is not None:
        tl.store(data + row * columns + column, codes, mask=mask)
    if transposed is not None:
        tl.store(transposed + row + column * rows, codes, mask=mask)
    if recorded_bits is not None:
        tl.atomic_max(recorded_bits, tl.max(magnitude_bits(value)), sem="relaxed")


@triton.jit
def cast_blocks(
    values: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    transposed: tl.tensor,
    transposed_scales: tl.tensor,
    rows: int,
    columns: int,
    scale_row_stride: int,
    scale_column_stride: int,
    transposed_row_stride: int,
    transposed_column_stride: int,
    SIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    E4M3: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    top, left = _tile_origin(tl.program_id(0), columns, SIDE)
    row, column, mask = _tile_indices(top, left, rows, columns, SIDE, SIDE)
    value = widen(tl.load(values + row * columns + column, mask=mask, other=0))
    if data is not None:
        codes, scale = _cast_blocks(value, HEIGHT, WIDTH, E4M3, HARDWARE)
        tl.store(data + row * columns + column, codes, mask=mask)
        down, across, in_grid = _scale_indices(top, left, rows, columns, SIDE, HEIGHT, WIDTH)
        store_scale(scales + down * scale_row_stride + across * scale_column_stride, scale, in_grid)
    if transposed is not None:
        codes, scale = _cast_blocks(value, WIDTH, HEIGHT, E4M3, HARDWARE)
        tl.store(transposed + row + column * rows, codes, mask=mask)
        down, across, in_grid = _scale_indices(top, left, rows, columns, SIDE, WIDTH, HEIGHT)
        offs = across * transposed_row_stride + down * transposed_column_stride
        store_scale(transposed_scales + offs, scale, in_grid)


@triton.jit
def dequantize(
    codes: tl.tensor,
    scale: tl.tensor,
    values: tl.tensor,
    numel: tl.int64,
    BLOCK: tl.constexpr,
    E4M3: tl.constexpr,
) -> None:
    offs = _program_offsets(BLOCK)
    value = decode_fp8(tl.load(codes + offs, mask=offs < numel, other=0), E4M3) * tl.load(scale)
    tl.store(values + offs, narrow(value, values.dtype.element_ty), mask=offs < numel)


@triton.jit
def dequantize_blocks(
    codes: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    rows: int,
    columns: int,
    scale_row_stride: int,
    scale_column_stride: int,
    SIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    E4M3: tl.constexpr,
) -> None:
    top, left = _tile_origin(tl.program_id(0), columns, SIDE)
    row, column, mask = _tile_indices(top, left, rows, columns, SIDE, SIDE)
    down, across, in_grid = _scale_indices(top, left, rows, columns, SIDE, HEIGHT, WIDTH)
    scale = load_scale(scales + down * scale_row_stride + across * scale_column_stride, in_grid)
    value = decode_fp8(tl.load(codes + row * columns + column, mask=mask, other=0), E4M3)
    value *= _expand(scale, SIDE)
    tl.store(values + row * columns + column, narrow(value, values.dtype.element_ty), mask=mask)


@triton.jit
def _lookup_tile(matrices: tl.tensor, tile_matrix: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, ...]:
    entry = matrices + tl.load(tile_matrix + tile) * 7
    # Without these alignment hints, Triton would access one byte at a time.
    offset = tl.multiple_of(tl.load(entry + 1), 16)
    cache_offset = tl.multiple_of(tl.load(entry + 2), 16)
    rows = tl.multiple_of(tl.load(entry + 3), 16)
    columns = tl.multiple_of(tl.load(entry + 4), 16)
    top, left = _tile_origin(tile - tl.load(entry), columns, TILE)
    return entry, offset, cache_offset, rows, columns, top, left


@triton.jit
def transpose(
    data: tl.tensor,
    cache: tl.tensor,
    matrices: tl.tensor,
    tile_matrix: tl.tensor,
    addresses: tl.tensor,
    SIDE: tl.constexpr,
) -> None:
    if addresses is not None:  # the matrices are those of several buckets
        own = addresses + tl.load(tile_matrix + tl.program_id(0)) * 4
        data, cache = segments.vectors(data, own), segments.vectors(cache, own + 2)
    _, offset, cache_offset, rows, columns, top, left = _lookup_tile(matrices, tile_matrix, tl.program_id(0))
    row, column, mask = _tile_indices(top, left, rows, columns, SIDE, SIDE)
    codes = tl.load(data + offset + row * columns + column, mask=mask, other=0)
    tl.store(cache + cache_offset + row + column * rows, codes, mask=mask)


@triton.jit
def requantize(
    data: tl.tensor,
    scales: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    matrices: tl.tensor,
    tile_matrix: tl.tensor,
    addresses: tl.tensor,
    SIDE: tl.constexpr,
    E4M3: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    """A program takes one square of a tile. With few warps, a block's amax needs no shared memory."""
    PARTS: tl.constexpr = TILE // SIDE
    tile, part = tl.program_id(0) // (PARTS * PARTS), tl.program_id(0) % (PARTS * PARTS)
    if addresses is not None:
        own = addresses + tl.load(tile_matrix + tile) * 4
        data, cache = segments.vectors(data, own), segments.vectors(cache, own + 2)
        scales, cache_scales = segments.scalars(scales, own + 1), segments.scalars(cache_scales, own + 3)
    entry, offset, cache_offset, rows, columns, top, left = _lookup_tile(matrices, tile_matrix, tile)
    top, left = top + part // PARTS * SIDE, left + part % PARTS * SIDE
    row, column, mask = _tile_indices(top, left, rows, columns, SIDE, SIDE)
    value = decode_fp8(tl.load(data + offset + row * columns + column, mask=mask, other=0), E4M3)
    down, across, in_grid = _scale_indices(top, left, rows, columns, SIDE, 1, MX)
    scale = load_scale(scales + tl.load(entry + 5) + down * ((columns + MX - 1) // MX) + across, in_grid)
    codes, scale = _cast_blocks(value * _expand(scale, SIDE), MX, 1, E4M3, HARDWARE)
    tl.store(cache + cache_offset + row + column * rows, codes, mask=mask)
    down, across, in_grid = _scale_indices(top, left, rows, columns, SIDE, MX, 1)
    store_scale(cache_scales + tl.load(entry + 6) + across * ((rows + MX - 1) // MX) + down, scale, in_grid)
