"""The gradient norm, taken on the summed shards. A step uses `total_and_used`, and a chain `local_sum`."""

import itertools
from functools import cached_property

import torch

from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.buffers.joiner import Joiner
from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer
from fp8_distopt.optim.options import Context
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.profiler import profile_range

_MASKS_KEPT = 1024


def check_max_norm(max_norm: float) -> None:
    if isinstance(max_norm, bool) or not max_norm > 0:
        raise ConfigError(f"max_norm={max_norm!r} is invalid. Pass a number above 0.")


def clip_factor(norm: torch.Tensor, max_norm: float | torch.Tensor) -> torch.Tensor:
    """Return the factor that `torch.nn.utils.clip_grad_norm_` would apply."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


class GradNorm:
    """Norms of the sums over the ranks, before averaging or clipping. Call `compute_squares` first."""

    def __init__(self, buffer: ParamAndGradBuffer, context: Context, joiner: Joiner) -> None:
        self._joiner = joiner
        table, squares, mesh = buffer.table, buffer.chunk_squares, context.mesh
        self._buffer, self._world, self._norm_group = buffer, mesh.world, context.options.norm_group
        self._kernels, self._cuda_graphs = context.kernels, context.cuda_graphs
        self._tensor, self._pipeline = mesh.tensor.transport, mesh.pipeline.transport
        self._is_first_replica = mesh.replicas.rank == 0  # the others hold the same sums
        self._trainable = squares.new_tensor([info.has_state for info in table])
        self._totals = squares.new_zeros(1 + len(table))  # the sum of squares, then a flag for each parameter
        self._masks: dict[frozenset[int], torch.Tensor] = {}  # kept, because a graph capture cannot make one
        in_norm = frozenset(info.index for info in table if info.in_norm)
        self._in_norm_mask = None if len(in_norm) == len(table) else self._chunk_mask(in_norm)
        self._in_norm = self._masks.get(in_norm)

    def tensors(self) -> list[torch.Tensor]:
        return [self._trainable, self._totals, *([] if self._in_norm_mask is None else [self._in_norm_mask])]

    def compute_squares(self, numbers: set[int] | None = None) -> None:
        """Sum the squares of each chunk of this rank's shards: of these buckets, or of all."""
        numbers = self._joiner.sum_squares() if numbers is None else numbers
        for bucket, squares in zip(self._buffer.buckets, self._buffer.squares_by_bucket, strict=True):
            if not bucket.is_empty_here and bucket.number in numbers:
                with profile_range("norm", bucket.number):
                    self._kernels.sum_squares(bucket.shard.grad, squares)

    def local_sum(self, indices: frozenset[int] | None = None) -> torch.Tensor:
        """Return this rank's term of the squared norm of some parameters, or of all."""
        squares = self._buffer.chunk_squares
        if not self._is_first_replica:
            return squares.new_zeros(())
        if indices is not None and len(squares):
            squares = torch.where(self._chunk_mask(indices), squares, 0)
        # Parameters that another rank counts are multiplied by zero, so a NaN in one still skips the step.
        return (squares if self._in_norm_mask is None else squares * self._in_norm_mask).sum()

    def total(self, indices: frozenset[int] | None = None) -> torch.Tensor:
        """Collective. Return the norm of some parameters, or of all."""
        return self.across_model(self._within_group(indices), self._trainable.narrow(0, 0, 0))[0]

    def _within_group(self, indices: frozenset[int] | None = None) -> torch.Tensor:
        total = self.local_sum(indices)
        if self._norm_group is not None:
            total = total.float()  # ranks with other parameters may have no FP64 ones
        (self._norm_group or self._world).all_reduce(total, "sum")
        return total.sqrt()

    def across_model(self, norm: torch.Tensor, used: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Collective. Join the norms of the tensor ranks and the stages, and the tensor ranks' flags."""
        if self._tensor.size == self._pipeline.size == 1:
            return norm, used
        message = torch.cat([norm.square().view(1), used.to(norm.dtype)])
        with profile_range("all-reduce the norm"):
            self._tensor.all_reduce(message, "sum")
            total = message.narrow(0, 0, 1)
            if self._pipeline.size > 1:
                # Other stages may have no FP64 parameters, and their sums may be over more or fewer replicas.
                self._pipeline.all_reduce(total := total.float() / self._world.size**2, "sum")
                total = total * self._world.size**2
        return total.sqrt().view(()).to(norm.dtype), message.narrow(0, 1, len(used)) > 0

    def counted(self, norms: torch.Tensor) -> torch.Tensor:
        """Zero the entries of the parameters that another rank counts. A NaN stays."""
        return norms if self._in_norm is None else norms * self._in_norm

    def total_and_used(self, used: set[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Collective. Return the norm, and which parameters any rank used. One all-reduce carries both."""
        total, flags = self._totals.select(0, 0), self._totals.narrow(0, 1, len(self._trainable))
        total.copy_(self.local_sum())
        self.write_flags(flags, used)
        with profile_range("all-reduce the norm"):
            self._world.all_reduce(self._totals, "sum")
        return total.sqrt() if self._norm_group is None else self._within_group(), flags > 0

    def local_zeros(self) -> torch.Tensor:
        """Count this rank's share of the zero gradient elements. Subtracting leaves the padding out."""
        nonzero = torch.cat([bucket.shard.grad.count_nonzero(dim=1) for bucket in self._buffer.buckets])
        counted = nonzero if self._in_norm_mask is None else nonzero * self._in_norm_mask
        return (self._counted_numel - counted.sum()) * self._is_first_replica

    @cached_property
    def _counted_numel(self) -> int:
        infos = (info for info in self._buffer.table.stateful if info.in_norm)
        return sum(self._buffer.locate(info.index)[1].numel for info in infos)

    def _chunk_param_ids(self) -> torch.Tensor:
        return torch.cat([bucket.shard.param_ids for bucket in self._buffer.buckets])

    def _chunk_mask(self, indices: frozenset[int]) -> torch.Tensor:
        if indices not in self._masks:
            if len(self._masks) >= _MASKS_KEPT and not self._cuda_graphs.step_was_captured:
                self._masks.clear()
            flags = [index in indices for index in range(len(self._trainable))]
            self._masks[indices] = torch.tensor(flags, device=self._trainable.device)
        return self._masks[indices].index_select(0, self._chunk_param_ids())

    def write_flags(self, flags: torch.Tensor, used: set[int]) -> None:
        if len(used) == len(self._buffer.table.stateful):
            flags.copy_(self._trainable)
        elif self._cuda_graphs.is_capturing:  # a graph cannot hold a copy from pageable memory
            start = 0
            for is_used, run in itertools.groupby(index in used for index in range(len(flags))):
                length = len(list(run))
                flags.narrow(0, start, length).fill_(is_used)
                start += length
        else:
            on_host = torch.tensor([index in used for index in range(len(flags))], device="cpu")
            # MPS would read the host's memory later, when it has been freed.
            flags.copy_(on_host, non_blocking=devices.has_pointers(flags.device))
