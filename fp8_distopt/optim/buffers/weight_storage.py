"""The weight-storage seam: how one bucket's weights are held, written and gathered."""

from typing import cast

import torch

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.kernels.interface import Kernels, Shard
from fp8_distopt.layout import BucketPlan
from fp8_distopt.optim.buffers.param_table import BucketKey, ParamTable
from fp8_distopt.precision import Format
from fp8_distopt.runtime import allocation
from fp8_distopt.runtime.tensors import is_same_view


class WeightStorage:
    """Weights in their own dtype, as views of one flat buffer. Subclasses hold them in other ways.

    The engine calls `pack` and `init_masters` once. In each step it calls `sync_user_writes`, lets a kernel
    write `own_weights` and `local_scales`, calls `before_gather`, all-gathers `buffers_to_gather()`, and
    calls `after_gather` before anything reads a weight.
    """

    def __init__(self, plan: BucketPlan, table: ParamTable, rank: int) -> None:
        self.plan, self.key, self.rank = plan, cast(BucketKey, plan.key), rank
        self.members = [(table[placement.index], placement) for placement in plan.placements]
        self.buffer = allocation.zeros(plan.numel, dtype=self.key.dtype, device=table.device)
        self.own_weights = self.buffer[plan.shard(rank)]
        self.local_scales: torch.Tensor | None = None
        self._views = [info.view(self.buffer[placement.span]) for info, placement in self.members]

    def pack(self, mesh: Mesh) -> torch.Tensor:
        """Collective. Move the parameters in, with rank 0's values. Returns the initial masters, flat."""
        for (info, _), view in zip(self.members, self._views, strict=True):
            view.copy_(info.param)
            info.param.data = view
        mesh.world.broadcast(self.buffer)
        return self.buffer

    def init_masters(self, shard: Shard, values: torch.Tensor) -> None:
        """Set the masters from this rank's chunks of what `pack` returned."""
        if shard.formats.master is not Format.REMAINDER:  # a remainder starts at zero
            shard.master.copy_(values)

    def sync_user_writes(self) -> None:
        """Copy in values that the user assigned, as with `param.data = values`."""
        for (info, _), view in zip(self.members, self._views, strict=True):
            info.require_unchanged()
            if not is_same_view(info.param, view):
                view.copy_(info.param.clone())
                info.param.data = view

    def before_gather(self) -> None:
        """Bring this rank's shard of `buffers_to_gather()` up to date."""

    def buffers_to_gather(self) -> list[torch.Tensor]:
        """Return the buffers to all-gather."""
        return [self.buffer]

    def after_gather(self, kernels: Kernels) -> None:
        """Rebuild whatever is derived from the gathered buffers."""

    def tensors_by_category(self) -> dict[str, list[torch.Tensor]]:
        """List its tensors under the headings of the memory report."""
        return {"weights" if self.key.formats else "frozen_weights": [self.buffer]}
