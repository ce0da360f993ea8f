"""What every kernel back end offers, and the tables that its kernels run from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from fp8_distopt.precision import Formats
from fp8_distopt.recipes import MX_BLOCK, Block, Fp8Format

# The columns of the coefficient table, which has one row per parameter. With g the summed gradient:
#   g *= GRAD_SCALE
#   g += p * L2, unless L2 is 0: an infinite weight would make that NaN
#   m += (g - m) * MIX1
#   v = v * BETA2 + (g * MIX2) * g
#   p = p * DECAY - (m * STEP_SIZE) / (sqrt(v) * DENOM_SCALE + EPS)
# A parameter whose ACTIVE is 0 is left alone. The tables of all update rules start with the first two.
ACTIVE, GRAD_SCALE, MIX1, BETA2, MIX2, DECAY, STEP_SIZE, DENOM_SCALE, EPS, L2 = range(10)
COEFFICIENTS = 10

TILE = 128


@dataclass(frozen=True)
class Shard:
    """One rank's part of a bucket, as [chunks, CHUNK]."""

    formats: Formats
    owners: torch.Tensor  # int32 [chunks]: the parameter of each chunk
    places: torch.Tensor  # int32 [chunks]: how many chunks of its parameter come before it
    grad: torch.Tensor
    master: torch.Tensor  # the very tensor `weight`, if that is FP32 or FP64
    state: tuple[torch.Tensor, ...]  # one for each slot of the update rule
    state_scales: torch.Tensor  # FP32 [chunks, 1 + slots], the master's first; no rows if nothing is scaled
    weight: torch.Tensor  # uint8, if FP8
    fp8_format: Fp8Format | None = None
    block: Block | None = None
    own_scales: torch.Tensor | None = None  # E8M0 [chunks, blocks], if no block crosses a chunk


class ScaleTable(NamedTuple):
    """One slot for each scale of an FP8 weight that the ranks must agree on. Blocks count along the rows."""

    geometry: torch.Tensor  # int32 [parameters, 3]: the first slot, the rows, and the granules per row
    multipliers: torch.Tensor  # FP32 [slots]: a weight is the cast of its master times this
    amax_bits: torch.Tensor  # int32 [slots]


class RoundingSeed(NamedTuple):
    """What the stochastic rounding of some chunks is seeded from."""

    owners: torch.Tensor
    places: torch.Tensor
    steps: torch.Tensor  # int64 [parameters]
    salt: int


class Delay(NamedTuple):
    """The state of one tensor under delayed scaling. Each holds one element."""

    scale: torch.Tensor  # 0 until there is a history; the tensor's own amax serves until then
    amax_bits: torch.Tensor | None  # raised to the tensor's


class Matrix(NamedTuple):
    """Where a byte matrix and its transpose lie in their flat buffers, and their MXFP8 scales in theirs."""

    offset: int
    cache_offset: int
    rows: int
    columns: int
    scale_offset: int = 0
    cache_scale_offset: int = 0

    def views(self, buffers: Quantized) -> list[Any]:
        """The matrix, its scales, its transpose and that one's scales; None where the buffer is."""
        shape, flipped = (self.rows, self.columns), (self.columns, self.rows)
        offsets = (self.offset, self.scale_offset, self.cache_offset, self.cache_scale_offset)
        shapes = (shape, MX_BLOCK.grid(*shape), flipped, MX_BLOCK.grid(*flipped))
        return [
            None if flat is None else flat.narrow(0, offset, rows * columns).view(rows, columns)
            for flat, offset, (rows, columns) in zip(buffers, offsets, shapes, strict=True)
        ]


@dataclass(frozen=True)
class MatrixTable:
    """Matrices cut into square tiles."""

    entries: tuple[Matrix, ...]
    matrices: torch.Tensor  # int64 [matrices, 7]: the number of its first tile, then an entry
    tile_matrix: torch.Tensor  # int32 [tiles]

    @classmethod
    def build(cls, entries: Sequence[Matrix], device: torch.device) -> MatrixTable:
        rows, tiles, total = [], [], 0
        for entry in entries:
            rows.append((total, *entry))
            tiles.append(-(-entry.rows // TILE) * -(-entry.columns // TILE))
            total += tiles[-1]
        numbers = torch.arange(len(entries), dtype=torch.int32, device=device)
        return cls(
            tuple(entries),
            torch.tensor(rows, dtype=torch.int64, device=device),
            numbers.repeat_interleave(torch.tensor(tiles, device=device), output_size=total),
        )


class Quantized(NamedTuple):
    """A matrix and its transpose as contiguous FP8 bytes, each with its scales. Either may be left out.

    A whole tensor's scale is 0-d, and the same for both. Block scales have their grid's shape.
    """

    data: torch.Tensor | None
    scale: torch.Tensor | None
    transposed: torch.Tensor | None
    transposed_scale: torch.Tensor | None

    @staticmethod
    def empty(x: torch.Tensor, block: Block | None, data: bool, transposed: bool) -> Quantized:
        shared = x.new_empty((), dtype=torch.float32) if block is None else None
        parts: list[torch.Tensor | None] = []
        for wanted, (rows, columns) in ((data, x.shape), (transposed, x.shape[::-1])):
            scale = _empty_scales(x, block, rows, columns) if wanted and block else shared
            parts += [x.new_empty(rows, columns, dtype=torch.uint8), scale] if wanted else [None, None]
        return Quantized(*parts)


def _empty_scales(like: torch.Tensor, block: Block, rows: int, columns: int) -> torch.Tensor:
    down, across = block.grid(rows, columns)
    if block.rows == 1 and block.scale_dtype == torch.float32:  # cuBLAS wants these column by column
        return like.new_empty(across, down, dtype=torch.float32).t()
    return like.new_empty(down, across, dtype=block.scale_dtype)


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
        delay: Delay | None = None,
    ) -> Quantized:
        """Casts a matrix with the scales that its own amaxes give, or with a delayed one.

        Under a delayed scale an Inf becomes NaN, since saturation would hide it.
        """

    def dequantize(
        self,
        data: torch.Tensor,
        scale: torch.Tensor,
        fmt: Fp8Format,
        dtype: torch.dtype,
        block: Block | None = None,
    ) -> torch.Tensor:
        """The values of a contiguous matrix of FP8 bytes."""


class Kernels(Casts, Protocol):
    """A back end is a module with these functions."""

    def sum_squares(self, grad: torch.Tensor, out: torch.Tensor) -> None:
        """Writes one sum per chunk. One FP32 sum over a whole shard would lose digits."""

    def adam(self, shard: Shard, coefficients: torch.Tensor, steps: torch.Tensor, table: ScaleTable) -> None:
        """Updates the state, and casts the weights from the masters as stored.

        FP8 weights get their own scales anew, or else use the table and raise its amaxes. A 16-bit weight
        that differs from the cast of its FP32 master was written from outside, and replaces it.
        """

    def recast(self, shard: Shard, table: ScaleTable) -> None:
        """Casts FP8 weights anew, where the multiplier is not 0."""

    def transpose(self, data: torch.Tensor, cache: torch.Tensor, table: MatrixTable) -> None:
        """Transposes each matrix of `data` into `cache`. Their sizes are multiples of 16."""

    def requantize(self, buffers: Quantized, table: MatrixTable, fmt: Fp8Format) -> None:
        """MXFP8's `transpose`: quantizes the transpose of each matrix's values. The buffers are flat."""

    def accumulate(
        self, target: torch.Tensor, addend: torch.Tensor, steps: torch.Tensor, owner: int, salt: int
    ) -> None:
        """Adds to one parameter's flat BF16 gradient, rounding stochastically."""

    def encode_wire(self, grads: torch.Tensor, wire: torch.Tensor, rank: int) -> None:
        """[ranks, chunks, CHUNK] gradients to [ranks, fp8_wire_bytes], but for the shard of `rank`."""

    def sum_wire(
        self,
        wire: torch.Tensor,
        own: torch.Tensor,
        rank: int,
        out: torch.Tensor,
        add: bool,
        seed: RoundingSeed,
    ) -> None:
        """Sums the rows of an FP8 or BF16 wire in FP32 and in order, with `own` in place of row `rank`.

        `own` and `out` are [chunks, CHUNK], and may be one tensor. A BF16 `out` is rounded stochastically.
        """
