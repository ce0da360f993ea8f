"""Connects autograd and `param.grad` to the gradient buckets."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.matmul import Destination
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.grad_sync import Call, GradSync
from fp8_distopt.optim.loss_scale import LossScale
from fp8_distopt.optim.param_sync import ParamSync
from fp8_distopt.optim.sentinel import GradSentinel
from fp8_distopt.runtime.graphs import GraphState


class GradHooks:
    """Takes each gradient just before autograd would accumulate it, so `param.grad` never has storage.

    The accumulator nodes are hooked anew in each backward. One that was kept would stay tied to the
    stream it was made on, and break the capture of a CUDA graph on any other.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        grads: GradSync,
        params: ParamSync,
        captures: GraphState,
        loss_scale: LossScale,
    ) -> None:
        self._entries = {entry.index: entry for entry in entries}
        self._grads, self._params, self._captures, self.loss_scale = grads, params, captures, loss_scale
        self._loose = [entry for entry in entries if entry.kind.section.loose]
        entries = [entry for entry in entries if not entry.kind.section.loose]
        self._sentinels = {entry.index: GradSentinel(entry, self) for entry in entries}
        self._hooked = [entry.param for entry in entries]
        self._marked: set[int] = set()  # parameters whose .grad was set to the sentinel
        self._spent: set[int] = set()  # had a gradient in the last step, which has not been cleared since
        self._zeroed: set[int] = set()  # as in torch, a gradient of zeros still makes an update
        self._backwards: set[int] = set()  # autograd's ids of the running backwards that were noticed
        self._accumulator_hooks: dict[int, RemovableHandle] = {}
        self.on_cleared: Callable[[], None] = lambda: None  # every `.grad` was set to None or replaced
        self.admit: Callable[[Entry], None] = lambda entry: None  # may refuse a gradient, by raising
        self._take = torch.compiler.disable(self._take_gradient)
        hook = torch.compiler.disable(self._hook_accumulator)
        self._handles = [_register_hook(entry.param, partial(hook, entry.index)) for entry in entries]

    def remove(self) -> None:
        for handle in (*self._handles, *self._accumulator_hooks.values()):
            handle.remove()
        del self._take, self._sentinels  # cycles, which would keep the buckets until the next collection
        for entry in self._entries.values():
            if isinstance(entry.param.grad, GradSentinel):
                entry.param.grad = None

    def consume(self) -> set[int]:
        """Collective. Leaves the summed gradients in the shards, and returns what this rank used."""
        # A graph reads assigned tensors on every replay, so the program goes on writing to them.
        static = [(e.param, e.param.grad) for e in self._entries.values()] if self._captures.active else []
        used, zeroed, _ = self.hand_over()
        for param, grad in static:
            if not isinstance(grad, GradSentinel):
                param.grad = grad
        self._spent, self._zeroed = used | zeroed, set()
        return used | zeroed

    def hand_over(self) -> tuple[set[int], set[int], set[int]]:
        """Collective. Leaves the sums in the shards. Returns what was used, zeroed and spent."""
        self.collect()
        self._backwards.clear()
        return self._grads.finish(), self._zeroed, self._spent

    def sum_so_far(self) -> None:
        """Collective. Leaves the sums in the shards, and consumes nothing."""
        self.collect()
        self._grads.sum_so_far()
        self._mark_all_once_sent()

    def send_within(self, indices: set[int]) -> None:
        self.reconcile()
        self._grads.send_within(indices)
        self._mark_all_once_sent()

    def collect(self) -> None:
        """As `reconcile`, and moves loose gradients into their buckets."""
        self.reconcile()
        for entry in self._loose:
            if (grad := entry.param.grad) is not None:
                self._write(entry, grad)
                entry.param.grad = None

    def take_over(
        self,
        arrivals: Sequence[int],
        gradient_of: Callable[[Entry], torch.Tensor | None],
        zeroed: set[int],
        spent: set[int],
    ) -> None:
        """Goes on where an earlier layout's hooks stopped, as if in one backward."""
        for index in arrivals:
            entry = self._entries[index]
            if (assigned := entry.param.grad) is not None:
                self._write(entry, assigned)
                if entry.kind.section.loose:
                    entry.param.grad = None
            elif (carried := gradient_of(entry)) is not None:
                self._grads.write(index, carried)
            self._mark(index)
            self._grads.arrived(index)
        self._grads.end_round()
        self._zeroed, self._spent = zeroed, spent
        for index in zeroed | spent:
            self._mark(index)

    def meet(self, call: Call) -> None:
        self._grads.meet(call)
        self._mark_all_once_sent()

    def holds(self, index: int) -> bool:
        return index in self._grads.used or self._grads.has_sent

    def zero(self, index: int) -> None:
        if index in self._grads.used or index in self._spent:
            self._zeroed.add(index)
        self._grads.discard([index])

    def discard_all(self) -> None:
        self._grads.discard(self._entries)
        for entry in self._entries.values():
            entry.param.grad = None
        for indices in (self._marked, self._spent, self._zeroed, self._backwards):
            indices.clear()

    def reconcile(self) -> None:
        """Follows what the program did to `.grad`: None discards a gradient, and a tensor replaces it."""
        if self._all_as_left():
            return
        had_gradients, assigned = bool(self._grads.used), []
        for index, sentinel in self._sentinels.items():
            entry = self._entries[index]
            grad = entry.param.grad
            if grad is not (sentinel if index in self._marked else None):
                self._grads.discard([index])
                for indices in (self._marked, self._spent, self._zeroed):
                    indices.discard(index)
                if grad is not None:
                    assigned.append((entry, grad))
        if had_gradients and not self._grads.used and not self._marked:
            self.on_cleared()
        for entry, grad in assigned:
            self._write(entry, grad)
            if self._captures.active:
                self._captures.keep(grad)

    def direct_target(self, index: int) -> Destination | None:
        """For a matmul that writes the gradient itself. None if autograd or a hook has to see it."""
        if index not in self._sentinels:  # loose; or unfrozen, and without a bucket until the next step
            return None
        param = self._entries[index].param
        if (
            not param.requires_grad
            or len(param._backward_hooks or ()) != 1
            or not _accumulator_will_run(param)
        ):
            return None
        self._notice_backward()
        self.admit(self._entries[index])
        self._mark(index)
        return self._grads.target(index)

    def _all_as_left(self) -> bool:
        """The two common cases, in one pass that stays out of the interpreter."""
        if 0 < len(self._marked) < len(self._hooked):
            return False
        left = self._sentinels.values() if self._marked else itertools.repeat(None)
        return all(map(operator.is_, map(operator.attrgetter("grad"), self._hooked), left))

    def _hook_accumulator(self, index: int, _grad: torch.Tensor | None) -> None:
        # Tensor hooks also fire for torch.autograd.grad(), but the accumulator's own hooks do not.
        accumulator = torch._C._current_autograd_node()
        if (earlier := self._accumulator_hooks.get(index)) is not None:
            earlier.remove()  # a graph that is still alive shares its accumulator with this one
        self._accumulator_hooks[index] = accumulator.register_prehook(partial(self._take, index))

    def _take_gradient(self, index: int, grads: tuple[torch.Tensor | None]) -> tuple[None]:
        entry = self._entries[index]
        self._params.require_waited(entry)
        self._notice_backward()
        self.admit(entry)
        if grads[0] is not None and entry.param.requires_grad:  # it may have been frozen since forward
            self._write(entry, grads[0])
        self._grads.arrived(index)
        self._mark_all_once_sent()
        return (None,)

    def _mark_all_once_sent(self) -> None:
        """Other ranks may now send any parameter's gradient, which model.zero_grad() must discard too."""
        if self._grads.has_sent and len(self._marked) < len(self._sentinels):
            for index in self._entries:
                self._mark(index)

    def _write(self, entry: Entry, grad: torch.Tensor) -> None:
        if grad.layout != torch.strided:
            raise UsageError(
                f"'{entry.name}' has a sparse gradient, which AdamW cannot use. Set sparse=False."
            )
        self._mark(entry.index)
        with torch.no_grad():
            if (inverse := self.loss_scale.inverse) is not None:  # the step will unscale all gradients
                grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) / inverse
            self._grads.write(entry.index, grad)

    def _mark(self, index: int) -> None:
        if index not in self._marked and index in self._sentinels:
            self._entries[index].require_unchanged()
            self._entries[index].param.grad = self._sentinels[index]
            self._marked.add(index)

    def _notice_backward(self, *_: Any) -> None:
        backward = torch._C._current_graph_task_id()
        if backward not in self._backwards:
            self._backwards.add(backward)
            self._grads.begin_backward()
            self.reconcile()
            if self.loss_scale.inverse is not None and self._grads.used:
                raise UsageError(
                    "A backward would add to gradients that a GradScaler has unscaled. "
                    "Call scaler.unscale_() only after the last backward of a step."
                )
            self.loss_scale.forget()
            Variable._execution_engine.queue_callback(partial(self._end_backward, backward))

    def _end_backward(self, backward: int) -> None:
        self._backwards.discard(backward)
        enclosing = torch._C._current_autograd_node()
        if enclosing is not None:  # a reentrant checkpoint ran this backward inside another
            enclosing.register_hook(self._notice_backward)
            return
        self._captures.note_backward()
        self._grads.end_backward()


def _register_hook(param: torch.Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    """torch refuses a hook on a frozen parameter, but keeps one while it is frozen."""
    was_trainable = param.requires_grad
    handle = param.requires_grad_().register_hook(hook)
    param.requires_grad_(was_trainable)
    return handle


def _accumulator_will_run(param: torch.Tensor) -> bool:
    for node, _ in torch._C._current_autograd_node().next_functions:
        if node is not None and getattr(node, "variable", None) is param:
            try:
                return torch._C._will_engine_execute_node(node)
            except RuntimeError:  # torch.autograd.grad() wants this gradient returned
                return False
    return False
