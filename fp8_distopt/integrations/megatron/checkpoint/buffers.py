"""Where Megatron's own optimizer keeps each parameter: in which flat buffer and bucket, and at what offset.

Its `dp_reshardable` layout and its `torch` format save those buffers, and no names. Before 0.18 these rules
are part of the constructor that allocates the buffers, so they cannot be called.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from megatron.core.fp8_utils import is_float8tensor

from fp8_distopt.integrations.megatron.checkpoint.sections import Entry, Section, misfit

_ALIGNMENT = 64  # of each parameter's first element within its bucket


class Buffer(NamedTuple):
    dtype: torch.dtype  # uint8 for quantized parameters
    entries: list[Entry]  # in the buffer's order, which is the reverse of the model's


class Position(NamedTuple):
    bucket: int
    offset: int


def buffers_of(section: Section, quantized: bool) -> list[Buffer]:
    """A chunk has one for each dtype and rule. `quantized` is False for a run without FP8 or FP4 weights."""
    buffers: dict[object, Buffer] = {}
    for entry in section.entries:
        dtype = torch.uint8 if quantized and is_float8tensor(entry.param) else entry.param.dtype
        buffers.setdefault((entry.chunk, dtype, entry.shard.slots), Buffer(dtype, [])).entries.insert(
            0, entry
        )
    return list(buffers.values())


def saved_buffers(section: Section, dtype_keys: Sequence[object]) -> list[Buffer]:
    """Return the buffers of the run that saved buffers under these keys, each of which names a dtype."""
    saved = ["uint8" in str(key) for key in dtype_keys]
    buffers = buffers_of(section, any(saved))
    if sum(saved) != sum(buffer.dtype == torch.uint8 for buffer in buffers):
        raise misfit(
            "it was saved with other FP8 or FP4 parameters. Keep that run's --fp8-param-gather and "
            "--fp4-param-gather (in Bridge, mixed_precision.fp8_param_gather and fp4_param_gather)"
        )
    if saved != [buffer.dtype == torch.uint8 for buffer in buffers]:
        raise misfit(f"it has {len(saved)} buffer(s), where the chunks and dtypes here make {len(buffers)}")
    return buffers


def bucket_sizes(buffer: Buffer, limit: int | None) -> list[int]:
    """Return the sizes that Megatron's `bucket_size` gives, without the padding at each bucket's end."""
    sizes, end = [], 0
    for entry in buffer.entries:
        is_alone = getattr(entry.param, "shared_embedding", False)
        if is_alone and end:
            sizes.append(_aligned(end))
            end = 0
        end = _aligned(end) + entry.param.numel()
        if is_alone or (limit is not None and end >= limit):
            sizes.append(end)
            end = 0
    return [*sizes, end] if end else sizes


def positions(buffer: Buffer, sizes: Sequence[int]) -> list[Position]:
    """Place the parameters in buckets of the saved sizes, whatever `bucket_size` gave them."""
    found, bucket, end = [], 0, 0
    for entry in buffer.entries:
        if end and sizes[bucket] in (end, _aligned(end)):
            bucket, end = bucket + 1, 0
        found.append(Position(bucket, _aligned(end)))
        end = _aligned(end) + entry.param.numel()
        if bucket == len(sizes) or end > sizes[bucket]:
            raise misfit(f"its buckets have no place for '{entry.name}'")
    if (bucket + 1, end) != (len(sizes), sizes[-1]):
        raise misfit("its buckets hold more parameters than this rank has")
    return found


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT
