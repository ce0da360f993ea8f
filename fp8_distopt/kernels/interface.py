"""What every kernel back end offers, and the tables that its kernels run from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from fp8_distopt.recipes import Fp8Format

# The columns of the coefficient table, which has one row per parameter. With g the summed gradient:
#   g *= GRAD_SCALE
#   m += (g - m) * MIX1
#   v = v * BETA2 + (g * MIX2) * g
#   p = p * DECAY - (m * STEP_SIZE) / (sqrt(v) * DENOM_SCALE + EPS)
# A parameter whose ACTIVE is 0 is left alone. An FP8 weight is the cast of p * CAST_SCALE.
ACTIVE, GRAD_SCALE, MIX1, BETA2, MIX2, DECAY, STEP_SIZE, DENOM_SCALE, EPS, CAST_SCALE = range(10)
COEFFICIENTS = 10

TILE = 128


@dataclass(frozen=True)
class Shard:
    """One rank's part of a bucket. Every tensor but `owners` has the shape [chunks, CHUNK]."""

    owners: torch.Tensor  # int32 [chunks]: the parameter of each chunk
    grad: torch.Tensor
    master: torch.Tensor  # the very tensor `weight`, if that is FP32 or FP64
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    weight: torch.Tensor  # uint8, if FP8
    fp8_format: Fp8Format | None


@dataclass(frozen=True)
class MatrixTable:
    """Where byte matrices lie in a flat buffer and in its cache of transposes, cut into square tiles."""

    entries: tuple[tuple[int, int, int, int], ...]  # (offset, offset in the cache, rows, columns)
    matrices: torch.Tensor  # int64 [matrices, 5]: an entry, then the number of its first tile
    tile_matrix: torch.Tensor  # int32 [tiles]

    @classmethod
    def build(cls, entries: Sequence[tuple[int, int, int, int]], device: torch.device) -> MatrixTable:
        matrices: list[tuple[int, ...]] = []
        tile_matrix: list[int] = []
        for number, entry in enumerate(entries):
            matrices.append((*entry, len(tile_matrix)))
            tile_matrix += [number] * (-(-entry[2] // TILE) * -(-entry[3] // TILE))
        return cls(
            tuple(entries),
            torch.tensor(matrices, dtype=torch.int64, device=device),
            torch.tensor(tile_matrix, dtype=torch.int32, device=device),
        )


class Quantized(NamedTuple):
    """An FP8 matrix as bytes, in one or both orientations, each contiguous."""

    data: torch.Tensor | None
    transposed: torch.Tensor | None
    scale: torch.Tensor  # 0-d FP32

    @staticmethod
    def empty(x: torch.Tensor, data: bool, transposed: bool) -> Quantized:
        rows, columns = x.shape
        return Quantized(
            x.new_empty(rows, columns, dtype=torch.uint8) if data else None,
            x.new_empty(columns, rows, dtype=torch.uint8) if transposed else None,
            x.new_empty((), dtype=torch.float32),
        )


class Casts(Protocol):
    """The kernels that a layer needs. FP8 casts round to nearest even and saturate."""

    def quantize(self, x: torch.Tensor, fmt: Fp8Format, *, data: bool, transposed: bool) -> Quantized:
        """Casts a matrix with the scale that its own amax gives."""

    def dequantize(
        self, data: torch.Tensor, scale: torch.Tensor, fmt: Fp8Format, dtype: torch.dtype
    ) -> torch.Tensor:
        """The values of contiguous FP8 bytes."""


class Kernels(Casts, Protocol):
    """A back end is a module with these functions."""

    def sum_squares(self, grad: torch.Tensor, out: torch.Tensor) -> None:
        """Writes one sum per chunk. One FP32 sum over a whole shard would lose digits."""

    def adam(self, shard: Shard, coefficients: torch.Tensor, amax: torch.Tensor) -> None:
        """Updates the state and writes the weights. For FP8, raises `amax[parameter]` to the new masters'.

        A 16-bit weight that differs from the cast of its master was written from outside, and replaces it.
        """

    def recast(self, shard: Shard, multipliers: torch.Tensor) -> None:
        """Casts FP8 weights anew from `master * multipliers[parameter]`, where that multiplier is not 0."""

    def transpose(self, data: torch.Tensor, cache: torch.Tensor, table: MatrixTable) -> None:
        """Transposes each matrix of `data` into `cache`. Their sizes are multiples of 16."""
