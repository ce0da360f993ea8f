"""The kernels of the optimizer step. A program takes ROWS chunks, each a row of its block."""

import triton
import triton.language as tl

from fp8_distopt import layout
from fp8_distopt.kernels import interface
from fp8_distopt.kernels.gpu.codec import encode_fp8, magnitude_bits, narrow, widen

CHUNK = tl.constexpr(layout.CHUNK)
COEFFICIENTS = tl.constexpr(interface.COEFFICIENTS)
ACTIVE = tl.constexpr(interface.ACTIVE)
GRAD_SCALE = tl.constexpr(interface.GRAD_SCALE)
MIX1 = tl.constexpr(interface.MIX1)
BETA2 = tl.constexpr(interface.BETA2)
MIX2 = tl.constexpr(interface.MIX2)
DECAY = tl.constexpr(interface.DECAY)
STEP_SIZE = tl.constexpr(interface.STEP_SIZE)
DENOM_SCALE = tl.constexpr(interface.DENOM_SCALE)
EPS = tl.constexpr(interface.EPS)
CAST_SCALE = tl.constexpr(interface.CAST_SCALE)


@triton.jit
def _block(ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's chunk numbers [ROWS, 1] and element offsets [ROWS, CHUNK], in 64 bits."""
    chunk = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    return chunk, chunk * CHUNK + tl.arange(0, CHUNK)[None, :]


@triton.jit
def sum_squares(grads: tl.tensor, out: tl.tensor, chunks: int, ROWS: tl.constexpr) -> None:
    chunk, at = _block(ROWS)
    grad = tl.load(grads + at, mask=chunk < chunks, other=0.0)
    tl.store(out + chunk, tl.sum(grad * grad, axis=1, keep_dims=True), mask=chunk < chunks)


@triton.jit
def adam(
    owners: tl.tensor,
    coefficients: tl.tensor,
    grads: tl.tensor,
    masters: tl.tensor,
    exp_avgs: tl.tensor,
    exp_avg_sqs: tl.tensor,
    weights: tl.tensor,
    amax_bits: tl.tensor,
    chunks: int,
    ROWS: tl.constexpr,
    E4M3: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    STORED: tl.constexpr = weights.dtype.element_ty
    chunk, at = _block(ROWS)
    inside = chunk < chunks
    # These loads do not wait for the ACTIVE flag, which is two dependent loads away.
    g = tl.load(grads + at, mask=inside, other=0.0)
    p = tl.load(masters + at, mask=inside, other=0.0)
    m = tl.load(exp_avgs + at, mask=inside, other=0.0)
    v = tl.load(exp_avg_sqs + at, mask=inside, other=0.0)
    if STORED.primitive_bitwidth == 16:
        seen = widen(tl.load(weights + at, mask=inside, other=0))
        p = tl.where(widen(narrow(p, STORED)) == seen, p, seen)
    owner = tl.load(owners + chunk, mask=inside, other=0)
    row = coefficients + owner * COEFFICIENTS
    active = inside & (tl.load(row + ACTIVE) != 0)

    g = g * tl.load(row + GRAD_SCALE)
    m = m + (g - m) * tl.load(row + MIX1)
    v = v * tl.load(row + BETA2) + (g * tl.load(row + MIX2)) * g
    numerator = m * tl.load(row + STEP_SIZE)
    if tl.float64 == STORED:
        change = numerator / (tl.sqrt(v) * tl.load(row + DENOM_SCALE) + tl.load(row + EPS))
    else:  # FP32's plain square root and division are approximate
        change = tl.div_rn(numerator, tl.sqrt_rn(v) * tl.load(row + DENOM_SCALE) + tl.load(row + EPS))
    p = p * tl.load(row + DECAY) - change
    tl.store(masters + at, p, mask=active)
    tl.store(exp_avgs + at, m, mask=active)
    tl.store(exp_avg_sqs + at, v, mask=active)

    if STORED.primitive_bitwidth == 16:
        tl.store(weights + at, narrow(p, STORED), mask=active)
    if STORED.primitive_bitwidth == 8:
        tl.store(weights + at, encode_fp8(p * tl.load(row + CAST_SCALE), E4M3, HARDWARE), mask=active)
        # Most blocks lie in one parameter, and need one atomic rather than one per chunk.
        top = tl.where(active, tl.max(magnitude_bits(p), axis=1, keep_dims=True), 0)
        first = tl.load(owners + tl.program_id(0).to(tl.int64) * ROWS)
        tl.atomic_max(amax_bits + first, tl.max(tl.where(owner == first, top, 0)), sem="relaxed")
        tl.atomic_max(amax_bits + owner, top, mask=active & (owner != first), sem="relaxed")


@triton.jit
def recast(
    owners: tl.tensor,
    multipliers: tl.tensor,
    masters: tl.tensor,
    weights: tl.tensor,
    chunks: int,
    ROWS: tl.constexpr,
    E4M3: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    chunk, at = _block(ROWS)
    multiplier = tl.load(multipliers + tl.load(owners + chunk, mask=chunk < chunks, other=0))
    moved = (chunk < chunks) & (magnitude_bits(multiplier) != 0)
    if tl.max(moved.to(tl.int32)) != 0:
        master = tl.load(masters + at, mask=moved, other=0.0)
        tl.store(weights + at, encode_fp8(master * multiplier, E4M3, HARDWARE), mask=moved)
