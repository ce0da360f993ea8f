"""The two kernels around Muon's orthogonalization. Their arguments are as in `step.py`."""

import triton
import triton.language as tl

from fp8_distopt.kernels import formats, interface
from fp8_distopt.kernels.gpu import segments as table
from fp8_distopt.kernels.gpu import state
from fp8_distopt.kernels.gpu.chunks import CHUNK, chunk_noise, parameter_seed, program_chunks
from fp8_distopt.kernels.gpu.codec import encode_fp8, narrow, widen
from fp8_distopt.kernels.gpu.weights import decode_master, load_fp8_scales, scale_for_fp8, store_master

COEFFICIENTS = tl.constexpr(interface.MUON_COEFFICIENTS)
ACTIVE = tl.constexpr(interface.ACTIVE)
GRAD_SCALE = tl.constexpr(interface.GRAD_SCALE)
MIX1 = tl.constexpr(interface.MIX1)
LOOKAHEAD = tl.constexpr(interface.LOOKAHEAD)
DECAY = tl.constexpr(interface.MUON_DECAY)
LR = tl.constexpr(interface.MUON_LR)
STATE_SCALES = tl.constexpr(formats.MUON_STATE_SCALES)
MASTER = tl.constexpr(formats.MASTER)
MOMENTUM = tl.constexpr(formats.EXP_AVG)


@triton.jit
def momentum(
    param_ids: tl.tensor,
    chunk_ids: tl.tensor,
    coefficients: tl.tensor,
    steps: tl.tensor,
    grads: tl.tensor,
    momenta: tl.tensor,
    state_scales: tl.tensor,
    directions: tl.tensor,
    segments: tl.tensor,
    chunks: int,
    ROWS: tl.constexpr,
) -> None:
    if segments is not None:
        segment = table.row(segments)
        chunks = tl.load(segment + table.LENGTH)
        grads = table.vectors(grads, segment + table.GRAD)
        momenta = table.vectors(momenta, segment + table.FIRST_SLOT)
        param_ids, chunk_ids, state_scales = table.per_chunk(segment, param_ids, chunk_ids, state_scales)
        directions += tl.load(segment + table.START) * CHUNK
    chunk, offs = program_chunks(ROWS)
    mask, scale = chunk < chunks, state_scales + chunk * STATE_SCALES + MOMENTUM
    g = widen(tl.load(grads + offs, mask=mask, other=0))
    m = state.load_moment(momenta + offs, scale, mask)
    param_id = tl.load(param_ids + chunk, mask=mask, other=0)
    chunk_id = tl.load(chunk_ids + chunk, mask=mask, other=0)
    row = coefficients + param_id * COEFFICIENTS
    active = mask & (tl.load(row + ACTIVE) != 0)
    seed = parameter_seed(steps, param_id, 0)

    g = g * tl.load(row + GRAD_SCALE)
    m = m + (g - m) * tl.load(row + MIX1)
    direction = tl.where(active, g + (m - g) * tl.load(row + LOOKAHEAD), 0.0).to(tl.float32)
    state.store_moment(momenta + offs, scale, m, chunk_noise(seed, chunk_id, MOMENTUM), active)
    tl.store(directions + offs, narrow(direction, directions.dtype.element_ty), mask=mask)


@triton.jit
def descend(
    param_ids: tl.tensor,
    chunk_ids: tl.tensor,
    coefficients: tl.tensor,
    steps: tl.tensor,
    directions: tl.tensor,
    masters: tl.tensor,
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
    if segments is not None:
        segment = table.row(segments)
        chunks = tl.load(segment + table.LENGTH)
        masters = table.vectors(masters, segment + table.MASTER)
        weights = table.vectors(weights, segment + table.WEIGHT)
        param_ids, chunk_ids, state_scales = table.per_chunk(segment, param_ids, chunk_ids, state_scales)
        if local_scales is not None:
            local_scales = table.scalars(local_scales, segment + table.LOCAL_SCALES)
        directions += tl.load(segment + table.START) * CHUNK
    chunk, offs = program_chunks(ROWS)
    mask, scale = chunk < chunks, state_scales + chunk * STATE_SCALES + MASTER
    direction = widen(tl.load(directions + offs, mask=mask, other=0))
    old = decode_master(tl.load(masters + offs, mask=mask, other=0), weights + offs, scale, mask)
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

    p = old * tl.load(row + DECAY) - direction * tl.load(row + LR)
    p = store_master(masters + offs, weights + offs, scale, p, old, seed, chunk_id, active)
    if weights.dtype.element_ty.primitive_bitwidth == 8:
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
