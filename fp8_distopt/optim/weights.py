"""One bucket's weights: a contiguous buffer that the parameters become views of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch

from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.comm.transport import Transport
from fp8_distopt.fp8.lookup import foreign_storage_of
from fp8_distopt.fp8.master import MasterPiece, round_to_int16
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.kernels import reference
from fp8_distopt.kernels.interface import Kernels, Matrix, MatrixTable, Quantized
from fp8_distopt.kernels.scales import scale_values, to_e8m0
from fp8_distopt.layout import BucketPlan
from fp8_distopt.optim.catalog import Entry, Kind
from fp8_distopt.optim.foreign import WriteWatch
from fp8_distopt.optim.scales import Scales
from fp8_distopt.recipes import MX_BLOCK, DelayedScaling
from fp8_distopt.runtime import host_memory
from fp8_distopt.runtime.bits import bitcast
from fp8_distopt.runtime.tensors import is_same_view

_NO_PIECE = torch.iinfo(torch.int32).min


class PlainWeights:
    """Weights stored in their own dtype."""

    def __init__(self, plan: BucketPlan, entries: Sequence[Entry]) -> None:
        self.plan = plan
        self.kind = cast(Kind, plan.kind)
        self.members = [(entries[placement.index], placement) for placement in plan.placements]
        self.buffer = host_memory.zeros(plan.numel, dtype=self.kind.dtype, device=entries[0].param.device)
        self.cache = self.e8m0 = self.cache_e8m0 = self.buffer.new_empty(0, dtype=torch.uint8)
        self.table: MatrixTable | None = None
        self._views = [entry.view(self.buffer[placement.span]) for entry, placement in self.members]

    def pack(self, transport: Transport, control: ControlGroup) -> torch.Tensor:
        """Collective. Moves the parameters in, with the first rank's values, and returns those, flat."""
        for (entry, _), view in zip(self.members, self._views, strict=True):
            view.copy_(entry.param)
            entry.param.data = view
        transport.broadcast(self.buffer)
        return self.buffer

    def gathered(self) -> list[torch.Tensor]:
        """The buffers of which each rank updates one shard."""
        return [self.buffer, self.e8m0] if self.kind.own_scales else [self.buffer]

    def refresh_cache(self, kernels: Kernels) -> None:
        """Only FP8 weights have a cache."""

    def reclaim_moved(self) -> None:
        """Takes back parameters that were pointed elsewhere, as by `param.data = values`."""
        for (entry, _), view in zip(self.members, self._views, strict=True):
            param = entry.param
            entry.require_unchanged()
            if is_same_view(param, view):
                continue
            view.copy_(param.clone())
            param.data = view


class Fp8Weights(PlainWeights):
    """FP8 bytes, with the transposes of those weights that keep a cache, and MXFP8's scales for both."""

    def __init__(self, plan: BucketPlan, entries: Sequence[Entry], scales: Scales) -> None:
        super().__init__(plan, entries)
        self._scales, self._is_mx = scales, self.kind.block == MX_BLOCK
        self.storages = [cast(Fp8Storage, entry.fp8) for entry, _ in self.members]
        if self.kind.own_scales:
            self.e8m0 = self.buffer.new_zeros(plan.numel // MX_BLOCK.columns)
        else:
            first, last = (scales.spans[plan.placements[end].index] for end in (0, -1))
            self._slots = slice(first.start, last.stop)
            self.e8m0 = self.buffer.new_zeros((last.stop - first.start) * self._is_mx)

        self._matrices: list[Matrix] = []
        cached = cached_scales = 0
        for fp8, (entry, at) in zip(self.storages, self.members, strict=True):
            rows, columns = fp8.data.shape
            if self.kind.own_scales:
                scale_offset = at.offset // MX_BLOCK.columns
            else:
                scale_offset = scales.spans[entry.index].start - self._slots.start
            self._matrices.append(Matrix(at.offset, cached, rows, columns, scale_offset, cached_scales))
            cached += 0 if fp8.transposed is None else at.numel
            cached_scales += 0 if fp8.transposed_scale is None else fp8.transposed_scale.numel()
        self.cache = host_memory.zeros(cached, dtype=torch.uint8, device=self.buffer.device)
        self.cache_e8m0 = self.buffer.new_empty(cached_scales)
        listed = [
            m for m, fp8 in zip(self._matrices, self.storages, strict=True) if fp8.transposed is not None
        ]
        self.table = MatrixTable.build(listed, self.buffer.device) if listed else None

    def pack(self, transport: Transport, control: ControlGroup) -> torch.Tensor:
        masters = host_memory.zeros(self.plan.numel, dtype=torch.float32, device=self.buffer.device)
        for fp8, (entry, placement) in zip(self.storages, self.members, strict=True):
            entry.view(masters[placement.span]).copy_(fp8.whole_values())
        transport.broadcast(masters)
        if self.kind.formats is not None:
            self._inherit_sharded_masters(masters, transport, control)
            for placement in self.plan.placements if self.kind.formats.master.scaled else ():
                masters[placement.span] = round_to_int16(masters[placement.span])
        self._agree_on_scales(transport)
        for fp8, matrix, (entry, placement) in zip(self.storages, self._matrices, self.members, strict=True):
            earlier = fp8.master
            self._move_in(fp8, matrix, entry)
            fp8.cast_from(entry.view(masters[placement.span]))
            if not self.kind.trainable and not self.kind.foreign and earlier is not None and earlier.learned:
                fp8.master = _kept_while_frozen(earlier, masters[placement.span])
        return masters

    def read_scales(self) -> None:
        """MXFP8 blocks that cross chunks have slots in the table. Outside writes change only their bytes."""
        if self._is_mx and not self.kind.own_scales:
            self._scales.values[self._slots].copy_(scale_values(self.e8m0))

    def write_scales(self) -> None:
        if self._is_mx and not self.kind.own_scales:
            self.e8m0.copy_(to_e8m0(self._scales.values[self._slots]))

    def refresh_cache(self, kernels: Kernels) -> None:
        if self.table is not None and self._is_mx and self.kind.fp8_format is not None:
            kernels.requantize(self._buffers(cached=True), self.table, self.kind.fp8_format)
        elif self.table is not None:
            kernels.transpose(self.buffer, self.cache, self.table)

    def _agree_on_scales(self, transport: Transport) -> None:
        """Ours follow from the masters."""

    def _buffers(self, cached: bool) -> Quantized:
        scales, cache_scales = (self.e8m0, self.cache_e8m0) if self._is_mx else (None, None)
        return Quantized(self.buffer, scales, *((self.cache, cache_scales) if cached else (None, None)))

    def _move_in(self, fp8: Fp8Storage, matrix: Matrix, entry: Entry) -> None:
        data, scale, fp8.transposed, fp8.transposed_scale = matrix.views(
            self._buffers(fp8.transposed is not None)
        )
        if scale is None:
            span = self._scales.spans[entry.index]
            scale = self._scales.values[span][: fp8.scale.numel()].view(fp8.scale.shape)
            if isinstance(fp8.recipe, DelayedScaling) and self.kind.trainable:
                fp8.delayed_scales = self._scales.values[span]
                fp8.delayed_amaxes = self._scales.table.amax_bits[span]
        fp8.data, fp8.scale, fp8.master = data, scale, None

    def reclaim_moved(self) -> None:
        """An FP8 weight refuses to move while an optimizer holds it."""

    def _inherit_sharded_masters(
        self, masters: torch.Tensor, transport: Transport, control: ControlGroup
    ) -> None:
        """Joins the pieces that an earlier optimizer left, where they still round to the weight."""
        pieces = [fp8.master if fp8.master and fp8.master.sharded else None for fp8 in self.storages]
        inherits = control.all_reduce_max([transport.rank == 0 and piece is not None for piece in pieces])
        if not any(inherits):
            return
        bits = torch.full_like(masters, _NO_PIECE, dtype=torch.int32)
        for piece, (_, placement) in zip(pieces, self.members, strict=True):
            if piece is not None:
                bits[placement.span][piece.span] = bitcast(piece.read(), torch.int32)
        transport.all_reduce(bits, "max")
        flat_scales = torch.cat([scale_values(fp8.scale).reshape(-1) for fp8 in self.storages])
        transport.broadcast(flat_scales)
        scales = flat_scales.split([fp8.scale.numel() for fp8 in self.storages])
        for inherit, scale, fp8, (_, placement) in zip(
            inherits, scales, self.storages, self.members, strict=True
        ):
            if inherit:
                scale = fp8.element_scales(scale.view(fp8.scale.shape))
                weight, joined = masters[placement.span], bitcast(bits[placement.span], torch.float32)
                codes = [reference.encode(values / scale, fp8.recipe.weight) for values in (weight, joined)]
                weight.copy_(torch.where(codes[0] == codes[1], joined, weight))


class ForeignWeights(Fp8Weights):
    """Another library's tensors are pointed at the bucket, and are told of every change."""

    def __init__(self, plan: BucketPlan, entries: Sequence[Entry], scales: Scales) -> None:
        super().__init__(plan, entries, scales)
        self.foreign = [entry.foreign for entry, _ in self.members if entry.foreign is not None]
        self.watch: WriteWatch | None = None

    def pack(self, transport: Transport, control: ControlGroup) -> torch.Tensor:
        masters = super().pack(transport, control)
        if self.kind.trainable:
            own = self.plan.shard(transport.rank % self.plan.ranks)
            self.watch = WriteWatch(self.foreign, self.buffer[own])
            for fp8 in self.foreign:
                fp8.note_master()
        return masters

    def refresh_cache(self, kernels: Kernels) -> None:
        super().refresh_cache(kernels)
        for fp8 in self.foreign:
            fp8.publish()
        if self.watch is not None:
            self.watch.remember()

    def reclaim_moved(self) -> None:
        """Also adopts what has been written to the weights."""
        for entry, _ in self.members:
            entry.require_unchanged()
        if self.watch is not None:
            self.watch.follow_writes()

    def _agree_on_scales(self, transport: Transport) -> None:
        """A dictated scale outlives a cast, so all ranks take the first one's."""
        dictated = [(e.index, e.foreign) for e, _ in self.members if e.foreign and e.foreign.recipe.dictated]
        for index, fp8 in dictated:
            self._scales.values[self._scales.spans[index]] = fp8.scale
        if dictated:
            transport.broadcast(self._scales.values[self._slots])


def _kept_while_frozen(earlier: MasterPiece, agreed: torch.Tensor) -> MasterPiece:
    """For when the weight trains again. A copy, since a view would keep the earlier bucket alive."""
    return earlier.copy_to(agreed.device) if earlier.sharded else MasterPiece(agreed.clone(), learned=True)


def weights_for(plan: BucketPlan, entries: Sequence[Entry], scales: Scales) -> PlainWeights:
    kind = cast(Kind, plan.kind)
    if kind.fp8_format is None:
        return PlainWeights(plan, entries)
    return (ForeignWeights if kind.foreign else Fp8Weights)(plan, entries, scales)


def broadcast_in_place(tensor: torch.Tensor, transport: Transport) -> None:
    if isinstance(tensor, Fp8Weight):
        master, values = tensor.fp8.master, tensor.fp8.whole_values().float()
        transport.broadcast(values)
        if master is None or not master.sharded or not torch.equal(values, tensor.fp8.whole_values()):
            tensor.copy_(values)  # which would cost a sharded master its low bits
    elif (fp8 := foreign_storage_of(tensor)) is not None:
        fp8.read_back()
        for part in (fp8.data, fp8.scale):
            transport.broadcast(part)
        if fp8.transposed is not None:
            fp8.transposed.copy_(fp8.data.t())
        fp8.publish()
    elif tensor.numel():
        values = tensor.contiguous()
        transport.broadcast(values)
        if values is not tensor:
            tensor.copy_(values)
