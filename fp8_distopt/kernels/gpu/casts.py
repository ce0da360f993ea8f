"""The kernels that cast and transpose whole matrices."""

import triton
import triton.language as tl

from fp8_distopt.kernels.gpu.codec import (
    decode_fp8,
    encode_fp8,
    magnitude_bits,
    narrow,
    scale_from_amax,
    widen,
)


@triton.jit
def _run(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _tile(number: tl.tensor, columns: tl.tensor, SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows and the columns of a matrix's tile, in 64 bits."""
    across = (columns + SIDE - 1) // SIDE
    steps = tl.arange(0, SIDE)
    return number // across * SIDE + steps, number % across * SIDE + steps


@triton.jit
def amax(values: tl.tensor, amax_bits: tl.tensor, numel: int, BLOCK: tl.constexpr) -> None:
    at = _run(BLOCK)
    top = tl.max(magnitude_bits(widen(tl.load(values + at, mask=at < numel, other=0))))
    tl.atomic_max(amax_bits, top, sem="relaxed")


@triton.jit
def cast_and_transpose(
    values: tl.tensor,
    amax_bits: tl.tensor,
    scale_out: tl.tensor,
    data: tl.tensor,
    transposed: tl.tensor,
    rows: int,
    columns: int,
    SIDE: tl.constexpr,
    E4M3: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    """`data` or `transposed` may be None."""
    scale = scale_from_amax(tl.load(amax_bits), E4M3)
    tl.store(scale_out, scale, mask=tl.program_id(0) == 0)
    row, column = _tile(tl.program_id(0).to(tl.int64), columns, SIDE)
    at = row[:, None] * columns + column[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    value = widen(tl.load(values + at, mask=inside, other=0))
    codes = encode_fp8(value * tl.div_rn(1.0, scale), E4M3, HARDWARE)
    if data is not None:
        tl.store(data + at, codes, mask=inside)
    if transposed is not None:
        tl.store(transposed + row[:, None] + column[None, :] * rows, codes, mask=inside)


@triton.jit
def dequantize(
    codes: tl.tensor, scale: tl.tensor, values: tl.tensor, numel: int, BLOCK: tl.constexpr, E4M3: tl.constexpr
) -> None:
    at = _run(BLOCK)
    value = decode_fp8(tl.load(codes + at, mask=at < numel, other=0), E4M3) * tl.load(scale)
    tl.store(values + at, narrow(value, values.dtype.element_ty), mask=at < numel)


@triton.jit
def transpose(
    data: tl.tensor, cache: tl.tensor, matrices: tl.tensor, tile_matrix: tl.tensor, SIDE: tl.constexpr
) -> None:
    entry = matrices + tl.load(tile_matrix + tl.program_id(0)) * 5
    # Without the hints, numbers from a table would make every access a single byte.
    offset = tl.multiple_of(tl.load(entry), 16)
    cache_offset = tl.multiple_of(tl.load(entry + 1), 16)
    rows = tl.multiple_of(tl.load(entry + 2), 16)
    columns = tl.multiple_of(tl.load(entry + 3), 16)
    row, column = _tile(tl.program_id(0) - tl.load(entry + 4), columns, SIDE)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    codes = tl.load(data + offset + row[:, None] * columns + column[None, :], mask=inside, other=0)
    tl.store(cache + cache_offset + row[:, None] + column[None, :] * rows, codes, mask=inside)
