"""Apex's `param_sync_dtype`: weights that are all-gathered in fewer bits than their dtype has.

It is the one case in which a weight is not the plain cast of its master.
"""

from dataclasses import dataclass

import torch

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.user_buffers import ORDINARY, Allocator
from fp8_distopt.kernels.interface import Kernels, Shard
from fp8_distopt.layout import BucketPlan
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.buffers.weight_storage import WeightStorage


@dataclass(frozen=True)
class GatherAs:
    """The `storage` of a bucket group. Weights that would lose no bits in `dtype` travel as they are."""

    dtype: torch.dtype

    def __call__(self, plan: BucketPlan, table: ParamTable, rank: int, sent: Allocator) -> WeightStorage:
        own, wire = table[plan.placements[0].index].param.dtype, self.dtype
        fits = (
            torch.promote_types(own, wire) == wire
            if wire.is_floating_point
            else wire.itemsize >= own.itemsize
        )
        if fits:
            return WeightStorage(plan, table, rank, sent)
        return NarrowGatherStorage(plan, table, rank, sent, wire)


class NarrowGatherStorage(WeightStorage):
    """A float on the wire is the rounded weight, and an integer is its most significant bytes.

    The kernels update an exact copy of this rank's shard.
    """

    def __init__(
        self, plan: BucketPlan, table: ParamTable, rank: int, sent: Allocator, wire: torch.dtype
    ) -> None:
        super().__init__(plan, table, rank, ORDINARY)
        self._own = plan.shard(rank)
        self.own_weights = torch.zeros_like(self.own_weights)
        self._wire = sent.zeros(plan.numel, dtype=wire, device=table.device)

    def pack(self, mesh: Mesh, shard: Shard | None) -> None:
        super().pack(mesh, shard)
        self.own_weights.copy_(self.buffer[self._own])
        _narrow(self.buffer, self._wire)
        _widen(self._wire, self.buffer)

    def sync_user_writes(self) -> None:
        super().sync_user_writes()
        self.before_save()

    def before_save(self) -> None:
        seen, sent = self.buffer[self._own], torch.empty_like(self.own_weights)
        _widen(self._wire[self._own], sent)
        torch.where(seen == sent, self.own_weights, seen, out=self.own_weights)

    def before_gather(self) -> None:
        _narrow(self.own_weights, self._wire[self._own])

    def buffers_to_gather(self) -> list[torch.Tensor]:
        return [self._wire]

    def after_gather(self, kernels: Kernels) -> None:
        _widen(self._wire, self.buffer)
        super().after_gather(kernels)

    def tensors_by_category(self) -> dict[str, list[torch.Tensor]]:
        return {"weights": [self.buffer, self.own_weights, self._wire]}


def _narrow(values: torch.Tensor, wire: torch.Tensor) -> None:
    wire.copy_(values if wire.is_floating_point() else _top_words(values, wire))


def _widen(wire: torch.Tensor, values: torch.Tensor) -> None:
    (values if wire.is_floating_point() else _top_words(values.zero_(), wire)).copy_(wire)


def _top_words(values: torch.Tensor, wire: torch.Tensor) -> torch.Tensor:
    """View the most significant word of each value. All supported devices are little-endian."""
    return values.view(wire.dtype).view(len(values), -1).select(1, -1)
