"""A trainable bucket: weights and gradients in full, and this rank's shard of the optimizer state."""

from __future__ import annotations

import torch

from fp8_distopt.fp8.storage import MasterPiece
from fp8_distopt.kernels.interface import Shard
from fp8_distopt.layout import CHUNK
from fp8_distopt.optim.fence import StreamFence
from fp8_distopt.optim.weights import Fp8Weights, PlainWeights
from fp8_distopt.precision import Precision


class Bucket:
    """Nothing here is allocated or moved after construction."""

    def __init__(self, weights: PlainWeights, values: torch.Tensor, rank: int, precision: Precision) -> None:
        plan, kind = weights.plan, weights.kind
        dtype = precision.state_dtype(kind.dtype)
        self.plan, self.weights, self.rank = plan, weights, rank
        self.grad_fence, self.weight_fence = StreamFence(values.device), StreamFence(values.device)
        self.grads = values.new_zeros(plan.numel, dtype=dtype)
        self.grad_views = {entry.index: entry.view(self.grads[at.span]) for entry, at in weights.members}

        def chunks(buffer: torch.Tensor) -> torch.Tensor:
            return buffer[plan.shard(rank)].view(-1, CHUNK)

        weight = chunks(weights.buffer)
        master = weight if kind.dtype == dtype else chunks(values).to(dtype, copy=True)
        indices, counts = torch.tensor(plan.chunk_runs(rank), dtype=torch.int32, device="cpu").unbind(1)
        self.shard = Shard(
            owners=indices.repeat_interleave(counts, output_size=len(weight)).to(weight.device),
            grad=chunks(self.grads),
            master=master,
            exp_avg=torch.zeros_like(master),
            exp_avg_sq=torch.zeros_like(master),
            weight=weight,
            fp8_format=kind.fp8_format,
        )
        if isinstance(weights, Fp8Weights):
            for fp8, placement in zip(weights.storages, plan.placements, strict=True):
                fragment = plan.fragment(placement, rank)
                piece = master.view(-1)[fragment.in_shard]
                fp8.master = MasterPiece(piece, fragment.param_start, sharded=plan.ranks > 1)

    def zero_foreign_grads(self) -> None:
        own = self.plan.shard(self.rank)
        self.grads[: own.start].zero_()
        self.grads[own.stop :].zero_()
