"""The update kernels' loads and stores of a master and its weight, dispatched on the weight's dtype."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint32 as u32

from fp8_distopt.kernels.cpu import codec, lanes, state
from fp8_distopt.kernels.cpu.lanes import LANES
from fp8_distopt.kernels.cpu.runtime import by_dtype, inline, scratch
from fp8_distopt.kernels.formats import GRANULE
from fp8_distopt.layout import CHUNK
from fp8_distopt.recipes import MX_COLUMNS

Array = np.ndarray
Scratch = Any
GRANULES = CHUNK // GRANULE
_FIRST_GRANULE = np.repeat(np.array([-1, 0], i32), GRANULE)  # a mask of lanes


@inline
def _adopt_bf16(master: Array, weight: Array, c: int, i: int) -> f32:
    stored, current = master[c, i], codec.decode_bf16(weight[c, i])
    return stored if codec.decode_bf16(codec.encode_bf16(stored)) == current else current


@inline
def _adopt_fp16(weight: Array, master: Array, c: int, i: int, scale: f32) -> f32:
    stored, current = master[c, i], codec.read(weight, (c, i))
    return stored if codec.decode_fp16(codec.encode_fp16(stored)) == current else current


_load_for_bf16 = by_dtype(
    int16=inline(lambda master, weight, c, i: state.join(weight[c, i], master[c, i])), other=_adopt_bf16
)
load_master = by_dtype(
    uint16=inline(lambda weight, master, c, i, scale: _load_for_bf16(master, weight, c, i)),
    int16=_adopt_fp16,
    other=inline(lambda weight, master, c, i, scale: state.load(master, (c, i), scale)),
)


@inline
def _store_remainder(master: Array, weight: Array, c: int, i: int, new: f32, old: f32) -> None:
    weight[c, i], master[c, i] = state.split(new, old)


@inline
def _store_bf16(master: Array, weight: Array, c: int, i: int, new: f32, old: f32) -> None:
    master[c, i], weight[c, i] = new, codec.encode_bf16(new)


@inline
def _store_fp16(weight: Array, master: Array, c: int, i: int, staged: Scratch, new: f32, old: f32) -> None:
    master[c, i], weight[c, i] = new, codec.encode_fp16(new)


_store_for_bf16 = by_dtype(int16=_store_remainder, other=_store_bf16)
stage_master = by_dtype(
    uint16=inline(
        lambda weight, master, c, i, staged, new, old: _store_for_bf16(master, weight, c, i, new, old)
    ),
    int16=_store_fp16,
    other=inline(lambda weight, master, c, i, staged, new, old: state.stage(master, c, i, staged, new)),
)


@inline
def _matrix_of(geometry: Array, param_id: int, chunk_id: int) -> int:
    matrices = geometry[param_id, 3]
    if matrices == 1:
        return 0
    return min(chunk_id * GRANULES // (geometry[param_id, 1] * geometry[param_id, 2]), matrices - 1)


@inline
def find_slot(geometry: Array, param_id: int, chunk_id: int) -> int:
    """Find the scale table's slot for a chunk of a weight with one scale for each matrix."""
    return geometry[param_id, 0] + _matrix_of(geometry, param_id, chunk_id)


@inline
def find_slots(slots: Scratch, geometry: Array, param_id: int, chunk_id: int, block: tuple[int, int]) -> None:
    """Find the scale table's slot for each granule of a chunk. Zero padding counts as the last row."""
    first, rows, width = geometry[param_id, 0], geometry[param_id, 1], geometry[param_id, 2]
    shift = 3 if block[1] == 8 * GRANULE else 1  # a block is 8 or 2 granules wide
    across = (width + (1 << shift) - 1) >> shift
    matrix = _matrix_of(geometry, param_id, chunk_id)
    first += matrix * across * ((rows + block[0] - 1) // block[0])
    row, column = divmod(chunk_id * GRANULES - matrix * rows * width, width)
    base = first + min(row, rows - 1) // block[0] * across
    for granule in range(GRANULES):
        slots[granule] = base + (column >> shift)
        column += 1
        if column == width:
            row, column = row + 1, 0
            base = first + min(row, rows - 1) // block[0] * across


@inline
def _encode(weight: Array, c: int, i: int, staged: Scratch, multiplier: Any, fmt: codec.Description) -> None:
    lanes.store(weight, c * CHUNK + i, codec.encode_fp8_lanes(lanes.load(staged, i) * multiplier, fmt))


@inline
def _finish_fp8(
    weight: Array, master: Array, scales: Array, c: int, staged: Scratch, seed: u32, where: Any, cast: Any
) -> None:
    """A vector holds one block of MXFP8, or two granules."""
    (param_id, chunk_id), (geometry, multipliers, local_scales, amaxes, block, fmt) = where, cast
    state.commit(master, scales, c, staged, seed)
    if local_scales.size:
        for i in range(0, CHUNK, LANES):
            scale = codec.scale_from_amax(u32(lanes.largest(state.magnitude_bits(staged, i))), fmt)
            codec.write_scale(local_scales, (c, i // MX_COLUMNS), scale)
            _encode(weight, c, i, staged, f32(1) / scale, fmt)
    elif block[0]:
        slots, first = scratch(0), lanes.load(_FIRST_GRANULE, 0)
        find_slots(slots, geometry, param_id, chunk_id, block)
        for i in range(0, CHUNK, LANES):
            bits, granule, both = state.magnitude_bits(staged, i), i // GRANULE, lanes.full(i32(0))
            for number, mask in ((granule, first), (granule + 1, first ^ -1)):
                amaxes[c, number] = lanes.largest(bits & mask)
                both = both | mask & codec.to_bits(multipliers[slots[number]])
            _encode(weight, c, i, staged, lanes.from_bits(both), fmt)
    else:
        multiplier, amax = multipliers[find_slot(geometry, param_id, chunk_id)], lanes.full(i32(0))
        for i in range(0, CHUNK, LANES):
            _encode(weight, c, i, staged, multiplier, fmt)
            amax = max(amax, state.magnitude_bits(staged, i))
        amaxes[c, 0] = lanes.largest(amax)


finish = by_dtype(
    uint8=_finish_fp8, other=inline(lambda weight, master, scales, c, staged, seed, where, cast: None)
)
