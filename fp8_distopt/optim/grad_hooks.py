"""Connects autograd and `param.grad` to the gradient buckets."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.matmul import Destination
from fp8_distopt.optim.capture import Captures
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.grad_sync import GradSync
from fp8_distopt.optim.param_sync import ParamSync
from fp8_distopt.optim.sentinel import GradSentinel


class GradHooks:
    """Takes each gradient just before autograd would accumulate it, so `param.grad` never has storage.

    The accumulator nodes are hooked anew in each backward. One that was kept would stay tied to the
    stream it was made on, and break the capture of a CUDA graph on any other.
    """

    def __init__(
        self, entries: Sequence[Entry], grads: GradSync, params: ParamSync, captures: Captures
    ) -> None:
        self._entries = {entry.index: entry for entry in entries}
        self._grads, self._params, self._captures = grads, params, captures
        self._sentinels = {
            entry.index: GradSentinel(entry.param, entry.name, partial(grads.discard, [entry.index]))
            for entry in entries
        }
        self._marked: set[int] = set()  # parameters whose .grad was set to the sentinel
        self._backwards: set[int] = set()  # autograd's ids of the running backwards that were noticed
        self._accumulator_hooks: dict[int, RemovableHandle] = {}
        self._take = torch.compiler.disable(self._take_gradient)
        hook = torch.compiler.disable(self._hook_accumulator)
        self._handles = [entry.param.register_hook(partial(hook, entry.index)) for entry in entries]

    def remove(self) -> None:
        for handle in (*self._handles, *self._accumulator_hooks.values()):
            handle.remove()
        del self._take  # a cycle, which would keep the buckets until the next garbage collection
        for index in self._marked:
            if self._entries[index].param.grad is self._sentinels[index]:
                self._entries[index].param.grad = None

    def clear(self) -> None:
        for entry in self._entries.values():
            entry.param.grad = None
        self._marked.clear()
        self._backwards.clear()

    def consume(self) -> set[int]:
        """Collective. Leaves the summed gradients in the shards, and returns what this rank used."""
        # A graph reads assigned tensors on every replay, so the program goes on writing to them.
        static = [(e.param, e.param.grad) for e in self._entries.values()] if self._captures.active else []
        self.reconcile()
        self.clear()
        for param, grad in static:
            if not isinstance(grad, GradSentinel):
                param.grad = grad
        return self._grads.finish()

    def discard_all(self) -> None:
        self._grads.discard(self._entries if self._marked else ())
        self.clear()

    def reconcile(self) -> None:
        """Follows what the program did to `.grad`: None discards a gradient, and a tensor replaces it."""
        for index, entry in self._entries.items():
            grad = entry.param.grad
            if grad is not (self._sentinels[index] if index in self._marked else None):
                self._grads.discard([index])
                self._marked.discard(index)
                if grad is not None:
                    self._write(entry, grad)
                    if self._captures.active:
                        self._captures.keep(grad)

    def direct_target(self, index: int) -> Destination | None:
        """For a matmul that writes the gradient itself. None if autograd or a hook has to see it."""
        param = self._entries[index].param
        if len(param._backward_hooks or ()) != 1 or not _accumulator_will_run(param):
            return None
        self._notice_backward()
        self._mark(index)
        return self._grads.target(index)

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
        if grads[0] is not None:
            self._write(entry, grads[0])
        self._grads.arrived(index)
        if self._grads.has_sent and len(self._marked) < len(self._entries):
            # Other ranks may now send any parameter's gradient, which model.zero_grad() must discard too.
            for other in self._entries:
                self._mark(other)
        return (None,)

    def _write(self, entry: Entry, grad: torch.Tensor) -> None:
        if grad.layout != torch.strided:
            raise UsageError(
                f"'{entry.name}' has a sparse gradient, which AdamW cannot use. Set sparse=False."
            )
        self._mark(entry.index)
        with torch.no_grad():
            self._grads.write(entry.index, grad)

    def _mark(self, index: int) -> None:
        if index not in self._marked:
            self._entries[index].require_unchanged()
            self._entries[index].param.grad = self._sentinels[index]
            self._marked.add(index)

    def _notice_backward(self, *_: Any) -> None:
        backward = torch._C._current_graph_task_id()
        if backward not in self._backwards:
            self._backwards.add(backward)
            self._grads.begin_backward()
            self.reconcile()
            Variable._execution_engine.queue_callback(partial(self._end_backward, backward))

    def _end_backward(self, backward: int) -> None:
        self._backwards.discard(backward)
        enclosing = torch._C._current_autograd_node()
        if enclosing is not None:  # a reentrant checkpoint ran this backward inside another
            enclosing.register_hook(self._notice_backward)
            return
        self._captures.note_backward()
        self._grads.end_backward()


def _accumulator_will_run(param: torch.Tensor) -> bool:
    for node, _ in torch._C._current_autograd_node().next_functions:
        if node is not None and getattr(node, "variable", None) is param:
            try:
                return torch._C._will_engine_execute_node(node)
            except RuntimeError:  # torch.autograd.grad() wants this gradient returned
                return False
    return False
