"""Grouped FP8 matmuls: one launch for all experts, with their row counts read on the device.

`ends` holds the end of each expert's rows. Operands are contiguous along the reduction dimension. A scale is
addressed by (row, step of that dimension) with the given strides, which are 0 for one scale per tensor. Each
step's product is added in FP32, since Hopper's FP8 units accumulate in less.
"""

import triton
import triton.language as tl

from fp8_distopt.kernels.gpu.chunks import element_noise, parameter_seed, round_to_bf16
from fp8_distopt.kernels.gpu.codec import load_scale, narrow, widen


@triton.jit
def multiply_rows(
    a: tl.tensor,
    a_scale: tl.tensor,
    stack: tl.tensor,
    stack_scale: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    experts: int,
    rows: int,
    outputs: int,
    depth: int,
    a_row_stride: int,
    a_step_stride: int,
    expert_stride: int,
    row_stride: int,
    step_stride: int,
    EXPERTS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """out[rows, outputs] = a[rows, depth] @ stack[expert, outputs, depth].T, in tiles within one group.

    The rows that are left over make one more group, whose product has no steps and so is zero.
    """
    numbers = tl.arange(0, EXPERTS)
    starts, stops = _bounds(ends, numbers, experts, rows)
    counts = (stops - starts + DOWN - 1) // DOWN
    tile = tl.program_id(1) - (tl.cumsum(counts, 0) - counts)  # its number within each group
    is_own = (tile >= 0) & (tile < counts)
    if tl.max(is_own.to(tl.int32)) != 0:  # the grid has room for the worst case
        group = tl.sum(tl.where(is_own, numbers, 0))
        expert, length = tl.minimum(group, experts - 1).to(tl.int64), tl.where(group < experts, depth, 0)
        top, stop = tl.sum(tl.where(is_own, starts + tile * DOWN, 0)), tl.sum(tl.where(is_own, stops, 0))
        left = tl.program_id(0) * ACROSS
        down, across = _clamped(top, stop, DOWN), _clamped(left, outputs, ACROSS)
        x, x_scale = a + down * depth, a_scale + down * a_row_stride
        w = stack + (expert * outputs + across) * depth
        # Where the whole tile has one scale, a step multiplies each sum once.
        scaled = left if BLOCK_ROWS % ACROSS == 0 else across
        w_scale = stack_scale + expert * expert_stride + scaled // BLOCK_ROWS * row_stride
        product = tl.zeros((DOWN, ACROSS), tl.float32)
        for step in range(tl.cdiv(length, STEP)):
            x_codes, w_codes = _load_step(x, w, step, depth, STEP)
            scales = x_scale + step * a_step_stride, w_scale + step * step_stride
            product = _add_step(product, x_codes, w_codes, *scales, BLOCKS)
        product = product if BLOCKS else _scaled(product, x_scale, w_scale)
        offs, inside = _tile_offsets(top, left, stop, outputs, DOWN, ACROSS)
        tl.store(out + offs, narrow(product, out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["param_id", "salt"])
def multiply_columns(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    steps: tl.tensor,
    param_id: int,
    salt: int,
    height: int,
    width: int,
    depth: int,
    a_row_stride: int,
    a_step_stride: int,
    b_row_stride: int,
    b_step_stride: int,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCKS: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """out[expert, height, width] = a[height, depth] @ b[width, depth].T, over the expert's part of depth.

    With `steps`, the result is rounded to BF16 stochastically.
    """
    expert = tl.program_id(2).to(tl.int64)
    start, stop = _bounds(ends, expert, expert + 1, depth)
    top, left = tl.program_id(1) * DOWN, tl.program_id(0) * ACROSS
    down, across = _clamped(top, height, DOWN), _clamped(left, width, ACROSS)
    x, x_scale = a + down * depth, a_scale + down * a_row_stride
    y, y_scale = b + across * depth, b_scale + across * b_row_stride
    product, first, end = tl.zeros((DOWN, ACROSS), tl.float32), start // STEP, tl.cdiv(stop, STEP)
    for step in range(first + 1, end - 1):
        x_codes, y_codes = _load_step(x, y, step, depth, STEP)
        scales = x_scale + step * a_step_stride, y_scale + step * b_step_stride
        product = _add_step(product, x_codes, y_codes, *scales, BLOCKS)
    # The first and the last step may hold other experts' codes. Zeroing them is too slow for every step.
    for step in tl.range(first, end, tl.maximum(end - 1 - first, 1), num_stages=1):
        x_codes, y_codes = _load_step(x, y, step, depth, STEP)
        ks = step * STEP + tl.arange(0, STEP)[None, :]
        own = tl.where((ks >= start) & (ks < stop), x_codes.to(tl.int8, bitcast=True), 0)
        scales = x_scale + step * a_step_stride, y_scale + step * b_step_stride
        product = _add_step(product, own.to(x_codes.dtype, bitcast=True), y_codes, *scales, BLOCKS)
    product = product if BLOCKS else _scaled(product, x_scale, y_scale)
    offs, inside = _tile_offsets(top, left, height, width, DOWN, ACROSS)
    offs += expert * height * width
    if ADD:
        product += widen(tl.load(out + offs, mask=inside, other=0))
    if steps is None:
        result = narrow(product, out.dtype.element_ty)
    else:
        seed = parameter_seed(steps, tl.full((), 0, tl.int32) + param_id, salt)
        result = round_to_bf16(product, element_noise(seed, offs))
    tl.store(out + offs, result, mask=inside)


@triton.jit
def _clamped(first: int, stop: int, SIDE: tl.constexpr) -> tl.tensor:
    """A tile's rows past the end repeat the last one, which takes fewer registers than a mask."""
    return tl.minimum(first + tl.arange(0, SIDE), stop - 1).to(tl.int64)


@triton.jit
def _tile_offsets(
    top: int, left: int, height: int, width: int, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    down, across = top + tl.arange(0, DOWN)[:, None], left + tl.arange(0, ACROSS)[None, :]
    return down.to(tl.int64) * width + across, (down < height) & (across < width)


@triton.jit
def _bounds(ends: tl.tensor, numbers: tl.tensor, experts: int, rows: int) -> tuple[tl.tensor, tl.tensor]:
    """Return where groups start and stop. Wrong counts cannot lead outside the tensors."""
    start = tl.load(ends + numbers - 1, mask=(numbers > 0) & (numbers <= experts), other=0)
    stop = tl.where(numbers == experts, rows, tl.load(ends + numbers, mask=numbers < experts, other=0))
    return tl.minimum(tl.maximum(start, 0), rows), tl.minimum(tl.maximum(stop, 0), rows)


@triton.jit
def _load_step(
    a: tl.tensor, b: tl.tensor, step: int, depth: int, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`a` and `b` point to the start of each row's codes."""
    ks = step * STEP + tl.arange(0, STEP)
    x = tl.load(a[:, None] + ks[None, :], mask=(ks < depth)[None, :], other=0.0)
    return x, tl.load(b[None, :] + ks[:, None], mask=(ks < depth)[:, None], other=0.0)


@triton.jit
def _add_step(
    total: tl.tensor, x: tl.tensor, y: tl.tensor, x_scale: tl.tensor, y_scale: tl.tensor, BLOCKS: tl.constexpr
) -> tl.tensor:
    part = tl.dot(x, y)
    return total + (_scaled(part, x_scale, y_scale) if BLOCKS else part)


@triton.jit
def _scaled(product: tl.tensor, x_scale: tl.tensor, y_scale: tl.tensor) -> tl.tensor:
    """`x_scale` points to each row's scale, and `y_scale` to each column's or to one for all."""
    down, across = load_scale(x_scale, True)[:, None], load_scale(y_scale, True)
    # Two scales' product leaves FP32's range only for operands near 2^70, or for a subnormal result.
    return product * (down * across) if len(across.shape) == 0 else product * down * across[None, :]
