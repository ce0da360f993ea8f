"""Describes a tensor that may be a DTensor: its local tensor, and where that lies in the whole.

The *tensor ranks* are the ranks that together hold one copy of a model, or of a pipeline stage. A DTensor is
sharded or replicated over them, and any other tensor counts as replicated.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard, cast

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt.runtime import torch_private

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh, DTensor

Runs = tuple[range, ...]  # the indices that a rank holds along one dimension, in their local order


class Box(NamedTuple):
    """A block of `sizes`, at `offsets` in the whole tensor and at `local_offsets` in the local one."""

    offsets: tuple[int, ...]
    local_offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def in_whole(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offsets, self.sizes, strict=True))

    @property
    def in_local(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.local_offsets, self.sizes, strict=True))


@dataclass(frozen=True)
class LocalPart:
    """This rank's part of a tensor. It may be empty.

    Args:
        global_shape: The shape of the whole.
        runs: For each dimension. A strided shard, as of a fused gate and up projection, has several.
        largest_shape: The shape of the largest part on any rank.
        is_first: No earlier tensor rank holds this part. The first holders have each element once.
        is_sharded: The tensor ranks hold different parts.
    """

    global_shape: tuple[int, ...]
    runs: tuple[Runs, ...]
    largest_shape: tuple[int, ...]
    is_first: bool
    is_sharded: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape(self.runs)

    def boxes(self) -> list[Box]:
        """Return the blocks that make up the local tensor."""
        starts = (itertools.accumulate(map(len, runs), initial=0) for runs in self.runs)
        placed = (list(zip(runs, at, strict=False)) for runs, at in zip(self.runs, starts, strict=True))
        return [
            Box(tuple(r.start for r, _ in box), tuple(at for _, at in box), tuple(len(r) for r, _ in box))
            for box in itertools.product(*placed)
        ]

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """Return this part of a tensor of the global shape. It is a view if the part is one box."""
        for dim, runs in enumerate(self.runs):
            pieces = [whole.narrow(dim, run.start, len(run)) for run in runs or (range(0),)]
            whole = torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
        return whole


def is_dtensor(tensor: object) -> TypeGuard[DTensor]:
    """It does not import the class, which is slow. Nobody can have a DTensor before that import."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_tensor(tensor: Any) -> Any:
    """Return the very tensor inside a DTensor, outside autograd. Anything else is returned as it is."""
    return torch_private.dtensor_local(tensor) if is_dtensor(tensor) else tensor


def local_parameter(param: torch.Tensor) -> torch.Tensor:
    """As `local_tensor`, but make that a Parameter that is frozen if `param` is. It gets no gradient."""
    if not is_dtensor(param):
        return param
    local = local_tensor(param)
    if not isinstance(local, nn.Parameter):
        torch_private.set_dtensor_local(param, local := nn.Parameter(local.detach(), requires_grad=False))
    return local if local.requires_grad == param.requires_grad else local.requires_grad_(param.requires_grad)


def placed_like(local: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Wrap this rank's part of a tensor that is distributed as `like` is, outside autograd.

    The result's local tensor is `local` itself, which may have another dtype than `like`.
    """
    if not is_dtensor(like):
        return local
    with torch_private.no_dispatch_modes():
        blank = torch.empty(0, dtype=local.dtype, device=local.device)
        layout = like.device_mesh, like.placements
        placed = type(like).from_local(
            blank, *layout, run_check=False, shape=like.shape, stride=like.stride()
        )
    torch_private.set_dtensor_local(placed, local)
    return placed


def local_values(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return the part of `values` that goes with the local tensor of `like`.

    It is collective if `values` is a DTensor with other placements. Partial values are then summed.
    """
    if not is_dtensor(values):
        return local_part(like).take(waited(values)) if is_dtensor(like) else waited(values)
    if not is_dtensor(like) or values.device_mesh != like.device_mesh:
        return local_values(whole_tensor(values), like)
    if values.placements != like.placements:
        values = cast("DTensor", values.detach()).redistribute(placements=like.placements)
    return waited(local_tensor(values))


def whole_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Collective over a DTensor's mesh. Return all its values as a plain tensor."""
    return waited(cast("DTensor", tensor.detach()).full_tensor()) if is_dtensor(tensor) else tensor


def waited(tensor: Any) -> torch.Tensor:
    """Unwrap what an asynchronous `redistribute` returns, which has no memory. It is outside autograd."""
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def local_shapes(tensor: torch.Tensor) -> set[tuple[int, ...]]:
    """Return the shapes that its local tensors have on all ranks."""
    parts = {_all_of(tensor.shape)}
    for dim, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
        if hasattr(placement, "dim"):
            count = cast("DTensor", tensor).device_mesh.size(dim)
            parts = {_cut(runs, placement, count, index) for runs in parts for index in range(count)}
    return set(map(_shape, parts))


def local_part(tensor: torch.Tensor, tensor_ranks: Sequence[int] = ()) -> LocalPart:
    """Describe any tensor. Only `is_first` needs `tensor_ranks`, which are global ranks."""
    shape = () if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)
    own = largest = _all_of(shape)
    if not is_dtensor(tensor):
        is_first = len(tensor_ranks) < 2 or dist.get_rank() == tensor_ranks[0]
        return LocalPart(shape, own, shape, is_first, is_sharded=False)
    mesh, place = tensor.device_mesh, tensor.device_mesh.get_coordinate() or ()
    is_first, is_sharded = not tensor_ranks or tensor_ranks[0] in mesh.mesh.flatten().tolist(), False
    for dim, (placement, index) in enumerate(zip(tensor.placements, place, strict=True)):
        if hasattr(placement, "dim"):
            own, largest = (_cut(r, placement, mesh.size(dim), i) for r, i in ((own, index), (largest, 0)))
            is_sharded |= mesh.size(dim) > 1
        elif index and set(ranks_along(mesh, dim)) <= set(tensor_ranks):
            is_first = False
    return LocalPart(shape, own, _shape(largest), is_first, is_sharded)


def ranks_along(mesh: DeviceMesh, dim: int) -> list[int]:
    """Return the global ranks that differ from this one only in one dimension of the mesh."""
    return dist.get_process_group_ranks(mesh.get_group(dim))


def _all_of(shape: Sequence[int]) -> tuple[Runs, ...]:
    return tuple((range(size),) if size else () for size in shape)


def _cut(runs: tuple[Runs, ...], placement: Any, count: int, index: int) -> tuple[Runs, ...]:
    """Apply a Shard. A strided one cuts each of `split_factor` pieces, and joins what a rank gets of them."""
    dim, pieces = placement.dim % len(runs), getattr(placement, "split_factor", 1)
    kept = [run for piece in range(pieces) for run in _chunk(_chunk(runs[dim], pieces, piece), count, index)]
    return *runs[:dim], tuple(kept), *runs[dim + 1 :]


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk`: the last chunks may be shorter, or empty."""
    size, kept = -(-sum(map(len, runs)) // count), []
    start = index * size
    for run in runs:
        kept.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return tuple(filter(None, kept))


def _shape(runs: tuple[Runs, ...]) -> tuple[int, ...]:
    return tuple(sum(map(len, each)) for each in runs)
