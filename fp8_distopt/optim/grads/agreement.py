"""Keeps the ranks' uses of `param.grad` in step, so that a difference is an error and not a hang.

A read that communicates begins with a rendezvous, which also finishes the sum. An edit does not communicate,
and is added to a hash that the next rendezvous compares.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

from fp8_distopt.comm.join import Request
from fp8_distopt.errors import UsageError
from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer
from fp8_distopt.optim.grads import collective_calls
from fp8_distopt.optim.grads.collective_calls import CollectiveCall, GradUse, warn_if_slow
from fp8_distopt.optim.grads.factors import own_gradient
from fp8_distopt.optim.grads.grad_sync import GradSync
from fp8_distopt.optim.grads.param_norms import ParamNorms
from fp8_distopt.optim.grads.pipelining import PipelinePasses
from fp8_distopt.optim.grads.step_state import Stage, StepState
from fp8_distopt.optim.options import Context


class Hooks(Protocol):
    """The part of `GradHooks` that reads and edits need."""

    step: StepState
    pipeline: PipelinePasses
    with_grad: set[int]
    zeroed: set[int]

    def before_reduction(self) -> None: ...

    def set_placeholders_if_reduced(self) -> None: ...


class GradAgreement:
    def __init__(
        self, buffer: ParamAndGradBuffer, sync: GradSync, norms: ParamNorms, hooks: Hooks, context: Context
    ) -> None:
        self._buffer, self._sync, self._norms, self._hooks = buffer, sync, norms, hooks
        self._step, self._factors, self._replicas = hooks.step, sync.factors, context.mesh.replicas
        self._cuda_graphs, self._join, self._control = context.cuda_graphs, context.join, context.mesh.control
        self._unshared: set[int] = set()  # edited with operands, such as noise, that may differ by replica
        self._matched: set[tuple[int, bool]] = set()  # the reads that all ranks have made before
        self.edits_hash = 0  # since the ranks last compared it
        self.at_last_sum = GradUse()
        self._same_program = context.options.same_program
        self._unused: set[int] = set()  # at the last sum: on all ranks, or until `_is_compared` on this one
        self._is_compared = True
        self.knows_unused = False

    def count_edit(self, index: int, what: object, writes: bool) -> None:
        self.edits_hash = (self.edits_hash + _hash((index, what))) % 2**62  # a sum, so the order is free
        self._sync.version += 1
        if writes and self._replicas.size > 1:
            self._unshared.add(index)

    def reduce_all(self, call: CollectiveCall, request: int = 0) -> set[int]:
        """Collective. As `GradSync.reduce_all`, and compare the ranks' edits."""
        if self._factors.consumed:
            self._factors.apply()
        if self._factors and self._cuda_graphs.is_capturing and not self._factors.in_graph:
            raise UsageError(
                "The gradients were clipped or scaled outside this CUDA graph capture, so every replay would "
                "use that same factor. Capture the clipping together with step()."
            )
        with self._compared(request, changed=not self._sync.is_summed) as (use, time_limit):
            own = self._sync.reduce_all(call, use, time_limit)
        self.at_last_sum = self._sync.grad_use
        self.knows_unused &= not self.at_last_sum.changed
        return own

    @contextmanager
    def together(self, *call: Any) -> Iterator[None]:
        """Collective. Finish the sum, and raise on every rank unless all are making this call."""
        is_eager = self._cuda_graphs.step_was_captured and not self._cuda_graphs.is_capturing
        if is_eager and self._step.stage is Stage.ACCUMULATING and self._sync.has_unreduced:
            raise UsageError(
                "This use of .grad would sum the gradients, and a replay of the captured step() would sum "
                "them again. Capture it together with step(), or use it after the step."
            )
        with self.with_joined_ranks(lambda: {"call": call}):
            if self._step.is_past_the_sum:
                with self._compared(_hash(call), changed=False) as (use, time_limit):
                    self._sync.rendezvous(CollectiveCall.LAST_GRAD, use, time_limit)
            else:
                self._hooks.before_reduction()
                with (
                    warn_if_slow(CollectiveCall.GRAD)
                    if self._control.size > 1 and not self._same_program
                    else nullcontext()
                ):
                    self.reduce_all(CollectiveCall.GRAD, _hash(call))
                self._hooks.set_placeholders_if_reduced()
                self._find_unused()
            yield

    def used_here(self) -> set[int]:
        hooks = self._hooks
        return hooks.with_grad if self._step.is_past_the_sum else self._sync.used | hooks.zeroed

    def is_unused(self, index: int) -> bool:
        """Whether no rank had this gradient at the last sum. With `same_program`, this is collective."""
        self._compare_unused()
        return index in self._unused

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        return list(map(bool, self._control.all_reduce_max(flags)))

    def with_joined_ranks(self, request: Callable[[], Request]) -> AbstractContextManager[None]:
        """Collective. Under a `Join`, have the joined ranks make the call that the block makes."""
        return self._join.call(self._meet_joined_ranks, lambda: self.describe() | request())

    def describe(self) -> Request:
        """Return what a joined rank must know of the step so far."""
        overflowed = self._step.overflowed
        return {
            "consumed": self._step.stage is Stage.CONSUMED,
            "factor": self._step.factor,
            "overflowed": overflowed is not None and bool(overflowed),
            "edits_hash": self.edits_hash,
        }

    def _find_unused(self) -> None:
        if not self.at_last_sum.incomplete and not self._same_program:
            self._unused = set()
        elif not self.knows_unused:
            self._unused = {info.index for info in self._buffer.table.stateful} - self.used_here()
            self._is_compared = False
            if not self._same_program:  # which leaves it until an edit asks, as clipping by norm never does
                self._compare_unused()
        self.knows_unused = True

    def _compare_unused(self) -> None:
        if not self._is_compared:
            indices, self._is_compared = [info.index for info in self._buffer.table.stateful], True
            flags = self.on_any_rank([index not in self._unused for index in indices])
            self._unused = {index for index, flag in zip(indices, flags, strict=True) if not flag}

    def _meet_joined_ranks(self) -> None:
        self._hooks.before_reduction()
        self._sync.rendezvous(CollectiveCall.JOIN)

    @contextmanager
    def _compared(self, request: int, changed: bool) -> Iterator[tuple[GradUse, float | None]]:
        """Yield what the block's rendezvous is to compare, and its time limit.

        Only a read that has never matched has a finite one, so that a slow rank does not end a healthy job.
        """
        squares, kind = self._norms.get(2), (request, self._step.is_past_the_sum)
        unmeasured = squares is None or bool(squares.edited)
        incomplete = bool(request) and len(self.used_here()) < len(self._buffer.table.stateful)
        use = GradUse(request, self.edits_hash, changed, unmeasured, bool(self._factors), incomplete)
        unshared, self._unshared, self.edits_hash = self._unshared, set(), 0
        if changed:
            self._norms.clear()
        seconds = math.inf if kind in self._matched else collective_calls.READ_TIMEOUT_SECONDS
        yield use, seconds if request and not self._join.is_open else None
        self._matched.add(kind)
        if self._sync.grad_use.changed:
            self._norms.clear()
        for index in sorted(unshared):
            if len(own := own_gradient(self._buffer, index)):
                self._replicas.broadcast(own)


def _hash(value: object) -> int:
    return zlib.crc32(repr(value).encode()) + 1
