"""The loops of the optimizer step. Arrays are [chunks, CHUNK]; a thread takes a run of chunks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import prange

from fp8_distopt.kernels import interface as columns
from fp8_distopt.kernels.cpu import codec
from fp8_distopt.kernels.cpu.runtime import inline, kernel, use_widest_vectors
from fp8_distopt.layout import CHUNK

Array = np.ndarray


@kernel(fastmath={"reassoc"})
def sum_squares(grad: Array, out: Array) -> None:
    for chunk in prange(grad.shape[0]):
        use_widest_vectors()
        total = grad.dtype.type(0)
        for i in range(CHUNK):
            total += grad[chunk, i] * grad[chunk, i]
        out[chunk] = total


@inline
def _row(table: Array, param: int) -> tuple[Any, ...]:
    """Copies the coefficients to registers, where no store in the loop can be thought to change them."""
    return (
        table[param, columns.GRAD_SCALE],
        table[param, columns.MIX1],
        table[param, columns.BETA2],
        table[param, columns.MIX2],
        table[param, columns.DECAY],
        table[param, columns.STEP_SIZE],
        table[param, columns.DENOM_SCALE],
        table[param, columns.EPS],
    )


@inline
def _update(g: Any, p: Any, m: Any, v: Any, row: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    grad_scale, mix1, beta2, mix2, decay, step_size, denom_scale, eps = row
    g = g * grad_scale
    m = m + (g - m) * mix1
    v = v * beta2 + (g * mix2) * g
    return p * decay - (m * step_size) / (np.sqrt(v) * denom_scale + eps), m, v


@kernel()
def adam_plain(owners: Array, table: Array, g: Array, p: Array, m: Array, v: Array) -> None:
    for c in prange(owners.shape[0]):
        use_widest_vectors()
        if table[owners[c], columns.ACTIVE] != 0:
            row = _row(table, owners[c])
            for i in range(CHUNK):
                p[c, i], m[c, i], v[c, i] = _update(g[c, i], p[c, i], m[c, i], v[c, i], row)


@kernel()
def adam_bf16(owners: Array, table: Array, g: Array, p: Array, m: Array, v: Array, weight: Array) -> None:
    for c in prange(owners.shape[0]):
        use_widest_vectors()
        if table[owners[c], columns.ACTIVE] != 0:
            row = _row(table, owners[c])
            for i in range(CHUNK):
                held, seen = p[c, i], codec.decode_bf16(weight[c, i])
                master = held if codec.decode_bf16(codec.encode_bf16(held)) == seen else seen
                master, m[c, i], v[c, i] = _update(g[c, i], master, m[c, i], v[c, i], row)
                p[c, i], weight[c, i] = master, codec.encode_bf16(master)


@kernel()
def adam_fp16(owners: Array, table: Array, g: Array, p: Array, m: Array, v: Array, weight: Array) -> None:
    for c in prange(owners.shape[0]):
        use_widest_vectors()
        if table[owners[c], columns.ACTIVE] != 0:
            row = _row(table, owners[c])
            for i in range(CHUNK):
                held, seen = p[c, i], codec.decode_fp16(weight[c, i])
                master = held if codec.decode_fp16(codec.encode_fp16(held)) == seen else seen
                master, m[c, i], v[c, i] = _update(g[c, i], master, m[c, i], v[c, i], row)
                p[c, i], weight[c, i] = master, codec.encode_fp16(master)


@kernel()
def adam_fp8(
    owners: Array,
    table: Array,
    g: Array,
    p: Array,
    m: Array,
    v: Array,
    weight: Array,
    amax_bits: Array,
    fmt: codec.Description,
) -> None:
    chunk_amax = np.empty(owners.shape[0], np.uint32)
    for c in prange(owners.shape[0]):
        use_widest_vectors()
        top = np.uint32(0)
        if table[owners[c], columns.ACTIVE] != 0:
            row = _row(table, owners[c])
            multiplier = table[owners[c], columns.CAST_SCALE]
            for i in range(CHUNK):
                master, m[c, i], v[c, i] = _update(g[c, i], p[c, i], m[c, i], v[c, i], row)
                p[c, i], weight[c, i] = master, codec.encode_fp8(master * multiplier, fmt)
                top = max(top, codec.magnitude_bits(master))
        chunk_amax[c] = top
    for c in range(owners.shape[0]):
        amax_bits[owners[c]] = max(amax_bits[owners[c]], chunk_amax[c])


@kernel()
def recast(owners: Array, multipliers: Array, p: Array, weight: Array, fmt: codec.Description) -> None:
    for c in prange(owners.shape[0]):
        use_widest_vectors()
        multiplier = multipliers[owners[c]]
        if multiplier != 0:
            for i in range(CHUNK):
                weight[c, i] = codec.encode_fp8(p[c, i] * multiplier, fmt)
