"""Makes the parameters themselves wait for their gathers, for a front end that is given no model.

From the end of a step until its first use, a parameter is an instance of a subclass of its own class. Any
method, property or torch function then waits for the gather, and gives the parameter its class back. So the
rest of the iteration pays nothing, and no class of PyTorch's is changed.

A first use inside backward waits too, but leaves the subclass in place. If that parameter gets a gradient,
forward has read it unseen, and `ParamSync.require_waited` must be able to tell.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.weights.param_sync import ParamSync
from fp8_distopt.runtime import torch_private

# What Python, torch or `zero_grad()` use on every parameter before forward. None of it shows the values.
_NO_WAIT = {"grad", "main_grad", "requires_grad"}
_NO_WAIT |= {"__class__", "__dict__", "__torch_function__", "__torch_dispatch__"}
_set_class = object.__dict__["__class__"].__set__


class WaitingParams:
    """Lets every bucket's gather overlap."""

    def __init__(self, table: ParamTable, sync: ParamSync) -> None:
        self._table, self._sync = table, sync
        self._subclasses: dict[type, type] = {}
        self._waiting: dict[int, type] = {}  # the own class of each waiting parameter, by its id
        waiting = {info.index for info in table.stateful if info.param is info.model_param}  # not DTensors
        sync.allow_overlap(waiting, self._follow_gathers, needs_trial=True)

    def remove(self) -> None:
        self._sync.allow_overlap(set())
        self._restore_classes()
        del self._table, self._sync  # the subclasses outlive this call, and must not keep the buckets

    def _restore_classes(self) -> None:
        while self._waiting:
            key, own = self._waiting.popitem()
            _set_class(self._table.by_id[key].param, own)

    def _follow_gathers(self, unread: Collection[int]) -> None:
        """Make the `unread` parameters wait, and no others."""
        if torch_private.is_compiling():  # the trace has recorded their classes
            return
        self._restore_classes()
        for param in (self._table[index].param for index in unread):
            if isinstance(param, Fp8Weight):  # it always waits by itself
                continue
            own = self._waiting[id(param)] = type(param)
            if own not in self._subclasses:
                self._subclasses[own] = self._subclass_of(own)
            _set_class(param, self._subclasses[own])

    def _wait(self, tensor: object) -> None:
        if torch_private.is_compiling():  # compiled code reads its weights directly
            self._sync.stop_overlap()
        elif id(tensor) in self._waiting:
            index, is_read = self._table.by_id[id(tensor)].index, torch_private.current_backward_id() == -1
            own, subclass = self._waiting.pop(id(tensor)), type(tensor)
            _set_class(tensor, own)
            self._sync.wait_for(index, is_read)
            if not is_read:
                self._waiting[id(tensor)] = own
                _set_class(tensor, subclass)

    def _call_with_own_classes(self, params: Sequence[object], call: Callable[[], Any]) -> Any:
        waiting = {id(param): (param, type(param)) for param in params if id(param) in self._waiting}
        for key, (param, _) in waiting.items():
            _set_class(param, self._waiting[key])
        try:
            return call()
        finally:
            for key in filter(self._waiting.__contains__, waiting):
                _set_class(*waiting[key])

    def _subclass_of(self, own: Any) -> type:
        @torch.compiler.assume_constant_result
        def stop_overlap() -> bool:
            self._sync.stop_overlap()
            return True

        def get_attribute(param: torch.Tensor, name: str) -> Any:
            # A quantized tensor keeps its codes in attributes. Frameworks keep flags there.
            is_data = hasattr(own, name) or isinstance(vars(param).get(name), torch.Tensor)
            if is_data and name not in _NO_WAIT:
                self._wait(param)
            return own.__getattribute__(param, name)

        def torch_function(
            subclass: type, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
        ) -> Any:
            if torch.compiler.is_compiling():
                stop_overlap()
                with torch_private.no_subclass_functions():
                    return func(*args, **(kwargs or {}))
            if getattr(getattr(func, "__self__", None), "__name__", None) in _NO_WAIT:  # a property
                return self._call_with_own_classes(args[:1], lambda: func(*args))
            found = [leaf for leaf in torch_private.tree_leaves((args, kwargs)) if type(leaf) is subclass]
            for param in found:
                self._wait(param)
            if not found:  # it is in a container of another kind
                self._sync.wait_for_all()
            return self._call_with_own_classes(found, lambda: func(*args, **(kwargs or {})))

        members = {"__getattribute__": get_attribute, "__torch_function__": classmethod(torch_function)}
        return type(own)(own.__name__, (own,), members | {"__module__": own.__module__, "__slots__": ()})
