"""Kernels of the optimizer step. Each program takes a [ROWS, CHUNK] block of chunks.

BLOCK_ROWS and BLOCK_COLUMNS give an FP8 weight's scaling block, and are 0 for per-tensor scaling.
`segments` is None for one shard. For several, it has the addresses and lengths: see `segments.py`.
"""

import triton
import triton.language as tl

from fp8_distopt.kernels import formats, interface
from fp8_distopt.kernels.gpu import segments as table
from fp8_distopt.kernels.gpu import state
from fp8_distopt.kernels.gpu.chunks import CHUNK, chunk_amax, chunk_noise, parameter_seed, program_chunks
from fp8_distopt.kernels.gpu.codec import encode_fp8, magnitude_bits, widen
from fp8_distopt.kernels.gpu.weights import (
    decode_master,
    expand,
    find_slots,
    load_fp8_scales,
    scale_for_fp8,
    store_master,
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


@triton.jit
def sum_squares(
    grads: tl.tensor, out: tl.tensor, segments: tl.tensor, chunks: int, ROWS: tl.constexpr
) -> None:
    if segments is not None:
        segment = table.row(segments)
        chunks = tl.load(segment + table.LENGTH)
        grads = table.vectors(grads, segment + table.GRAD)
        out = table.scalars(out, segment + table.SQUARES)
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
    segments: tl.tensor,
    chunks: int,
    ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    E4M3: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    """`local_scales` is None unless every scaling block lies within one chunk."""
    BITS: tl.constexpr = weights.dtype.element_ty.primitive_bitwidth
    if segments is not None:
        segment = table.row(segments)
        chunks = tl.load(segment + table.LENGTH)
        grads = table.vectors(grads, segment + table.GRAD)
        masters = table.vectors(masters, segment + table.MASTER)
        weights = table.vectors(weights, segment + table.WEIGHT)
        exp_avg = table.vectors(exp_avg, segment + table.FIRST_SLOT)
        exp_avg_sq = table.vectors(exp_avg_sq, segment + table.SECOND_SLOT)
        param_ids, chunk_ids, state_scales = table.per_chunk(segment, param_ids, chunk_ids, state_scales)
        if local_scales is not None:
            local_scales = table.scalars(local_scales, segment + table.LOCAL_SCALES)
    chunk, offs = program_chunks(ROWS)
    mask, scales = chunk < chunks, state_scales + chunk * STATE_SCALES
    # These loads do not wait for the ACTIVE flag, which is two dependent loads away.
    g = widen(tl.load(grads + offs, mask=mask, other=0))
    old = tl.load(masters + offs, mask=mask, other=0)
    m = state.load_moment(exp_avg + offs, scales + EXP_AVG, mask)
    v = state.load_moment(exp_avg_sq + offs, scales + EXP_AVG_SQ, mask)
    old = decode_master(old, weights + offs, scales + MASTER, mask)
    param_id = tl.load(param_ids + chunk, mask=mask, other=0)
    chunk_id = tl.load(chunk_ids + chunk, mask=mask, other=0)
    row = coefficients + param_id * COEFFICIENTS
    active = mask & (tl.load(row + ACTIVE) != 0)
    seed = parameter_seed(steps, param_id, 0)
    slot, multiplier, recorded = load_fp8_scales(
        weights,
        local_scales,
        geometry,
        multipliers,
        amax_bits,
        param_id,
        chunk_id,
        mask,
        BLOCK_ROWS,
        BLOCK_COLUMNS,
    )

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
    if segments is not None:  # holding this address since the start would spill registers on sm_100
        weights = table.vectors(weights, segment + table.WEIGHT)
    p = store_master(masters + offs, weights + offs, scales + MASTER, p, old, seed, chunk_id, active)
    if BITS == 8:
        scaled = scale_for_fp8(
            p,
            local_scales,
            amax_bits + slot,
            multiplier,
            recorded,
            chunk,
            active,
            BLOCK_ROWS,
            BLOCK_COLUMNS,
            E4M3,
        )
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
    segments: tl.tensor,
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
    if segments is not None:
        segment = table.row(segments)
        chunks = tl.load(segment + table.LENGTH)
        masters = table.vectors(masters, segment + table.MASTER)
        weights = table.vectors(weights, segment + table.WEIGHT)
        param_ids, chunk_ids, state_scales = table.per_chunk(segment, param_ids, chunk_ids, state_scales)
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
            factor = expand(own)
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
    slot = find_slots(
        geometry, param_id, tl.load(chunk_ids + chunk, mask=mask, other=0), BLOCK_ROWS, BLOCK_COLUMNS
    )
    return tl.load(multipliers + slot, mask=mask, other=0.0)
