"""Holds what the init function has written, unrounded and spread over the ranks, until the buckets take it.

One parameter is whole at a time. When the function turns to another, every rank keeps a slice of rank 0's
values. When it returns to one, as a parent that rescales its child's weight does, that is gathered again.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.errors import RankMismatchError
from fp8_distopt.optim.building.pending import PlaceOutsideBuckets
from fp8_distopt.runtime import allocation
from fp8_distopt.runtime.slabs import in_slabs
from fp8_distopt.runtime.tensors import in_memory_order, with_strides, writing_like

_END = -1
_UNSET_BYTE = 0xA5


class _OtherRankLeft(Exception):
    """It unwinds the init function, on the ranks that waited for one that has failed or gone another way."""


@contextmanager
def together(mesh: Mesh) -> Iterator[None]:
    """Collective. As `fail_together`, over the data-parallel and the tensor ranks."""
    with fail_together(mesh.tensor.control), fail_together(mesh.control):
        yield


def mark_unset(dense: torch.Tensor) -> torch.Tensor:
    """Fill it with NaN, which survives arithmetic, or else with a pattern that no program would write."""
    if dense.is_floating_point() or dense.is_complex():
        return dense.fill_(torch.nan)
    in_memory_order(dense).view(torch.uint8).fill_(_UNSET_BYTE)
    return dense


def is_unset(tensor: torch.Tensor) -> bool:
    """Whether any element is still as `mark_unset` left it."""
    if tensor.is_meta or not tensor.numel():
        return tensor.is_meta
    if tensor.is_floating_point() or tensor.is_complex():
        return any(slab.isnan().any() for slab in in_slabs(tensor))
    elements = tensor.contiguous().view(-1).view(torch.uint8).view(-1, tensor.itemsize)
    marked = (elements == _UNSET_BYTE).all(1)
    is_possible_value = tensor.itemsize < 4 and tensor.dtype != torch.bool
    return bool(marked.all() if is_possible_value else marked.any())


class Staging:
    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self.device, self._mesh = device, mesh
        self.transports = mesh.tensor.transport, mesh.world
        self._whole: Staged | None = None
        self._has_parted = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Collective. Run the init function in this block. An error on one rank is raised on all."""
        with together(self._mesh), ExitStack() as stack:
            stack.push(lambda kind, *_: kind is _OtherRankLeft)
            try:
                yield
            except Exception:
                if not self._has_parted:
                    self._agree(_END, has_failed=True)
                raise
            self._turn_to(None)
        if self._has_parted:
            raise RankMismatchError(
                "init_fn used the parameters in different orders on different ranks. Let it do the same on "
                "all of them: they get the values of rank 0 anyway."
            )

    def make_whole(self, staged: "Staged") -> torch.Tensor:
        """Collective, unless it is whole already."""
        if staged is not self._whole:
            self._turn_to(staged)
        assert staged.flat is not None
        return staged.flat

    def _turn_to(self, staged: "Staged | None") -> None:
        if self._has_parted or not self._agree(_END if staged is None else staged.number):
            raise _OtherRankLeft
        with writing_like(None):
            if self._whole is not None:
                self._whole.scatter()
            if staged is not None:
                staged.flat = staged.gather()
        self._whole = staged

    def _agree(self, number: int, has_failed: bool = False) -> bool:
        """Collective. It precedes all other collectives, so no rank waits for one that has left."""
        values = [int(has_failed), number, -number]
        for control in (self._mesh.tensor.control, self._mesh.control):
            values = control.all_reduce_max(values)
        self._has_parted = bool(values[0]) or values[1] != -values[2]
        return not self._has_parted


class Staged(PlaceOutsideBuckets):
    """One parameter's values, and the `Place` of the tensor that stands for it in the init function."""

    def __init__(self, staging: Staging, number: int, like: torch.Tensor) -> None:
        super().__init__(like, staging.device)
        self._staging, self.number = staging, number
        self.flat: torch.Tensor | None = None  # while it is whole
        self.is_unset = like.numel() > 0
        self._slice: torch.Tensor | None = None
        self._ranks = staging.transports[0].size * staging.transports[1].size

    def gathered(self) -> torch.Tensor:
        return self._staging.make_whole(self)[: self._like.numel()]

    def read(self) -> torch.Tensor:
        """Collective. Return the final values."""
        return with_strides(self.gather()[: self._like.numel()], self._like.shape, self._like.stride())

    def scatter(self) -> None:
        """Collective."""
        assert self.flat is not None
        part, self.flat = self.flat, None
        self.is_unset = is_unset(part[: self._like.numel()])
        for transport in self._staging.transports:
            for slab in in_slabs(part) if len(part) else ():
                transport.broadcast(slab)
            part = part.view(transport.size, len(part) // transport.size)[transport.rank]
        self._slice = part if self._ranks == 1 else self._allocate(len(part)).copy_(part)

    def gather(self) -> torch.Tensor:
        """Collective. Return the flat elements, padded to a multiple of the ranks."""
        if self._slice is not None and self._ranks == 1:
            return self._slice
        whole = self._allocate(-(-self._like.numel() // self._ranks) * self._ranks)
        if self._slice is None or not len(whole):
            return mark_unset(whole)
        tensor, data = self._staging.transports
        part = whole.view(tensor.size, -1)[tensor.rank]
        part.view(data.size, -1)[data.rank].copy_(self._slice)
        data.all_gather(part).wait()
        tensor.all_gather(whole).wait()
        return whole

    def _allocate(self, numel: int) -> torch.Tensor:
        return allocation.zeros(numel, dtype=self._like.dtype, device=self._staging.device)
