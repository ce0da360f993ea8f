"""How many bytes a reduce-scatter sends, and how much scratch space it takes. Integers only."""

from collections.abc import Sequence
from typing import NamedTuple

from fp8_distopt.comm.two_level import in_blocks
from fp8_distopt.kernels.formats import fp8_wire_bytes
from fp8_distopt.layout import CHUNK, MIB
from fp8_distopt.precision import Format, Formats

SMALLEST_SLICE_BYTES = 32 * MIB  # of scratch space: smaller slices would cost time, and save little
_FP32_BYTES = 4


class WirePlan(NamedTuple):
    """A bucket that is much larger than the cap is reduced in *slices*, each with a part of every shard.

    The sizes are those of one slice, and lie in one buffer in this order.
    """

    slices: int = 1
    copy_bytes: int = 0  # the slice's gradients, made contiguous
    node_sum_bytes: int = 0  # what the first of two levels leaves, in FP32
    exchange_bytes: int = 0  # what a level encodes and receives

    @property
    def nbytes(self) -> int:
        return self.copy_bytes + self.node_sum_bytes + self.exchange_bytes


def plan_wire(
    formats: Formats, numel: int, levels: Sequence[int], cap_bytes: float, sizes: Sequence[int] | None = None
) -> WirePlan:
    """Plan a reduce-scatter among `levels[0]` ranks, and then `levels[1]` if there are two.

    `sizes` are the shards', unless they are equal. All ranks get the same plan.
    """
    if sums_in_place(formats):
        return WirePlan()
    ranks = levels[0] * (levels[1] if len(levels) > 1 else 1)
    largest = max(sizes) if sizes else numel // ranks

    def of_slices(count: int) -> WirePlan:
        shard = slice_numel(largest, count)
        total, block = shard * ranks, shard * ranks // levels[0]
        if sizes:
            parts = [slice_numel(size, count) for size in sizes]
            total, block = sum(parts), max(map(sum, in_blocks(parts, ranks // levels[0])))
        exchanges = [levels[0] * row_bytes(formats, block) * (1 if formats.wire is formats.grad else 2)]
        exchanges += [2 * nodes * row_bytes(formats, shard) for nodes in levels[1:]]
        copy = total * formats.grad.dtype.itemsize * (count > 1)
        return WirePlan(count, copy, block * _FP32_BYTES * (len(levels) > 1), max(exchanges))

    whole, limit = of_slices(1), max(cap_bytes, SMALLEST_SLICE_BYTES)
    if whole.exchange_bytes <= 1.5 * limit:
        return whole
    count = -int(-(whole.nbytes + numel * formats.grad.dtype.itemsize) // limit)
    return of_slices(-(-largest // slice_numel(largest, count)))  # so that no slice is empty


def slice_numel(shard_numel: int, slices: int) -> int:
    """Return how many elements of a shard go into each slice. The last ones get what is left."""
    return -(-shard_numel // (slices * CHUNK)) * CHUNK


def sums_in_place(formats: Formats) -> bool:
    """Whether the transport's own reduce-scatter sums these gradients. Others go by all-to-all."""
    return formats.wire in (Format.FP32, Format.FP64)


def row_bytes(formats: Formats, numel: int) -> int:
    """Return the size of the `numel` gradients that go to one rank, in the wire format."""
    if formats.wire is Format.FP8:
        return fp8_wire_bytes(numel // CHUNK)
    return numel * formats.wire.dtype.itemsize


def sent_bytes(formats: Formats, numel: int, ranks: int) -> int:
    """Return the size of `numel` gradients in the wire format, cut into a row for each rank."""
    return ranks * row_bytes(formats, numel // ranks)
