"""Describes a range of a flat buffer as rectangular boxes, which is how checkpoints address a tensor."""

import math
from collections.abc import Iterator, Sequence

Box = tuple[tuple[int, ...], tuple[int, ...]]  # offsets and sizes


def boxes_in_range(shape: Sequence[int], strides: Sequence[int], start: int, stop: int) -> list[Box]:
    """Return the boxes of a strided tensor that lie from `start` to `stop` elements after its first one.

    The tensor may skip elements of the buffer, but `is_nested` must hold.
    """
    if not math.prod(shape):
        return []
    order = _outermost_first(shape, strides)
    sizes, steps = [shape[dim] for dim in order], [strides[dim] for dim in order]
    first, last = (_count_below(sizes, steps, end) for end in (start, stop))

    def in_own_order(values: Sequence[int], default: int) -> tuple[int, ...]:
        return tuple(values[order.index(dim)] if dim in order else default for dim in range(len(shape)))

    found = _row_major_boxes(sizes, first, last) if first < last else ()
    return [(in_own_order(offsets, 0), in_own_order(lengths, 1)) for offsets, lengths in found]


def is_nested(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each stride passes all the elements of the dimensions with smaller strides."""
    extent = 1
    for dim in reversed(_outermost_first(shape, strides)):
        if strides[dim] < extent:
            return False
        extent += (shape[dim] - 1) * strides[dim]
    return True


def element_offset(offsets: Sequence[int], strides: Sequence[int]) -> int:
    return sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))


def _outermost_first(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -strides[dim])


def _count_below(sizes: Sequence[int], strides: Sequence[int], end: int) -> int:
    if end <= 0 or not sizes:
        return int(end > 0)
    rows, rest = divmod(end, strides[0])
    if rows >= sizes[0]:
        return math.prod(sizes)
    return rows * math.prod(sizes[1:]) + _count_below(sizes[1:], strides[1:], rest)


def _row_major_boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Split a range of a row-major tensor into the end of a row, whole rows, and the start of a row."""
    if not shape:
        yield (), ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, inner)
        if not within and (rows := (stop - start) // inner):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * inner
        else:
            end = min(stop - row * inner, inner)
            for offsets, sizes in _row_major_boxes(shape[1:], within, end):
                yield (row, *offsets), (1, *sizes)
            start = row * inner + end
