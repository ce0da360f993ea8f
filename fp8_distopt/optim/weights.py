"""One bucket's weights: a contiguous buffer that the parameters become views of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch

from fp8_distopt.comm.host import Host
from fp8_distopt.comm.transport import Transport
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.kernels import reference
from fp8_distopt.kernels.interface import Kernels, MatrixTable
from fp8_distopt.layout import BucketPlan
from fp8_distopt.optim.catalog import Entry, Kind
from fp8_distopt.tensors import is_same_view

_NO_PIECE = torch.iinfo(torch.int32).min


class PlainWeights:
    """Weights stored in their own dtype."""

    def __init__(self, plan: BucketPlan, entries: Sequence[Entry]) -> None:
        self.plan = plan
        self.kind = cast(Kind, plan.kind)
        self.members = [(entries[placement.index], placement) for placement in plan.placements]
        self.buffer = torch.zeros(plan.numel, dtype=self.kind.dtype, device=entries[0].param.device)
        self.cache = self.buffer.new_empty(0)
        self._views = [entry.view(self.buffer[placement.span]) for entry, placement in self.members]

    def pack(self, transport: Transport, host: Host) -> torch.Tensor:
        """Collective. Moves the parameters in, with the first rank's values, and returns those, flat."""
        for (entry, _), view in zip(self.members, self._views, strict=True):
            view.copy_(entry.param)
            entry.param.data = view
        transport.broadcast(self.buffer)
        return self.buffer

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
    """FP8 bytes, with the transposes of those weights that keep a cache."""

    def __init__(self, plan: BucketPlan, entries: Sequence[Entry], scales: torch.Tensor) -> None:
        super().__init__(plan, entries)
        self._scales = scales
        self.storages = [cast(Fp8Weight, entry.param).fp8 for entry, _ in self.members]
        self._cache_offsets: dict[Fp8Storage, int] = {}
        matrices, cached = [], 0
        for fp8, (_, placement) in zip(self.storages, self.members, strict=True):
            if fp8.transposed is not None:
                self._cache_offsets[fp8] = cached
                matrices.append((placement.offset, cached, fp8.data.shape[0], fp8.data.shape[1]))
                cached += placement.numel
        self.cache = self.buffer.new_empty(cached)
        self._matrices = MatrixTable.build(matrices, self.buffer.device) if matrices else None

    def pack(self, transport: Transport, host: Host) -> torch.Tensor:
        masters = self.buffer.new_zeros(self.plan.numel, dtype=torch.float32)
        for fp8, (entry, placement) in zip(self.storages, self.members, strict=True):
            entry.view(masters[placement.span]).copy_(fp8.whole_values())
        transport.broadcast(masters)
        if self.kind.trainable:
            self._inherit_sharded_masters(masters, transport, host)
        for fp8, view, (entry, placement) in zip(self.storages, self._views, self.members, strict=True):
            fp8.data, fp8.scale, fp8.master = view, self._scales[entry.index], None
            if (start := self._cache_offsets.get(fp8)) is not None:
                fp8.transposed = self.cache[start : start + placement.numel].view(view.shape[::-1])
            fp8.cast_from(entry.view(masters[placement.span]))
        return masters

    def refresh_cache(self, kernels: Kernels) -> None:
        if self._matrices is not None:
            kernels.transpose(self.buffer, self.cache, self._matrices)

    def reclaim_moved(self) -> None:
        """An FP8 weight refuses to move while an optimizer holds it."""

    def _inherit_sharded_masters(self, masters: torch.Tensor, transport: Transport, host: Host) -> None:
        """Joins the pieces that an earlier optimizer left, where they still round to the weight."""
        pieces = [fp8.master if fp8.master and fp8.master.sharded else None for fp8 in self.storages]
        inherits = host.maximum([transport.rank == 0 and piece is not None for piece in pieces])
        if not any(inherits):
            return
        bits = torch.full_like(masters, _NO_PIECE, dtype=torch.int32)
        for piece, (_, placement) in zip(pieces, self.members, strict=True):
            if piece is not None:
                bits[placement.span][piece.span] = piece.values.view(torch.int32)
        transport.all_reduce(bits, "max")
        scales = torch.stack([fp8.scale for fp8 in self.storages])
        transport.broadcast(scales)
        for inherit, scale, fp8, (_, placement) in zip(
            inherits, scales, self.storages, self.members, strict=True
        ):
            if inherit:
                weight, joined = masters[placement.span], bits[placement.span].view(torch.float32)
                codes = [reference.encode(values / scale, fp8.recipe.weight) for values in (weight, joined)]
                weight.copy_(torch.where(codes[0] == codes[1], joined, weight))


def broadcast_in_place(tensor: torch.Tensor, transport: Transport) -> None:
    if isinstance(tensor, Fp8Weight):
        values = tensor.fp8.whole_values().float()
        transport.broadcast(values)
        tensor.copy_(values)
    elif tensor.numel():
        values = tensor.contiguous()
        transport.broadcast(values)
        if values is not tensor:
            tensor.copy_(values)
