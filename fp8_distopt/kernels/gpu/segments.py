"""Tables of addresses, through which one launch covers the tensors of many buckets.

The shards are cut into *segments* of equal length, but for the last of each. A segment has a row in the
table, and is the grid's second axis, so a program finds its addresses with one load and no search. The
kernel's own pointers then only give the dtypes.

The addresses are absolute. On ROCm, Triton assumes that an offset from an argument stays in its storage.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from fp8_distopt.kernels.interface import MatrixTable, Quantized, Shard
from fp8_distopt.layout import round_up
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.tensors import has_values

# A row: the segment's length, its first chunk counted through all the shards, and its addresses.
LENGTH, START, SQUARES, PARAM_IDS, CHUNK_IDS, STATE_SCALES, LOCAL_SCALES = map(tl.constexpr, range(7))
GRAD, MASTER, WEIGHT, FIRST_SLOT, SECOND_SLOT, COLUMNS = map(tl.constexpr, range(7, 13))

_ALIGNMENT = tl.constexpr(16)  # bytes, which vector loads need
_PER_SHARD = 32  # segments, on average. Half of a shard's last one has idle programs.
_MULTIPLE = 128  # of a segment's chunks, so that each kernel's programs are full
_MAX_SEGMENTS = 2**16 - 1  # of a CUDA grid's second axis


@dataclass(frozen=True, kw_only=True)
class JoinedShards(Shard):
    """Shards of one kind. The inherited fields are those of the first."""

    segments: torch.Tensor  # int64 [segments, COLUMNS]
    segment_chunks: int


@dataclass(frozen=True)
class JoinedMatrices(MatrixTable):
    addresses: torch.Tensor  # int64 [matrices, 4]: of the buffers that each lies in, as in `Quantized`


def join_shards(shards: Sequence[Shard], squares: Sequence[torch.Tensor]) -> JoinedShards | None:
    vectors = [(s.grad, s.master, s.weight, *s.state, None, None)[:5] for s in shards]
    if len(shards[0].state) > 2 or not all(map(_are_addressable, vectors)):
        return None
    sizes = [len(shard.param_ids) for shard in shards]
    length = min(round_up(-(-sum(sizes) // (_PER_SHARD * len(sizes))), _MULTIPLE), max(sizes))
    rows, pointees, total = [], list[torch.Tensor | None](), 0
    for shard, own_squares, own_vectors, size in zip(shards, squares, vectors, sizes, strict=True):
        scalars = (own_squares, shard.param_ids, shard.chunk_ids, shard.state_scales, shard.local_scales)
        pointees += (tensors := (*scalars, *own_vectors))
        for start in range(0, size, length):
            rows.append([min(length, size - start), total + start, *(_address(t, start) for t in tensors)])
        total += size
    if len(rows) > _MAX_SEGMENTS:
        return None
    return JoinedShards(**vars(shards[0]), segments=_table(rows, pointees), segment_chunks=length)


def join_matrices(parts: Sequence[tuple[Quantized, MatrixTable]]) -> JoinedMatrices | None:
    if not all(_are_addressable(buffers[::2]) for buffers, _ in parts):
        return None
    table = MatrixTable.build(
        [entry for _, own in parts for entry in own.entries], parts[0][1].matrices.device
    )
    rows = [[_address(flat, 0) for flat in buffers] for buffers, own in parts for _ in own.entries]
    pointees = [flat for buffers, _ in parts for flat in buffers]
    return JoinedMatrices(**vars(table), addresses=_table(rows, pointees))


def _are_addressable(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Triton's interpreter works on host copies of a GPU's tensors, so their addresses are of no use."""
    return all(
        has_values(tensor)
        and (isinstance(row, triton.JITFunction) or devices.is_host(tensor.device))
        and tensor.data_ptr() % _ALIGNMENT.value == 0
        for tensor in tensors
        if tensor is not None
    )


def _address(tensor: torch.Tensor | None, start: int) -> int:
    if tensor is None or not tensor.numel():
        return 0
    address = tensor.data_ptr() + start * tensor.stride(0) * tensor.itemsize
    return address - (address >> 63 << 64)  # an XPU's addresses have the top bit set


def _table(rows: list[list[int]], pointees: Sequence[torch.Tensor | None]) -> torch.Tensor:
    tensors = [tensor for tensor in pointees if tensor is not None]
    table = torch.tensor(rows, dtype=torch.int64, device=tensors[0].device)
    vars(table)["pointees"] = tensors  # so that no address outlives its memory
    return table


@triton.jit
def row(segments: tl.tensor) -> tl.tensor:
    return segments + tl.program_id(1) * COLUMNS


@triton.jit
def scalars(like: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """Load an address, as a pointer of the type of `like`."""
    return tl.load(entry).to(like.dtype)


@triton.jit
def per_chunk(
    segment: tl.tensor, param_ids: tl.tensor, chunk_ids: tl.tensor, state_scales: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load the addresses of the three tables that have a row for each chunk."""
    return (
        scalars(param_ids, segment + PARAM_IDS),
        scalars(chunk_ids, segment + CHUNK_IDS),
        scalars(state_scales, segment + STATE_SCALES),
    )


@triton.jit
def vectors(like: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """As `scalars`, for an aligned address. Without the hint, Triton would access one element at a time."""
    return tl.multiple_of(tl.load(entry).to(like.dtype), _ALIGNMENT)
