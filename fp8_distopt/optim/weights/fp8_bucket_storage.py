"""The weight storage of a bucket of FP8 weights."""

from typing import cast

import torch

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.fp8.master import MasterPiece, round_to_int16
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.kernels import reference
from fp8_distopt.kernels.formats import MASTER
from fp8_distopt.kernels.interface import Kernels, Matrix, MatrixTable, Quantized, Shard
from fp8_distopt.kernels.scales import scale_values, to_e8m0
from fp8_distopt.layout import CHUNK, BucketPlan
from fp8_distopt.optim.buffers.param_table import ParamInfo, ParamTable
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.optim.weights.fp8_scales import Fp8Scales
from fp8_distopt.recipes import MX_BLOCK, DelayedScaling
from fp8_distopt.runtime import allocation
from fp8_distopt.runtime.bits import bitcast

_NO_MASTER = torch.iinfo(torch.int32).min


class Fp8BucketStorage(WeightStorage):
    """FP8 codes, and the transposes of those weights that cache one.

    Scales live in the shared `Fp8Scales` table, except MXFP8's, which are E8M0 bytes held here. Those
    are computed by each rank alone and gathered with the codes (`local_scales`), unless blocks cross chunks:
    then they have slots in the table as well.
    """

    def __init__(self, plan: BucketPlan, table: ParamTable, rank: int, scales: Fp8Scales) -> None:
        super().__init__(plan, table, rank)
        self._scales, self._is_mx = scales, self.key.block == MX_BLOCK
        self._storages = [cast(Fp8Storage, info.fp8) for info, _ in self.members]
        if self.key.local_scales:
            own, width = plan.shard(rank), MX_BLOCK.columns
            self._e8m0 = self.buffer.new_zeros(plan.numel // width)
            self.local_scales = self._e8m0[own.start // width : own.stop // width].view(-1, CHUNK // width)
        else:
            first, last = (scales.spans[plan.placements[end].index] for end in (0, -1))
            self._slots = slice(first.start, last.stop)
            self._e8m0 = self.buffer.new_zeros((last.stop - first.start) * self._is_mx)

        self._matrices: list[Matrix] = []
        cached, cache_size, cache_scales = [], 0, 0
        for fp8, at in zip(self._storages, plan.placements, strict=True):
            if self.key.local_scales:
                scale_offset = at.offset // MX_BLOCK.columns
            else:
                scale_offset = scales.spans[at.index].start - self._slots.start
            rows, columns = fp8.data.shape
            self._matrices.append(Matrix(at.offset, cache_size, rows, columns, scale_offset, cache_scales))
            if fp8.transposed is not None:
                cached.append(self._matrices[-1])
                cache_size += at.numel
            cache_scales += 0 if fp8.transposed_scale is None else fp8.transposed_scale.numel()
        self._cache = allocation.zeros(cache_size, dtype=torch.uint8, device=table.device)
        self._cache_e8m0 = self.buffer.new_empty(cache_scales)
        self._cached = MatrixTable.build(cached, table.device) if cached else None

    def pack(self, mesh: Mesh) -> torch.Tensor:
        formats = self.key.formats
        masters = allocation.zeros(self.plan.numel, dtype=torch.float32, device=self.buffer.device)
        for fp8, (info, placement) in zip(self._storages, self.members, strict=True):
            info.view(masters[placement.span]).copy_(fp8.unrounded_values())
        mesh.world.broadcast(masters)
        if formats is not None:
            self._inherit_sharded_masters(masters, mesh)
            for placement in self.plan.placements if formats.master.scaled else ():
                masters[placement.span] = round_to_int16(masters[placement.span])
        self._seed_scales(mesh)
        for fp8, matrix, (info, placement) in zip(self._storages, self._matrices, self.members, strict=True):
            earlier, values = fp8.master, masters[placement.span]
            self._point_at_buffers(fp8, matrix, info)
            fp8.cast_from(info.view(values))
            if formats is None and not self.key.is_external and earlier is not None and earlier.learned:
                # Kept for when the weight trains again. A view would keep the earlier bucket alive.
                fp8.master = (
                    earlier.copy_to(values.device)
                    if earlier.sharded
                    else MasterPiece(values.clone(), learned=True)
                )
        return masters

    def init_masters(self, shard: Shard, values: torch.Tensor) -> None:
        scaled = shard.formats.master.scaled
        for fp8, placement in zip(self._storages, self.plan.placements, strict=True):
            at = self.plan.fragment(placement, self.rank)
            scales = shard.state_scales[at.chunks, MASTER : MASTER + 1] if scaled else None
            piece = shard.master.view(-1)[at.in_shard]
            fp8.master = MasterPiece(piece, at.param_start, self.plan.ranks > 1, scales, learned=True)
            fp8.master.write(values[at.chunks])

    def sync_user_writes(self) -> None:
        """Nothing to do: an `Fp8Weight` passes every write on to its master at once."""

    def export_scales(self) -> None:
        """Copy MXFP8 scales into the shared table. A user's write updates only `_e8m0`."""
        if self._is_mx:
            self._scales.values[self._slots].copy_(scale_values(self._e8m0))

    def import_scales(self) -> None:
        """Copy MXFP8 scales back from the shared table."""
        if self._is_mx:
            self._e8m0.copy_(to_e8m0(self._scales.values[self._slots]))

    def buffers_to_gather(self) -> list[torch.Tensor]:
        return [self.buffer, self._e8m0] if self.key.local_scales else [self.buffer]

    def after_gather(self, kernels: Kernels) -> None:
        if self._cached is not None and self._is_mx and self.key.fp8_format is not None:
            kernels.requantize(self._buffers(cached=True), self._cached, self.key.fp8_format)
        elif self._cached is not None:
            kernels.transpose(self.buffer, self._cache, self._cached)

    def tensors_by_category(self) -> dict[str, list[torch.Tensor]]:
        tables = [self._cached.matrices, self._cached.tile_matrix] if self._cached else []
        own = {"transposes": [self._cache], "scales": [self._e8m0, self._cache_e8m0], "tables": tables}
        return super().tensors_by_category() | own

    def _seed_scales(self, mesh: Mesh) -> None:
        """A hook for subclasses, to set delayed scales before the first cast."""

    def _buffers(self, cached: bool) -> Quantized:
        scales, cache_scales = (self._e8m0, self._cache_e8m0) if self._is_mx else (None, None)
        return Quantized(self.buffer, scales, *((self._cache, cache_scales) if cached else (None, None)))

    def _point_at_buffers(self, fp8: Fp8Storage, matrix: Matrix, info: ParamInfo) -> None:
        data, scale, fp8.transposed, fp8.transposed_scale = matrix.views(
            self._buffers(fp8.transposed is not None)
        )
        if scale is None:
            span = self._scales.spans[info.index]
            scale = self._scales.values[span][: fp8.scale.numel()].view(fp8.scale.shape)
            if isinstance(fp8.recipe, DelayedScaling) and info.has_state:
                fp8.delayed_scales = self._scales.values[span]
                fp8.delayed_amaxes = self._scales.table.amax_bits[span]
        fp8.data, fp8.scale, fp8.master = data, scale, None

    def _inherit_sharded_masters(self, masters: torch.Tensor, mesh: Mesh) -> None:
        """Gather an earlier optimizer's masters, and keep each value that still quantizes to its FP8 byte."""
        world, placements = mesh.world, self.plan.placements
        pieces = [fp8.master if fp8.master and fp8.master.sharded else None for fp8 in self._storages]
        inherits = mesh.control.all_reduce_max([world.rank == 0 and piece is not None for piece in pieces])
        if not any(inherits):
            return
        bits = torch.full_like(masters, _NO_MASTER, dtype=torch.int32)
        for piece, placement in zip(pieces, placements, strict=True):
            if piece is not None:
                bits[placement.span][piece.span] = bitcast(piece.read(), torch.int32)
        world.all_reduce(bits, "max")
        flat_scales = torch.cat([scale_values(fp8.scale).reshape(-1) for fp8 in self._storages])
        world.broadcast(flat_scales)
        scales = flat_scales.split([fp8.scale.numel() for fp8 in self._storages])
        for inherit, scale, fp8, placement in zip(inherits, scales, self._storages, placements, strict=True):
            if inherit:
                scale = fp8.element_scales(scale.view(fp8.scale.shape))
                weight, joined = masters[placement.span], bitcast(bits[placement.span], torch.float32)
                codes = [reference.encode(values / scale, fp8.recipe.weight) for values in (weight, joined)]
                weight.copy_(torch.where(codes[0] == codes[1], joined, weight))
