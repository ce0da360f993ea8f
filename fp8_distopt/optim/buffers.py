"""A trainable bucket: its weights and gradients, and this rank's shard of the optimizer state."""

from __future__ import annotations

import torch

from fp8_distopt.fp8.master import MasterPiece
from fp8_distopt.kernels.formats import MASTER, STATE_SCALES
from fp8_distopt.kernels.interface import Shard
from fp8_distopt.layout import CHUNK
from fp8_distopt.optim.narrowed import NarrowedWeights
from fp8_distopt.optim.weights import Fp8Weights, PlainWeights
from fp8_distopt.runtime import host_memory
from fp8_distopt.runtime.streams import StreamFence


class Bucket:
    """Nothing here is allocated or moved after construction. `grads` is None if only their shard is held."""

    def __init__(self, weights: PlainWeights, number: int, rank: int, shard_grads: bool) -> None:
        plan, kind, device = weights.plan, weights.kind, weights.buffer.device
        assert kind.formats is not None
        self.plan, self.weights, self.rank, self.formats = plan, weights, rank, kind.formats
        self.number = number
        self.agrees = kind.fp8_format is not None and not kind.own_scales  # on scales, with other ranks
        self.members = {entry.index: (entry, placement) for entry, placement in weights.members}
        self.grad_fence, self.weight_fence = StreamFence(device), StreamFence(device)
        self.grads = (
            None
            if shard_grads
            else host_memory.zeros(plan.numel, dtype=self.formats.grad.dtype, device=device)
        )

        formats, weight = self.formats, self._own_chunks(weights.buffer)
        if isinstance(weights, NarrowedWeights):
            weight = weights.exact.view(-1, CHUNK)

        def zeros(dtype: torch.dtype) -> torch.Tensor:
            return host_memory.zeros(*weight.shape, dtype=dtype, device=device)

        self._scaled_master = formats.master.scaled
        scaled = self._scaled_master or any(fmt.scaled for fmt in formats.state)
        runs = torch.tensor(plan.chunk_runs(rank), dtype=torch.int32, device=device)
        owners, starts = (
            column.repeat_interleave(runs.select(1, 2), output_size=len(weight))
            for column in runs.unbind(1)[:2]
        )
        own_scales = (
            weights.e8m0.view(plan.ranks, len(weight), -1).select(0, rank) if kind.own_scales else None
        )
        self.shard = Shard(
            formats=formats,
            owners=owners,
            places=torch.arange(len(weight), dtype=torch.int32, device=device) - starts,
            grad=zeros(formats.grad.dtype) if self.grads is None else self._own_chunks(self.grads),
            master=weight if formats.weight is formats.master else zeros(formats.master.dtype),
            state=tuple(zeros(fmt.dtype) for fmt in formats.state),
            state_scales=weight.new_ones(len(weight) * scaled, STATE_SCALES, dtype=torch.float32),
            weight=weight,
            fp8_format=kind.fp8_format,
            block=kind.block,
            own_scales=own_scales,
        )

    def start_masters(self, values: torch.Tensor) -> None:
        """From the whole bucket's values. A remainder starts at zero."""
        shard, own = self.shard, self._own_chunks(values)
        if isinstance(self.weights, Fp8Weights):
            for fp8, placement in zip(self.weights.storages, self.plan.placements, strict=True):
                at = self.plan.fragment(placement, self.rank)
                scales = shard.state_scales[at.chunks, MASTER : MASTER + 1] if self._scaled_master else None
                piece = shard.master.view(-1)[at.in_shard]
                fp8.master = MasterPiece(piece, at.param_start, self.plan.ranks > 1, scales, learned=True)
                fp8.master.write(own[at.chunks])
        elif shard.master.is_floating_point():
            shard.master.copy_(own)

    def unfrozen(self) -> set[int]:
        return {index for index, (entry, _) in self.members.items() if entry.param.requires_grad}

    def _own_chunks(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.plan.shard(self.rank)].view(-1, CHUNK)
