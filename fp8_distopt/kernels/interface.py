"""The functions that every kernel backend implements, and the tables that they take.

A *chunk* is CHUNK consecutive elements of one parameter, and a *granule* is 16 of them: FP8 widths are
multiples of 16, so a granule has one scale. A *stack* is a weight of several matrices, such as a layer's
experts. Each has scales of its own, and consists of whole chunks.
`amax_bits` is the FP32 bit pattern of a largest magnitude as int32, so that an integer maximum keeps NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from fp8_distopt.precision import Formats
from fp8_distopt.recipes import MX_BLOCK, Block, Fp8Format
from fp8_distopt.runtime.tensors import repeat_each

# The columns of the coefficient table, which has one row per parameter. With g the summed gradient:
#   g *= GRAD_SCALE
#   g += p * L2, unless L2 is 0: an infinite weight would make that NaN
#   m += (g - m) * MIX1
#   v = v * BETA2 + (g * MIX2) * g
#   p = p * DECAY - (m * STEP_SIZE) / (sqrt(v) * DENOM_SCALE + EPS)
# MIX1 and MIX2 are 1 - beta1 and 1 - beta2.
# A parameter whose ACTIVE is 0 is skipped. Every update rule's table starts with ACTIVE and GRAD_SCALE.
ACTIVE, GRAD_SCALE, MIX1, BETA2, MIX2, DECAY, STEP_SIZE, DENOM_SCALE, EPS, L2 = range(10)
COEFFICIENTS = 10

# Muon's table. Its update takes two kernels, and between them the direction d is orthogonalized:
#   g *= GRAD_SCALE
#   m += (g - m) * MIX1
#   d = g + (m - g) * LOOKAHEAD
#   p = p * MUON_DECAY - d * MUON_LR
LOOKAHEAD, MUON_DECAY, MUON_LR = range(MIX1 + 1, MIX1 + 4)
MUON_COEFFICIENTS = 6

TILE = 128


@dataclass(frozen=True)
class Shard:
    """One rank's shard of a bucket. The data tensors have shape [chunks, CHUNK]."""

    formats: Formats
    param_ids: torch.Tensor  # int32 [chunks]: the index of each chunk's parameter
    chunk_ids: torch.Tensor  # int32 [chunks]: each chunk's index within its parameter
    grad: torch.Tensor
    master: torch.Tensor  # the same tensor as `weight`, if that is FP32 or FP64
    state: tuple[torch.Tensor, ...]  # one for each slot of the update rule
    state_scales: torch.Tensor  # FP32 [chunks, 1 + slots], the master's first; no rows if nothing is scaled
    weight: torch.Tensor  # uint8, if FP8
    fp8_format: Fp8Format | None = None
    block: Block | None = None
    local_scales: torch.Tensor | None = None  # E8M0 [chunks, blocks], if no block crosses a chunk


class ScaleTable(NamedTuple):
    """One entry per FP8 weight scale that the ranks must agree on: by matrix, and its blocks row-major."""

    geometry: torch.Tensor  # int32 [parameters, 4]: first entry, a matrix's rows, granules per row, matrices
    multipliers: torch.Tensor  # FP32 [entries]: a weight is the cast of its master times this
    amax_bits: torch.Tensor  # int32 [entries]


class RoundingSeed(NamedTuple):
    """The inputs that seed stochastic rounding. The first two are as in `Shard`."""

    param_ids: torch.Tensor
    chunk_ids: torch.Tensor
    steps: torch.Tensor  # int64 [parameters]
    salt: int


class WireSeed(NamedTuple):
    """The inputs that seed the 4-bit wire's rounding. A sender has no ids of the other ranks' chunks."""

    step: torch.Tensor  # int64 [1]
    salt: int  # row r uses salt ^ r
    first_chunk: int  # where each row starts in its shard


class AdditionSeed(NamedTuple):
    """The inputs that seed the stochastic rounding of an addition to one parameter's BF16 gradient."""

    steps: torch.Tensor  # int64 [parameters]
    param_id: int
    salt: int


class DelayedScaleState(NamedTuple):
    """One tensor's delayed-scaling state. Each field has one element."""

    scale: torch.Tensor  # 0 until there is a history; the current amax is used until then
    amax_bits: torch.Tensor | None  # updated in place to max(itself, the tensor's amax)


class Matrix(NamedTuple):
    """The offsets of an FP8 matrix, its transpose and their MXFP8 scales in the flat buffers."""

    offset: int
    cache_offset: int
    rows: int
    columns: int
    scale_offset: int = 0
    cache_scale_offset: int = 0

    def views(self, buffers: Quantized, stack: Sequence[int] = ()) -> list[Any]:
        """Return views of the matrix, its scales, its transpose and its scales; None for a missing buffer.

        With `stack`, they have that leading dimension, and cover the matrices that follow too.
        """
        offsets = (self.offset, self.scale_offset, self.cache_offset, self.cache_scale_offset)
        shapes = [(*stack, *shape) for shape in self._shapes()]
        return [
            None if flat is None else flat.narrow(0, offset, math.prod(shape)).view(shape)
            for flat, offset, shape in zip(buffers, offsets, shapes, strict=True)
        ]

    def in_stack(self, number: int) -> Matrix:
        """Return a matrix of the stack that starts with this one."""
        codes, scales, _, cache_scales = (number * rows * columns for rows, columns in self._shapes())
        return self._replace(
            offset=self.offset + codes,
            cache_offset=self.cache_offset + codes,
            scale_offset=self.scale_offset + scales,
            cache_scale_offset=self.cache_scale_offset + cache_scales,
        )

    def _shapes(self) -> tuple[tuple[int, int], ...]:
        shape, flipped = (self.rows, self.columns), (self.columns, self.rows)
        return shape, MX_BLOCK.grid(*shape), flipped, MX_BLOCK.grid(*flipped)


@dataclass(frozen=True)
class MatrixTable:
    """A list of matrices and of their TILE x TILE tiles, so that one launch can transpose them all."""

    entries: tuple[Matrix, ...]
    matrices: torch.Tensor  # int64 [matrices, 7]: the index of the first tile, then the fields of `Matrix`
    tile_matrix: torch.Tensor  # int32 [tiles]

    @classmethod
    def build(cls, entries: Sequence[Matrix], device: torch.device) -> MatrixTable:
        rows, tiles, total = [], [], 0
        for entry in entries:
            rows.append((total, *entry))
            tiles.append(-(-entry.rows // TILE) * -(-entry.columns // TILE))
            total += tiles[-1]
        return cls(
            tuple(entries),
            torch.tensor(rows, dtype=torch.int64, device=device),
            repeat_each(range(len(entries)), tiles, device),
        )


class Quantized(NamedTuple):
    """A matrix and its transpose as contiguous FP8 codes, each with its scales. Either may be None.

    A per-tensor scale is 0-d and shared by both. Block scales have the shape of the block grid. Those of a
    stack have its leading dimension as well.
    """

    data: torch.Tensor | None
    scale: torch.Tensor | None
    transposed: torch.Tensor | None
    transposed_scale: torch.Tensor | None

    @staticmethod
    def empty(x: torch.Tensor, block: Block | None, data: bool, transposed: bool) -> Quantized:
        stack, shape = x.shape[:-2], x.shape[-2:]
        shared = x.new_empty(stack, dtype=torch.float32) if block is None else None
        parts: list[torch.Tensor | None] = []
        for wanted, sizes in ((data, shape), (transposed, shape[::-1])):
            scale = _empty_scales(x, block, *sizes) if wanted and block else shared
            parts += [x.new_empty(*stack, *sizes, dtype=torch.uint8), scale] if wanted else [None, None]
        return Quantized(*parts)


def _empty_scales(like: torch.Tensor, block: Block, rows: int, columns: int) -> torch.Tensor:
    stack, (down, across) = like.shape[:-2], block.grid(rows, columns)
    if block.rows == 1 and block.scale_dtype == torch.float32:  # cuBLAS needs these column-major
        return like.new_empty(*stack, across, down, dtype=torch.float32).mT
    return like.new_empty(*stack, down, across, dtype=block.scale_dtype)


class Operand(NamedTuple):
    """FP8 codes of shape [M or N, K] with their scale. The codes are row-major or column-major."""

    codes: torch.Tensor
    scale: torch.Tensor
    fmt: Fp8Format
    block: Block | None = None
    decoded: torch.Tensor | None = None  # the dequantized values, if two emulated matmuls share them


class Casts(Protocol):
    """The kernels that a layer needs. FP8 casts round to nearest even and saturate."""

    def quantize(
        self,
        x: torch.Tensor,
        fmt: Fp8Format,
        *,
        data: bool,
        transposed: bool,
        block: Block | None = None,
        delay: DelayedScaleState | None = None,
    ) -> Quantized:
        """Quantize a matrix with scales from its current amaxes, or with a delayed scale.

        With a delayed scale an Inf becomes NaN, because saturation would hide it.
        """

    def dequantize(
        self,
        data: torch.Tensor,
        scale: torch.Tensor,
        fmt: Fp8Format,
        dtype: torch.dtype,
        block: Block | None = None,
    ) -> torch.Tensor:
        """Return the values of a contiguous matrix of FP8 codes."""


@runtime_checkable
class GroupedKernels(Protocol):
    """The matmuls of all experts at once, which only the GPU backend has. `ends` ends each expert's rows."""

    def multiply_rows(self, rows: Operand, stack: Operand, ends: torch.Tensor, out: torch.Tensor) -> None:
        """Multiply each group of [M, K] by the transpose of its matrix of [experts, N, K], giving [M, N].

        Rows after the last group become zero.
        """

    def multiply_columns(
        self,
        a: Operand,
        b: Operand,
        ends: torch.Tensor,
        out: torch.Tensor,
        add: bool,
        seed: AdditionSeed | None = None,
    ) -> None:
        """Multiply [N, M] by the transpose of [K, M] over each group's part of M, giving [experts, N, K].

        With a `seed`, the addition rounds as `accumulate` does.
        """


class SmallBatchKernels(Protocol):
    """Matmuls that make no FP32 copy of a weight or of its gradient, which only the CPU backend has."""

    def multiply_by_codes(self, rows: torch.Tensor, weight: Operand) -> torch.Tensor:
        """Multiply FP32 [M, K] by the transpose of row-major [N, K], giving FP32 [M, N]."""

    def multiply_into(
        self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, add: bool, seed: AdditionSeed | None
    ) -> None:
        """Multiply decoded [N, M] by the transpose of decoded [K, M], into a contiguous FP32 or BF16 `out`.

        K is a multiple of 16. Adding to BF16 takes a `seed`, and rounds as `accumulate` does.
        """


@runtime_checkable
class StreamingKernels(Protocol):
    """Only the CPU backend has this."""

    def copy_past_cache(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Like `target.copy_(source)`. Where it can, it saves reading the target's old cache lines."""


@runtime_checkable
class JoiningKernels(Protocol):
    """Launches that cover many buckets, which only the GPU backend has. None means that it cannot join them.

    What is joined holds addresses, so the tensors must never move. Pass it only to the same backend.
    """

    def join_shards(self, shards: Sequence[Shard], squares: Sequence[torch.Tensor]) -> Shard | None:
        """Return a shard that stands for all of these, which are of one kind and not empty.

        Its `direction` is theirs, concatenated. `squares` is where each one's sums of squares go.
        """

    def sum_joined_squares(self, shards: Shard, squares: torch.Tensor) -> None:
        """As `sum_squares`. `squares` only gives the dtype."""

    def join_matrices(self, parts: Sequence[tuple[Quantized, MatrixTable]]) -> MatrixTable | None:
        """Return a table with which `transpose` or `requantize` of the first part's buffers does them all."""


class Kernels(Casts, Protocol):
    """A backend is a module with these functions."""

    def sum_squares(self, grad: torch.Tensor, out: torch.Tensor) -> None:
        """Write one sum of squares per chunk. A single FP32 sum over the shard would lose precision."""

    def adam(self, shard: Shard, coefficients: torch.Tensor, steps: torch.Tensor, table: ScaleTable) -> None:
        """Update the state and the masters, and cast the weights from the masters as stored.

        FP8 weights with `local_scales` get new scales at once. Others use the table's multipliers and update
        its amaxes. A 16-bit weight that differs from the cast of its master was overwritten, and replaces it.
        """

    def momentum(
        self, shard: Shard, coefficients: torch.Tensor, steps: torch.Tensor, direction: torch.Tensor
    ) -> None:
        """Update Muon's momentum, and write `direction`: BF16 or FP32 chunks, with zeros where inactive."""

    def descend(
        self,
        shard: Shard,
        coefficients: torch.Tensor,
        steps: torch.Tensor,
        table: ScaleTable,
        direction: torch.Tensor,
    ) -> None:
        """Move the masters along Muon's orthogonalized `direction`, and cast the weights as `adam` does."""

    def recast(self, shard: Shard, table: ScaleTable) -> None:
        """Cast FP8 weights from their masters again, wherever the table's multiplier is not 0."""

    def transpose(self, data: torch.Tensor, cache: torch.Tensor, table: MatrixTable) -> None:
        """Transpose each matrix of `data` into `cache`. Sizes must be multiples of 16."""

    def requantize(self, buffers: Quantized, table: MatrixTable, fmt: Fp8Format) -> None:
        """Like `transpose` for MXFP8: dequantize each matrix, and quantize its transpose."""

    def accumulate(
        self, target: torch.Tensor, addend: torch.Tensor, steps: torch.Tensor, param_id: int, salt: int
    ) -> None:
        """Add to one parameter's flat BF16 gradient, with stochastic rounding."""

    def encode_wire(self, grads: torch.Tensor, wire: torch.Tensor, rank: int) -> None:
        """Quantize [ranks, chunks, CHUNK] gradients into the send buffer `wire`, except any row `rank`."""

    def encode_int4(self, grads: torch.Tensor, wire: torch.Tensor, rank: int, seed: WireSeed) -> None:
        """As `encode_wire`, in 4 bits and with stochastic rounding."""

    def sum_wire(
        self,
        wire: torch.Tensor,
        own: torch.Tensor,
        rank: int,
        out: torch.Tensor,
        add: bool,
        seed: RoundingSeed,
    ) -> None:
        """Sum the BF16, FP8 or 4-bit rows of `wire` in FP32, in rank order, with `own` as row `rank`.

        `own` and `out` are [chunks, CHUNK], and may be the same tensor. A BF16 `out` is rounded
        stochastically, and only that reads `seed`.
        """
