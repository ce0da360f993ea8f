"""The weight storage of a bucket of FP8 weights."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.transport import LocalTransport, Transport
from fp8_distopt.comm.user_buffers import ORDINARY, Allocator
from fp8_distopt.fp8.broadcast import codes_of_rank_zero, shared_edit
from fp8_distopt.fp8.edit import Edit
from fp8_distopt.fp8.master import MasterPiece, round_to_int16
from fp8_distopt.fp8.storage import DELAYED_SLOTS, Fp8Storage, Use
from fp8_distopt.fp8.weight import Fp8Weight, is_whole, own_storage
from fp8_distopt.kernels.formats import MASTER
from fp8_distopt.kernels.interface import Kernels, Matrix, MatrixTable, Quantized, Shard
from fp8_distopt.kernels.scales import scale_values, to_e8m0
from fp8_distopt.layout import CHUNK, BucketPlan, Fragment
from fp8_distopt.optim.buffers.initial_masters import Band, initial_masters
from fp8_distopt.optim.buffers.param_slot import shared_memory_error
from fp8_distopt.optim.buffers.param_table import ParamInfo, ParamTable
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.optim.weights.fp8_scales import Fp8Scales
from fp8_distopt.recipes import MX_BLOCK, DelayedScaling

_REPLACEMENTS_BEFORE_WARNING = 5


class Fp8BucketStorage(WeightStorage):
    """FP8 codes, and the transposes of those weights that cache one.

    Scales live in the shared `Fp8Scales` table, except MXFP8's, which are E8M0 bytes held here. Those
    are computed by each rank alone and gathered with the codes (`local_scales`), unless blocks cross chunks:
    then they have slots in the table as well.
    """

    def __init__(
        self,
        plan: BucketPlan,
        table: ParamTable,
        rank: int,
        sent: Allocator,
        scales: Fp8Scales,
        derived: Allocator = ORDINARY,
    ) -> None:
        """The transposes come from `derived`."""
        super().__init__(plan, table, rank, sent)
        self._scales, self._is_mx = scales, self.key.block == MX_BLOCK
        self.storages = [_storage_to_hold(info) for info, _ in self.members]
        self._params = [info.param for info, _ in self.members]
        if self.key.local_scales:
            own, width = plan.shard(rank), MX_BLOCK.columns
            self._e8m0 = sent.zeros(plan.numel // width, dtype=torch.uint8, device=table.device)
            self.local_scales = self._e8m0[own.start // width : own.stop // width].view(-1, CHUNK // width)
        else:
            first, last = (scales.spans[plan.placements[end].index] for end in (0, -1))
            self._slots = slice(first.start, last.stop)
            self._e8m0 = scales.values.new_zeros((last.stop - first.start) * self._is_mx, dtype=torch.uint8)

        self._replaced_at: dict[int, set[int]] = {}  # the first few steps before which each was overwritten
        self._matrices: list[Matrix] = []  # the first of each weight
        cached, cache_size, cache_scales = list[Matrix](), 0, 0
        for fp8, at in zip(self.storages, plan.placements, strict=True):
            if self.key.local_scales:
                scale_offset = at.offset // MX_BLOCK.columns
            else:
                scale_offset = scales.spans[at.index].start - self._slots.start
            *stack, rows, columns = fp8.data.shape
            self._matrices.append(Matrix(at.offset, cache_size, rows, columns, scale_offset, cache_scales))
            if fp8.transposed is not None:
                cached += map(self._matrices[-1].in_stack, range(math.prod(stack)))
                cache_size += at.numel
            cache_scales += 0 if fp8.transposed_scale is None else fp8.transposed_scale.numel()
        self._cache = derived.zeros(cache_size, dtype=torch.uint8, device=table.device)
        self._cache_e8m0 = derived.zeros(cache_scales, dtype=torch.uint8, device=table.device)
        self._cached = MatrixTable.build(cached, table.device) if cached else None

    def pack(self, mesh: Mesh, shard: Shard | None) -> None:
        reads = [fp8.unrounded_bands() for fp8 in self.storages]
        left = [f.master if shard and f.master and f.master.sharded else None for f in self.storages]
        if shard is not None:
            wanted = mesh.control.all_reduce_max([mesh.world.rank == 0 and p is not None for p in left])
            left = [piece if is_wanted else None for piece, is_wanted in zip(left, wanted, strict=True)]
        inherits = shard is not None and any(wanted)
        copied = self._with_only_codes(mesh) if shard is None else []
        bands = [
            Band(number, rows, math.prod(fp8.data.shape[1:]), read, left[number])
            for number, fp8 in enumerate(self.storages)
            for rows, read in zip(fp8.bands(), reads[number], strict=True)
            if number not in copied
        ]
        self._seed_scales(mesh)
        edits = self._frozen_edits(mesh) if shard is None else [None] * len(self.storages)
        amaxes = self._amaxes_across_bands(bands, mesh, inherits)
        unfinished: tuple[Fp8Storage, dict[str, object]] | None = None
        try:
            for number in copied:
                unfinished = self.storages[number], vars(self.storages[number]).copy()
                self._copy_in(number, mesh.world)
                unfinished = None
            for band, values in self._initial_masters(bands, mesh.world, inherits):
                fp8 = self.storages[band.number]
                unfinished = unfinished or (fp8, vars(fp8).copy())
                self._move_in(band, values, shard, edits[band.number], amaxes.get(band.number))
                if band.rows.stop >= len(fp8.data):
                    unfinished = None
        finally:
            if unfinished is not None:  # so that a program can build again, as after running out of memory
                vars(unfinished[0]).update(unfinished[1])

    def _with_only_codes(self, mesh: Mesh) -> list[int]:
        """Collective. Return the frozen members that rank 0 has no more precise values of."""
        own = [mesh.world.rank == 0 and not self.key.is_external and f.has_only_codes for f in self.storages]
        return [number for number, flag in enumerate(mesh.control.all_reduce_max(own)) if flag]

    def _copy_in(self, number: int, world: Transport) -> None:
        """Collective."""
        bands = codes_of_rank_zero(fp8 := self.storages[number], world)
        self._point_at_buffers(fp8, self._matrices[number], self.members[number][0])
        fp8.master = fp8.edit = None
        for rows, codes, scale in bands:
            fp8.set_codes(codes, scale, rows)

    def _move_in(
        self,
        band: Band,
        values: torch.Tensor,
        shard: Shard | None,
        edit: Edit | None,
        amax: torch.Tensor | None,
    ) -> None:
        fp8 = self.storages[band.number]
        if not band.rows.start:
            master = self._master_to_keep(fp8) if shard is None else self._master_in(shard, band.number)
            self._point_at_buffers(fp8, self._matrices[band.number], self.members[band.number][0])
            fp8.master, fp8.edit = master, edit
            if edit is not None and edit.values is not None:
                fp8.cast_in_bands(edit.values)
        if edit is None:
            fp8.cast_band(band.rows, values, amax)
        if fp8.master is not None and (shard is not None or not fp8.master.sharded):
            piece = fp8.master.part(band.elements)
            if piece.values.numel():
                piece.write(values.view(-1)[piece.span])

    def sync_user_writes(self) -> None:
        """Adopt storages that were assigned to `.data`. A write in place has reached its master already."""
        for number, (param, held) in enumerate(zip(self._params, self.storages, strict=True)):
            # `ParamInfo.fp8` would triple the time of this loop, which runs in every step.
            if (fp8 := getattr(param, "fp8", held)) is not held:
                held = self.storages[number] = _adopt(self.members[number][0], held, fp8)
            if held.dense_aliases is not None or held.edit is not None:
                info = self.members[number][0]
                held.wait(Use.STEP)
                if held.edit is not None and held.edit.replaced and info.has_state:
                    self._count_replacement(info, held.edit.step)

    def _count_replacement(self, info: ParamInfo, step: int) -> None:
        steps = self._replaced_at.setdefault(info.index, set())
        if len(steps) < _REPLACEMENTS_BEFORE_WARNING and step not in steps:
            steps.add(step)
            if len(steps) == _REPLACEMENTS_BEFORE_WARNING:
                warnings.warn(
                    f"An FP8 weight keeps being overwritten ('{info.name}'), and each time its master loses "
                    "the updates that are too small for FP8. Use in-place arithmetic such as add_() instead.",
                    stacklevel=1,
                )

    def as_saved(self, info: ParamInfo, fragment: Fragment, shard: Shard) -> Shard:
        info.require_unchanged()
        if (fp8 := info.fp8) is None or self.key.is_external:
            return shard
        fp8.wait()
        if fp8.owner is not None and fp8.owner.holder() is info.param:
            return shard
        shard = replace(shard, master=shard.master.clone(), state_scales=shard.state_scales.clone())
        scales = shard.state_scales[:, MASTER : MASTER + 1] if shard.formats.master.scaled else None
        MasterPiece(shard.master.view(-1), scales=scales).write(fp8.master_slice(fragment.in_param))
        return shard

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
            kernels.requantize(self._quantized(cached=True), self._cached, self.key.fp8_format)
        elif self._cached is not None:
            kernels.transpose(self.buffer, self._cache, self._cached)

    def transposes(self) -> tuple[Quantized, MatrixTable] | None:
        """Return what `after_gather` passes to its kernel, for a launch that covers several buckets."""
        return None if self._cached is None else (self._quantized(cached=True), self._cached)

    def tensors_by_category(self) -> dict[str, list[torch.Tensor]]:
        tables = [self._cached.matrices, self._cached.tile_matrix] if self._cached else []
        own = {"transposes": [self._cache], "scales": [self._e8m0, self._cache_e8m0], "tables": tables}
        return super().tensors_by_category() | own

    def _frozen_edits(self, mesh: Mesh) -> list[Edit | None]:
        """Collective. Return rank 0's edit of each weight that it has changed, such as a merged base."""
        changed = mesh.control.all_reduce_max([mesh.world.rank == 0 and f.is_changed for f in self.storages])
        return [
            shared_edit(f, mesh.world) if c else None for f, c in zip(self.storages, changed, strict=True)
        ]

    def _seed_scales(self, mesh: Mesh) -> None:
        """A hook for subclasses, to set delayed scales before the first cast."""

    def _quantized(self, cached: bool) -> Quantized:
        scales, cache_scales = (self._e8m0, self._cache_e8m0) if self._is_mx else (None, None)
        return Quantized(self.buffer, scales, *((self._cache, cache_scales) if cached else (None, None)))

    def _views(self, fp8: Fp8Storage, matrix: Matrix) -> list[Any]:
        return matrix.views(self._quantized(fp8.transposed is not None), fp8.data.shape[:-2])

    def _point_at_buffers(self, fp8: Fp8Storage, matrix: Matrix, info: ParamInfo) -> None:
        data, scale, fp8.transposed, fp8.transposed_scale = self._views(fp8, matrix)
        if scale is None:
            span = self._scales.spans[info.index]
            scale = self._scales.values[span][: fp8.scale.numel()].view(fp8.scale.shape)
            if isinstance(fp8.recipe, DelayedScaling) and info.has_state:
                fp8.delayed_scales = self._scales.values[span][-DELAYED_SLOTS:]
                fp8.delayed_amaxes = self._scales.table.amax_bits[span][-DELAYED_SLOTS:]
        fp8.data, fp8.scale = data, scale

    def _initial_masters(
        self, bands: Sequence[Band], world: Transport, inherits: bool
    ) -> Iterator[tuple[Band, torch.Tensor]]:
        """Collective. Yield each band's masters, as they will be stored."""
        is_int16 = self.key.formats is not None and self.key.formats.master.scaled
        for band, values in initial_masters(bands, world, inherits, self.buffer.device):
            yield band, round_to_int16(values) if is_int16 else values

    def _amaxes_across_bands(
        self, bands: Sequence[Band], mesh: Mesh, inherits: bool
    ) -> dict[int, torch.Tensor]:
        """Collective. Return the amax of each member that has several bands and one scale."""
        numbers = {
            band.number for band in bands if band.rows.start and self.storages[band.number].has_one_scale
        }
        if not numbers:
            return {}
        amaxes = self._scales.values.new_zeros(len(self.storages))
        world = mesh.world if inherits else LocalTransport()  # rank 0 can measure its own values alone
        for band, values in self._initial_masters([b for b in bands if b.number in numbers], world, inherits):
            amaxes[band.number] = amaxes[band.number].maximum(values.abs().amax())
        mesh.world.broadcast(amaxes)
        return {number: amaxes[number].clone() for number in numbers}

    def _master_in(self, shard: Shard, number: int) -> MasterPiece:
        at = self.plan.fragment(self.plan.placements[number], self.rank)
        scales = shard.state_scales[at.chunks, MASTER : MASTER + 1] if shard.formats.master.scaled else None
        piece = shard.master.view(-1)[at.in_shard]
        return MasterPiece(piece, at.param_start, self.plan.ranks > 1, scales, True, hidden=True)

    def _master_to_keep(self, fp8: Fp8Storage) -> MasterPiece | None:
        """A frozen weight keeps its updates, for when it trains again. `pack` fills a whole master."""
        if self.key.is_external or (earlier := fp8.master) is None or not earlier.learned:
            return None
        if earlier.sharded:  # a view would keep the earlier bucket alive
            return earlier.copy_to(self.buffer.device)
        values = self._scales.values.new_empty(fp8.data.numel())
        return MasterPiece(values, learned=True, hidden=earlier.hidden)


def _storage_to_hold(info: ParamInfo) -> Fp8Storage:
    """Untie a view, or an alias of another optimizer's weight, and gather one that was left sharded."""
    weight = info.param
    if isinstance(weight, Fp8Weight) and (not is_whole(weight) or weight.fp8.owner or weight.fp8.place):
        return own_storage(weight)
    return cast(Fp8Storage, info.fp8)


def _adopt(info: ParamInfo, held: Fp8Storage, new: Fp8Storage) -> Fp8Storage:
    """Give the bucket's memory to the parameter's new storage. Aliases of each storage keep its values."""
    info.require_unchanged()
    if new.owner is not None and info.has_state and new.owner.holder().fp8 is new:
        raise shared_memory_error(info.name, new.owner.name)
    if new.owner is not None or new.place is not None:  # two parameters have swapped their values
        new = own_storage(cast(Fp8Weight, info.param))
    new.wait()
    earlier = held.copy_to(held.data.device)
    if held.place is not None:
        held.place.before_write()
    held.copy_from(new)
    held.exchange(new)
    held.exchange(earlier)
    return new
