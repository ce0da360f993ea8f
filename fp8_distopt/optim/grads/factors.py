"""The factors that a program has multiplied each `param.grad` by, which the update kernel applies."""

import math
from dataclasses import dataclass, field

import torch

from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer
from fp8_distopt.optim.grads.step_state import Factor
from fp8_distopt.runtime import devices, torch_private


@dataclass
class _Source:
    """The tensor that the program last multiplied by, and what was made from it."""

    tensor: torch.Tensor
    key: object  # changes when the tensor does
    copy: torch.Tensor
    value: float | None
    scaled: set[int] = field(default_factory=set)
    products: dict[int, tuple[Factor, Factor | None]] = field(default_factory=dict)


class GradFactors:
    """A factor for each parameter whose summed gradient has been scaled, as by `clip_grad_norm_`.

    Stock clipping multiplies every gradient by one tensor. They all share one copy of it, so the work on the
    device does not grow with the number of parameters.
    """

    def __init__(self, buffer: ParamAndGradBuffer) -> None:
        self._buffer, self._like = buffer, buffer.chunk_squares
        self._factors: dict[int, Factor] = {}
        self.early: dict[int, float] = {}  # recorded before the sum was complete, as by a pipeline stage
        self.consumed = False  # by a step; they are kept only so that the gradients can still be read
        self.in_graph = False  # the last one was recorded during a CUDA graph capture
        self._source: _Source | None = None

    def __bool__(self) -> bool:
        return bool(self._factors or self.early)

    def get(self, index: int) -> Factor | None:
        return self._factors.get(index)

    def pop(self, index: int) -> None:
        self._factors.pop(index, None)
        self.early.pop(index, None)

    def after_sum(self) -> None:
        """The early factors become ordinary ones."""
        while self.early:
            self.multiply(*self.early.popitem())

    def multiply(self, index: int, factor: Factor, divide: bool = False) -> tuple[Factor, float | None]:
        """Return a private copy of the multiplier, and its value if the host can read that for free."""
        earlier = self._factors.get(index)
        if not isinstance(factor, torch.Tensor):
            factor = (1 / factor if factor else math.inf) if divide else float(factor)
            self._factors[index] = factor if earlier is None else earlier * factor
            return factor, factor
        version = object() if factor.is_inference() else torch_private.version_counter(factor)
        source = self._source
        if (
            source is None
            or source.tensor is not factor
            or source.key != (version, divide)
            or index in source.scaled
        ):
            source = self._source = self._copy_of(factor, (version, divide), divide)
        source.scaled.add(index)
        if id(earlier) not in source.products:  # `earlier` is kept too, so that its id stays its own
            source.products[id(earlier)] = (
                source.copy if earlier is None else source.copy * earlier,
                earlier,
            )
        self._factors[index] = source.products[id(earlier)][0]
        return source.copy, source.value

    def as_tensor(self) -> torch.Tensor:
        """Return the factor of each parameter of the table. Those without a gradient may get any value."""
        factors = [self._factors.get(info.index, 1.0) for info in self._buffer.table.stateful]
        keys = [id(factor) if isinstance(factor, torch.Tensor) else factor for factor in factors]
        on_device = {
            key: factor if isinstance(factor, torch.Tensor) else self._on_device(factor)
            for key, factor in dict(zip(keys, factors, strict=True)).items()
        }
        first = on_device[keys[0]]
        if len(on_device) == 1:
            return first.expand(len(self._buffer.table))
        in_order = iter(keys)
        return torch.stack([on_device[next(in_order)] if i.has_state else first for i in self._buffer.table])

    def apply(self) -> None:
        """Multiply the shards now, because something is about to add to them or to read them directly."""
        if self._factors or self.consumed:
            for index, factor in () if self.consumed else self._factors.items():
                own_gradient(self._buffer, index).mul_(factor)
            self._factors, self.consumed, self._source = {}, False, None

    def _on_device(self, factor: float) -> torch.Tensor:
        too_large = abs(factor) > torch.finfo(self._like.dtype).max
        return self._like.new_full((), factor * math.inf if too_large else factor)

    def _copy_of(self, factor: torch.Tensor, key: object, divide: bool) -> _Source:
        copy = self._like.new_empty(()).copy_(factor.view(()))
        copy = copy.reciprocal() if divide else copy
        is_free = (
            type(copy) is torch.Tensor
            and devices.is_host(copy.device)
            and not devices.is_capturing(copy.device)
        )
        with torch_private.no_dispatch_modes():  # the value is only compared between the ranks
            return _Source(factor, key, copy, float(copy) if is_free else None)


def own_gradient(buffer: ParamAndGradBuffer, index: int) -> torch.Tensor:
    """Return a flat view of the part of a parameter's summed gradient that is in this rank's shard."""
    bucket, fragment = buffer.locate(index)
    bucket.grad_fence.wait_for_last_stream()
    return bucket.shard.grad.view(-1)[fragment.in_shard]
