"""A bucket: the weights and gradients of some trainable parameters, and one rank's shard of their state."""

import torch

from fp8_distopt.comm.user_buffers import ORDINARY, Allocator
from fp8_distopt.kernels.interface import Shard
from fp8_distopt.layout import CHUNK
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.precision import Formats
from fp8_distopt.runtime import allocation
from fp8_distopt.runtime.streams import StreamFence
from fp8_distopt.runtime.tensors import repeat_each


def shard_bytes_per_chunk(formats: Formats, shard_grads: bool) -> int:
    """Return what a rank holds for each chunk of its own shard, and the other ranks do not."""
    scales = (1 + len(formats.state)) * any(fmt.scaled for fmt in (formats.master, *formats.state))
    own = [*formats.state, *[formats.master] * (formats.master is not formats.weight)]
    own += [formats.grad] * shard_grads
    tables = 3  # its two ids, and its sum of squares
    return CHUNK * sum(fmt.dtype.itemsize for fmt in own) + 4 * (scales + tables)


class Bucket:
    """The unit of every collective and kernel launch. Its tensors never move, so CUDA graphs can hold them.

    `grads` is the flat gradient buffer, or None if only this rank's shard of it is kept (`shard_grads`).
    """

    def __init__(self, weights: WeightStorage, number: int, shard_grads: bool, sent: Allocator) -> None:
        plan, key, rank, device = weights.plan, weights.key, weights.rank, weights.own_weights.device
        assert key.formats is not None
        self.plan, self.key, self.formats = plan, key, (formats := key.formats)
        self.weights, self.number, self.rank = weights, number, rank
        self.is_empty_here = not plan.own_numel(rank)  # only unequal shards can be
        self.members = {info.index: (info, placement) for info, placement in weights.members}
        self.grad_fence, self.weight_fence = StreamFence(device), StreamFence(device)
        if shard_grads and plan.sizes is not None:
            sent = ORDINARY  # all ranks must allocate alike from a registered pool
        grads = sent.zeros(
            plan.own_numel(rank) if shard_grads else plan.numel, dtype=formats.grad.dtype, device=device
        )
        self.grads = None if shard_grads else grads
        weight = weights.own_weights.view(-1, CHUNK)

        def zeros(dtype: torch.dtype) -> torch.Tensor:
            return allocation.zeros(*weight.shape, dtype=dtype, device=device)

        scaled = [fmt.scaled for fmt in (formats.master, *formats.state)]
        indices, firsts, counts = zip(*plan.chunk_runs(rank), (0, 0, 0), strict=True)  # a shard may be empty
        param_ids, starts = repeat_each(indices, counts, device), repeat_each(firsts, counts, device)
        self.shard = Shard(
            formats=formats,
            param_ids=param_ids,
            chunk_ids=torch.arange(len(weight), dtype=torch.int32, device=device) - starts,
            grad=grads.view(-1, CHUNK) if shard_grads else self.own_chunks(grads),
            master=weight if formats.weight is formats.master else zeros(formats.master.dtype),
            state=tuple(zeros(fmt.dtype) for fmt in formats.state),
            state_scales=weight.new_ones(len(weight) * any(scaled), len(scaled), dtype=torch.float32),
            weight=weight,
            fp8_format=key.fp8_format,
            block=key.block,
            local_scales=weights.local_scales,
        )

    def own_chunks(self, flat: torch.Tensor) -> torch.Tensor:
        """View this rank's shard of a bucket-sized tensor as [chunks, CHUNK]."""
        return flat[self.plan.shard(self.rank)].view(-1, CHUNK)

    def requiring_grad(self) -> set[int]:
        """Return the indices of the parameters that require gradients now."""
        return {index for index, (info, _) in self.members.items() if info.model_param.requires_grad}
