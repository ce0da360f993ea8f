"""The weight storage of a bucket of Transformer Engine's FP8 weights."""

from collections.abc import Sequence

import torch

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.user_buffers import Allocator
from fp8_distopt.integrations.transformer_engine.nvfp4.bucket_storage import Nvfp4BucketStorage
from fp8_distopt.integrations.transformer_engine.nvfp4.tensor import Nvfp4Weight
from fp8_distopt.integrations.transformer_engine.scaling import te_scale
from fp8_distopt.integrations.transformer_engine.tensors import TeTensorStorage
from fp8_distopt.kernels.interface import Kernels, ScaleTable, Shard
from fp8_distopt.layout import BucketPlan
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.optim.weights.fp8_bucket_storage import Fp8BucketStorage
from fp8_distopt.optim.weights.fp8_scales import Fp8Scales, ScaleRule
from fp8_distopt.runtime import devices, torch_private


def bucket_storage(
    plan: BucketPlan, table: ParamTable, rank: int, sent: Allocator, scales: Fp8Scales
) -> WeightStorage:
    if isinstance(table[plan.placements[0].index].external, Nvfp4Weight):
        return Nvfp4BucketStorage(plan, table, rank, sent)
    return TeBucketStorage(plan, table, rank, sent, scales)


class TeBucketStorage(Fp8BucketStorage):
    """Points the library's tensors at the bucket, and tells them of every change.

    To detect the library's own writes, it keeps a snapshot of this rank's codes and of the scales.
    """

    def __init__(
        self, plan: BucketPlan, table: ParamTable, rank: int, sent: Allocator, scales: Fp8Scales
    ) -> None:
        super().__init__(plan, table, rank, sent, scales)
        self._tensors = [fp8 for fp8 in self.storages if isinstance(fp8, TeTensorStorage)]
        self._snapshot: list[torch.Tensor] = []
        needs_rule = not self.key.local_scales and not all(fp8.recipe.is_like_ours for fp8 in self._tensors)
        if needs_rule and not isinstance(scales.rule, TeScaleRule):
            held = [(table[index].fp8, span) for index, span in scales.spans.items()]
            members = [(fp8, span) for fp8, span in held if isinstance(fp8, TeTensorStorage)]
            scales.rule = TeScaleRule(members, scales.values)

    def pack(self, mesh: Mesh, shard: Shard | None) -> None:
        super().pack(mesh, shard)
        if shard is not None:
            codes, scales = self._codes_and_scales()
            self._snapshot = [codes.clone(), scales]
            for fp8 in self._tensors:
                fp8.drop_initial_values()

    def sync_user_writes(self) -> None:
        """Reads one flag on the host, so it is left out of a CUDA graph."""
        for info, _ in self.members:
            info.require_unchanged()
        if devices.is_capturing(self.buffer.device):
            return
        (codes, scales), (old_codes, old_scales) = self._codes_and_scales(), self._snapshot
        changed = (codes != old_codes).any() | (scales != old_scales).any()
        if not all(fp8.is_in_place() for fp8 in self._tensors) or bool(changed):
            for fp8 in self._tensors:
                fp8.sync_user_writes()
            self._take_snapshot()

    def before_save(self) -> None:
        self.sync_user_writes()

    def after_gather(self, kernels: Kernels) -> None:
        super().after_gather(kernels)
        for fp8 in self._tensors:
            fp8.copy_to_tensor()
        self._take_snapshot()

    def tensors_by_category(self) -> dict[str, list[torch.Tensor]]:
        held = super().tensors_by_category()
        held["tables"] += self._snapshot
        held["transposes"] += [copy for fp8 in self._tensors for copy in fp8.extra_transposes()]
        return held

    def _seed_scales(self, mesh: Mesh) -> None:
        """A delayed scale outlives a cast, so all ranks take rank 0's."""
        delayed = [
            (at, f) for at, f in zip(self.plan.placements, self._tensors, strict=True) if f.recipe.delayed
        ]
        for placement, fp8 in delayed:
            self._scales.values[self._scales.spans[placement.index]] = fp8.scale
        if delayed:
            mesh.world.broadcast(self._scales.values[self._slots])

    def _codes_and_scales(self) -> tuple[torch.Tensor, torch.Tensor]:
        scales = torch.cat([fp8.te_scale_view().reshape(-1) for fp8 in self._tensors])
        return self.own_weights.view(torch.int64), scales.view(torch.uint8)

    def _take_snapshot(self) -> None:
        for kept, now in zip(self._snapshot, self._codes_and_scales(), strict=True):
            kept.copy_(now)


class TeScaleRule(ScaleRule):
    """Applies `TeScaling`. A delayed scale rides through the all-reduce in the padding after its slot."""

    def __init__(self, members: Sequence[tuple[TeTensorStorage, slice]], values: torch.Tensor) -> None:
        self._fp8_max, self._least = torch.zeros_like(values), torch.zeros_like(values)
        for fp8, span in members:
            self._fp8_max[span] = 0 if fp8.recipe.power_of_two else fp8.recipe.weight.max_value
            self._least[span] = fp8.recipe.least_amax
        self._delayed = [fp8 for fp8, _ in members if fp8.recipe.delayed]
        firsts = [span.start for fp8, span in members if fp8.recipe.delayed]
        self._slots = torch.tensor(firsts, dtype=torch.int64, device=values.device)

    def tensors(self) -> list[torch.Tensor]:
        return [self._fp8_max, self._least, self._slots]

    def before_update(self, table: ScaleTable) -> None:
        """Ranks that ran different forwards may have different scales. The amaxes' all-reduce picks one."""
        if self._delayed:
            scales = torch.cat([fp8.quantizer_state()[0] for fp8 in self._delayed]).reciprocal()
            table.multipliers.index_copy_(0, self._slots, scales.reciprocal())
            table.amax_bits.index_copy_(0, self._slots + 1, scales.view(torch.int32))

    def choose(self, amax_bits: torch.Tensor, max_exponents: torch.Tensor) -> torch.Tensor:
        """Also passes the amaxes of all ranks on to the quantizers of delayed scaling."""
        amaxes = amax_bits.clamp(min=0).view(torch.float32)
        scales = te_scale(amaxes.maximum(self._least), max_exponents, self._fp8_max)
        if self._delayed:
            scales.index_copy_(0, self._slots, amaxes.index_select(0, self._slots + 1))
            theirs = [fp8.quantizer_state()[1] for fp8 in self._delayed]
            torch_private.foreach_maximum_(theirs, amaxes.index_select(0, self._slots).split(1))
        return scales
