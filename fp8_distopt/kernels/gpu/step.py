"""Kernels of the optimizer step. Each program takes a [ROWS, CHUNK] block of chunks.

BLOCK_ROWS and BLOCK_COLUMNS give an FP8 weight's scaling block, and are 0 for per-tensor scaling.
"""

import triton
import triton.language as tl

from fp8_distopt.kernels import formats, interface
from fp8_distopt.kernels.gpu import state
from fp8_distopt.kernels.gpu.chunks import CHUNK, chunk_amax, chunk_noise, parameter_seed, program_chunks
from fp8_distopt.kernels.gpu.codec import (
    encode_fp8,
    invert,
    magnitude_bits,
    narrow,
    scale_from_amax,
    store_scale,
    widen,
)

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
L2 = tl.constexpr(interface.L2)
STATE_SCALES = tl.constexpr(formats.STATE_SCALES)
MASTER = tl.constexpr(formats.MASTER)
EXP_AVG = tl.constexpr(formats.EXP_AVG)
EXP_AVG_SQ = tl.constexpr(formats.EXP_AVG_SQ)
GRANULE = tl.constexpr(formats.GRANULE)


@triton.jit
def sum_squares(grads: tl.tensor, out: tl.tensor, chunks: int, ROWS: tl.constexpr) -> None:
    chunk, offs = program_chunks(ROWS)
    grad = widen(tl.load(grads + offs, mask=chunk < chunks, other=0))
    tl.store(out + chunk, tl.sum(grad * grad, axis=1, keep_dims=True), mask=chunk < chunks)


@triton.jit
def adam(
    param_ids: tl.tensor,
    chunk_ids: tl.tensor,
    coefficients: tl.tensor,
    steps: tl.tensor,
    grads: tl.tensor,
    masters: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    state_scales: tl.tensor,
    weights: tl.tensor,
    local_scales: tl.tensor,
    geometry: tl.tensor,
    multipliers: tl.tensor,
    amax_bits: tl.tensor,
    chunks: int,
    ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    E4M3: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    """`local_scales` is None unless every scaling block lies within one chunk."""
    BITS: tl.constexpr = weights.dtype.element_ty.primitive_bitwidth
    INT16_MASTER: tl.constexpr = masters.dtype.element_ty == tl.int16
    chunk, offs = program_chunks(ROWS)
    mask, scales = chunk < chunks, state_scales + chunk * STATE_SCALES
    # These loads do not wait for the ACTIVE flag, which is two dependent loads away.
    g = widen(tl.load(grads + offs, mask=mask, other=0))
    old = tl.load(masters + offs, mask=mask, other=0)
    m = state.load_moment(exp_avg + offs, scales + EXP_AVG, mask)
    v = state.load_moment(exp_avg_sq + offs, scales + EXP_AVG_SQ, mask)
    if BITS == 16 and INT16_MASTER:
        old = state.join(tl.load(weights + offs, mask=mask, other=0), old)
    elif BITS == 16:
        current = widen(tl.load(weights + offs, mask=mask, other=0))
        old = tl.where(widen(narrow(old, weights.dtype.element_ty)) == current, old, current)
    elif INT16_MASTER:
        old = old.to(tl.float32) * tl.load(scales + MASTER, mask=mask, other=0.0)
    param_id = tl.load(param_ids + chunk, mask=mask, other=0)
    chunk_id = tl.load(chunk_ids + chunk, mask=mask, other=0)
    row = coefficients + param_id * COEFFICIENTS
    active = mask & (tl.load(row + ACTIVE) != 0)
    seed = parameter_seed(steps, param_id, 0)
    if BITS == 8 and local_scales is None:  # load early, because the compiler moves no load above a store
        slot = _slots(geometry, param_id, chunk_id, BLOCK_ROWS, BLOCK_COLUMNS)
        multiplier = tl.load(multipliers + slot, mask=mask, other=0.0)
        recorded = tl.load(amax_bits + slot, mask=mask, other=0, cache_modifier=".cg")

    g = g * tl.load(row + GRAD_SCALE)
    l2 = tl.load(row + L2)
    g = tl.where(l2 != 0, g + old * l2, g)
    m = m + (g - m) * tl.load(row + MIX1)
    v = v * tl.load(row + BETA2) + (g * tl.load(row + MIX2)) * g
    numerator = m * tl.load(row + STEP_SIZE)
    if BITS == 64:
        change = numerator / (tl.sqrt(v) * tl.load(row + DENOM_SCALE) + tl.load(row + EPS))
    else:  # FP32's plain square root and division are approximate
        change = tl.div_rn(numerator, tl.sqrt_rn(v) * tl.load(row + DENOM_SCALE) + tl.load(row + EPS))
    p = old * tl.load(row + DECAY) - change

    state.store_moment(exp_avg + offs, scales + EXP_AVG, m, chunk_noise(seed, chunk_id, EXP_AVG), active)
    state.store_moment(
        exp_avg_sq + offs, scales + EXP_AVG_SQ, v, chunk_noise(seed, chunk_id, EXP_AVG_SQ), active
    )
    if BITS == 16 and INT16_MASTER:
        weight, remainder = state.split(p, old)
        tl.store(masters + offs, remainder, mask=active)
        tl.store(weights + offs, weight, mask=active)
    elif INT16_MASTER:
        p = state.store_scaled_master(
            masters + offs, scales + MASTER, p, chunk_noise(seed, chunk_id, MASTER), active
        )
    else:
        tl.store(masters + offs, p, mask=active)
        if BITS == 16:
            tl.store(weights + offs, narrow(p, weights.dtype.element_ty), mask=active)

    if BITS == 8:
        if local_scales is not None:
            scaled = _scale_by_own_blocks(p, local_scales, chunk, active, BLOCK_COLUMNS, E4M3)
        else:
            amax = chunk_amax(p) if BLOCK_ROWS == 0 else _group_amax(p, CHUNK // GRANULE)
            # Atomics on one address serialize. A stale `recorded` is too low, and only costs an atomic.
            tl.atomic_max(amax_bits + slot, amax, mask=active & (amax > recorded), sem="relaxed")
            scaled = p * _expand(multiplier)
        tl.store(weights + offs, encode_fp8(scaled, E4M3, HARDWARE), mask=active)


@triton.jit
def recast(
    param_ids: tl.tensor,
    chunk_ids: tl.tensor,
    masters: tl.tensor,
    state_scales: tl.tensor,
    weights: tl.tensor,
    geometry: tl.tensor,
    multipliers: tl.tensor,
    chunks: int,
    SCALE_COLUMNS: tl.constexpr,
    PASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    E4M3: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    """Scales rarely change, so a program checks PASSES * ROWS chunks at once and usually exits early."""
    start = tl.program_id(0).to(tl.int64) * (PASSES * ROWS)
    all_chunks = start + tl.arange(0, PASSES * ROWS)[:, None]
    found = _multipliers(
        all_chunks, chunks, param_ids, chunk_ids, geometry, multipliers, BLOCK_ROWS, BLOCK_COLUMNS
    )
    if tl.max(magnitude_bits(found)) != 0:
        for number in range(PASSES):
            chunk = start + number * ROWS + tl.arange(0, ROWS)[:, None]
            offs = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
            own = _multipliers(
                chunk, chunks, param_ids, chunk_ids, geometry, multipliers, BLOCK_ROWS, BLOCK_COLUMNS
            )
            changed = chunk_amax(own) != 0
            master = tl.load(masters + offs, mask=changed, other=0).to(tl.float32)
            if masters.dtype.element_ty == tl.int16:
                master *= tl.load(state_scales + chunk * SCALE_COLUMNS + MASTER, mask=changed, other=0.0)
            factor = _expand(own)
            codes = encode_fp8(master * factor, E4M3, HARDWARE)
            if BLOCK_ROWS != 0:  # a mask within the row would make each store a single byte
                kept = tl.load(weights + offs, mask=changed, other=0)
                codes = tl.where(magnitude_bits(factor) != 0, codes, kept)
            tl.store(weights + offs, codes, mask=changed)


@triton.jit
def _multipliers(
    chunk: tl.tensor,
    chunks: tl.tensor,
    param_ids: tl.tensor,
    chunk_ids: tl.tensor,
    geometry: tl.tensor,
    multipliers: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    mask = chunk < chunks
    param_id = tl.load(param_ids + chunk, mask=mask, other=0)
    slot = _slots(
        geometry, param_id, tl.load(chunk_ids + chunk, mask=mask, other=0), BLOCK_ROWS, BLOCK_COLUMNS
    )
    return tl.load(multipliers + slot, mask=mask, other=0.0)


@triton.jit
def _slots(
    geometry: tl.tensor,
    param_id: tl.tensor,
    chunk_id: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Return the scale table's slots: [ROWS, 1] per tensor, or [ROWS, granules] with block scales."""
    slot = tl.load(geometry + param_id * 3).to(tl.int64)
    if BLOCK_ROWS != 0:
        PER_BLOCK: tl.constexpr = BLOCK_COLUMNS // GRANULE
        rows, width = tl.load(geometry + param_id * 3 + 1), tl.load(geometry + param_id * 3 + 2)
        granule = chunk_id * (CHUNK // GRANULE) + tl.arange(0, CHUNK // GRANULE)[None, :]
        row = granule // width
        across = (granule - row * width) // PER_BLOCK
        slot += tl.minimum(row, rows - 1) // BLOCK_ROWS * ((width + PER_BLOCK - 1) // PER_BLOCK) + across
    return slot


@triton.jit
def _expand(per_group: tl.tensor) -> tl.tensor:
    """Expand one value per group, [ROWS, groups], to one per element."""
    ROWS: tl.constexpr = per_group.shape[0]
    GROUPS: tl.constexpr = per_group.shape[1]
    if GROUPS == 1:
        result = per_group
    else:
        result = tl.broadcast_to(per_group[:, :, None], (ROWS, GROUPS, CHUNK // GROUPS)).reshape(ROWS, CHUNK)
    return result


@triton.jit
def _group_amax(values: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    return tl.max(magnitude_bits(values).reshape(values.shape[0], GROUPS, CHUNK // GROUPS), axis=2)


@triton.jit
def _scale_by_own_blocks(
    p: tl.tensor,
    local_scales: tl.tensor,
    chunk: tl.tensor,
    active: tl.tensor,
    COLUMNS: tl.constexpr,
    E4M3: tl.constexpr,
) -> tl.tensor:
    BLOCKS: tl.constexpr = CHUNK // COLUMNS
    scale = scale_from_amax(_group_amax(p, BLOCKS), E4M3)
    store_scale(local_scales + (chunk * BLOCKS + tl.arange(0, BLOCKS)[None, :]), scale, active)
    return p * _expand(invert(scale))
