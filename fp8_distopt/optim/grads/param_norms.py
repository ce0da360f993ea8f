"""The norm of each parameter's summed gradient, measured for all of them by one small all-reduce."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer
from fp8_distopt.optim.grads.factors import own_gradient
from fp8_distopt.optim.grads.norm import GradNorm
from fp8_distopt.optim.options import Context
from fp8_distopt.runtime import torch_private
from fp8_distopt.runtime.profiler import profile_range

_HIGHEST_ORDER = 4  # a higher power of a sum that is neither averaged nor unscaled could overflow


@dataclass
class Measurement:
    """The norms of one order, before any factor. Only the 2-norm has `total` and `used`."""

    norms: torch.Tensor
    in_graph: bool  # it was taken during a CUDA graph capture
    total: torch.Tensor | None = None
    used: torch.Tensor | None = None  # flags the parameters that have a gradient on any rank
    edited: set[int] = field(default_factory=set)  # the parameters whose norms are out of date
    # Scaled norms that no caller has been given yet, by the state of the step and the dtype.
    unclaimed: dict[tuple[int, torch.dtype], dict[int, torch.Tensor]] = field(default_factory=dict)


def is_measurable(order: float) -> bool:
    """Whether a norm can be put together from the shards' norms."""
    return 0 < order <= _HIGHEST_ORDER or order == math.inf


class ParamNorms:
    """Keeps each measurement until the gradients change, so that further reads and the step can reuse it."""

    def __init__(self, buffer: ParamAndGradBuffer, norm: GradNorm, context: Context) -> None:
        self._buffer, self._norm, self._mesh = buffer, norm, context.mesh
        self._cuda_graphs = context.cuda_graphs
        self._by_order: dict[float, Measurement] = {}

    def get(self, order: float) -> Measurement | None:
        found = self._by_order.get(order)
        return found if found and found.in_graph == self._cuda_graphs.is_capturing else None

    def clear(self) -> None:
        self._by_order.clear()

    def mark_edited(self, index: int) -> None:
        for measurement in self._by_order.values():
            measurement.edited.add(index)

    def measure(self, order: float, used: set[int]) -> Measurement:
        """Collective. `used` holds the parameters that have a gradient on this rank."""
        with profile_range("all-reduce the norm"):
            measurement = self._measure_squares(used) if order == 2 else self._measure_powers(order)
        self._by_order[order] = measurement
        return measurement

    def _measure_squares(self, used: set[int]) -> Measurement:
        earlier, count = self.get(2), len(self._buffer.table)
        edited = None if earlier is None else {self._buffer.locate(i)[0].number for i in earlier.edited}
        self._norm.compute_squares(edited)
        sums = self._per_param(self._chunk_squares, 1) * (self._mesh.replicas.rank == 0)
        message = torch.cat([self._norm.local_sum().view(1), sums, torch.empty_like(sums)])
        self._norm.write_flags(flags := message.narrow(0, 1 + count, count), used)
        self._mesh.world.all_reduce(message, "sum")
        roots = message.narrow(0, 0, 1 + count).sqrt()
        in_graph = self._cuda_graphs.is_capturing
        return Measurement(roots.narrow(0, 1, count), in_graph, roots.select(0, 0), flags > 0)

    def _measure_powers(self, order: float) -> Measurement:
        shards = {info.index: own_gradient(self._buffer, info.index) for info in self._buffer.table.stateful}
        own = self._per_param(shards, order)
        if order == math.inf:  # a MAX all-reduce may drop a NaN
            message = torch.stack([own.nan_to_num(0, math.inf), own.isnan().to(own.dtype)])
            self._mesh.shards.all_reduce(message, "max")
            norms = message.select(0, 0).masked_fill(message.select(0, 1) > 0, math.nan)
        else:
            self._mesh.shards.all_reduce(powers := own.pow(order), "sum")
            norms = powers.pow(1 / order)
        return Measurement(norms, self._cuda_graphs.is_capturing)

    def _per_param(self, tensors: dict[int, torch.Tensor], order: float) -> torch.Tensor:
        """Return the norm of each tensor, at its parameter's index. Unlike `index_add_`, it is repeatable."""
        zero = self._buffer.chunk_squares.new_zeros(())
        filled = {index: tensor for index, tensor in tensors.items() if tensor.numel()}
        norms = torch_private.foreach_norm(list(filled.values()), order, dtype=zero.dtype) if filled else ()
        by_index = dict(zip(filled, norms, strict=True))
        return torch.stack([by_index.get(index, zero) for index in range(len(self._buffer.table))])

    @cached_property
    def _chunk_squares(self) -> dict[int, torch.Tensor]:
        located = ((info.index, *self._buffer.locate(info.index)) for info in self._buffer.table.stateful)
        squares = self._buffer.squares_by_bucket
        return {index: squares[b.number][fragment.chunks] for index, b, fragment in located}
