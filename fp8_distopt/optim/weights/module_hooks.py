"""Makes the model's modules wait for a weight's gather before they hand the weight out or use it.

A lookup of a parameter waits, in `WaitingParameters`. A module that keeps references to parameters does no
lookups, so it gets a forward pre-hook. No other module does, because `torch.jit.script`,
`make_graphed_callables` and the fast path of `nn.TransformerEncoderLayer` all refuse modules with hooks.

A compiled graph repeats its lookups before it runs. It waits for FP8 weights as it goes (`fp8/compiled.py`).
"""

import operator
import sys
import weakref
from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import torch
from torch import nn

from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.weights.kept_references import ReferenceSearch
from fp8_distopt.optim.weights.param_sync import ParamSync
from fp8_distopt.runtime import torch_private
from fp8_distopt.runtime.torch_private import forward_pre_hooks, parameter_dict, set_parameter_dict


class _WaitedParam:
    """A descriptor, since Dynamo would trace into a property."""

    @torch_private.disable_dynamo
    def __get__(self, lookup: "_Lookup | None", _owner: type) -> Any:
        if lookup is None or (parameters := lookup.parameters()) is None:
            return self
        if lookup.key in parameters.waits:
            parameters.waits[lookup.key]()
        return dict.__getitem__(parameters, lookup.key)


class _Lookup(torch.Tensor):
    """Makes compiled code repeat a lookup, and so its wait, before each run of a graph that reads the weight.

    It is a tensor because Dynamo does not look into a tensor's attributes. It reads them to get its inputs.
    """

    __torch_function__ = torch_private.disabled_torch_function  # type: ignore[assignment]
    parameters: "weakref.ref[WaitingParameters]"
    key: str
    param = _WaitedParam()

    @staticmethod
    def of(parameters: "WaitingParameters", key: str) -> "_Lookup":
        with torch_private.no_dispatch_modes():  # a fake tensor cannot change its class
            lookup = torch.empty(0, device="cpu").as_subclass(_Lookup)
        lookup.parameters, lookup.key = weakref.ref(parameters), key
        return lookup


class WaitingParameters(dict[str, Any]):
    """Replaces a module's `_parameters`, through which every lookup of a weight goes.

    A forward pre-hook would miss a parent module that reads its child's weight. `waits` has an entry under
    the name of each own parameter, and under the id of each parameter that the module keeps a reference to.
    Listing the parameters runs them all.
    """

    syncs: weakref.WeakSet[ParamSync]  # of the optimizers that hold its weights
    traces: set[bool]  # the arguments that `on_trace` has had
    on_trace: Callable[[bool], bool]

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.waits: dict[Hashable, Callable[[], None]] = getattr(parameters, "waits", {})
        self.lookups = {name: _Lookup.of(self, name) for name in self}
        self.keeps_references = not all(isinstance(key, str) for key in self.waits)

    def __getitem__(self, name: str) -> Any:
        self._wait(name)
        param = super().__getitem__(name)
        if torch.compiler.is_dynamo_compiling() and self._graph_can_wait() and name in self.lookups:
            return param if param is None or isinstance(param, Fp8Weight) else self.lookups[name].param
        return param

    def get(self, name: str, default: Any = None) -> Any:
        return self.__getitem__(name) if name in self else default

    def items(self) -> Any:
        if torch.compiler.is_dynamo_compiling() and self._graph_can_wait():
            return [(name, self[name]) for name in self.keys()]
        self._wait(*self.waits)
        return super().items()

    def values(self) -> Any:
        if torch.compiler.is_dynamo_compiling() and self._graph_can_wait():
            return [self[name] for name in self.keys()]
        self._wait(*self.waits)
        return super().values()

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)

    def _graph_can_wait(self) -> bool:
        """A graph reads a kept reference without a lookup, and an exported one every weight."""
        is_unseen = self.keeps_references or torch_private.is_exporting()
        return torch_private.CAN_CALL_BACK_FROM_GRAPHS and not is_unseen

    def _wait(self, *names: Hashable) -> None:
        if torch.compiler.is_compiling():
            type(self).on_trace(self._graph_can_wait())
            return
        for name in names:
            if name in self.waits:
                self.waits[name]()


def _waiting_class(sync: ParamSync) -> type[WaitingParameters]:
    """Make a class for one optimizer. A new class makes torch.compile trace the model again."""
    syncs, traces = weakref.WeakSet([sync]), set[bool]()

    @torch.compiler.assume_constant_result
    def on_trace(graph_can_wait: bool) -> bool:
        """Runs while tracing, and not in the graph."""
        traces.add(graph_can_wait)
        for each in () if graph_can_wait else list(syncs):
            each.stop_overlap()
        return True

    members = {"syncs": syncs, "traces": traces, "on_trace": staticmethod(on_trace)}
    return type("WaitingParameters", (WaitingParameters,), members)


def wait_for_weights(module: nn.Module, *_inputs: object) -> None:
    """The forward pre-hook. It does nothing in a copy of the module. Pickled models refer to it by name."""
    parameter_dict(module).values()


class ModuleHooks:
    """Installs the waits, and lets a gather overlap if they cover all of its bucket's weights.

    Without `pre_hooks`, the caller has its own, which must list each module's `parameters(recurse=False)`.
    """

    def __init__(self, model: nn.Module | None, table: ParamTable, sync: ParamSync, pre_hooks: bool) -> None:
        # Weak references, so that a model which holds its optimizer is still collected.
        self._hooked: list[tuple[weakref.ref[nn.Module], Hashable]] = []
        self._table, self._sync, self._pre_hooks = table, sync, pre_hooks
        if model is None:
            return
        self._model, self._waiting_class = weakref.ref(model), _waiting_class(sync)
        self._params = [info.model_param for info in table.stateful]
        self._most_references = [0] * len(self._params)
        hooked, unhookable = set[int](), set[int]()
        for module in model.modules():
            parameters = parameter_dict(module)
            held = {name: table.by_id[id(p)].index for name, p in parameters.items() if id(p) in table.by_id}
            if not isinstance(parameters, dict):  # TorchScript keeps them in C++
                unhookable.update(held.values())
            elif held:
                self._add_waits(module, dict(held.items()))
                hooked.update(held.values())
        sync.allow_overlap(hooked - unhookable, self._hook_kept_references)

    def remove(self) -> None:
        self._sync.allow_overlap(set())
        for reference, key in self._hooked:
            module = reference()
            if module is not None and isinstance(waiting := parameter_dict(module), WaitingParameters):
                waiting.waits.pop(key, None)
                if all(isinstance(other, str) for other in waiting.waits):
                    hooks = forward_pre_hooks(module)
                    for number in [number for number, hook in hooks.items() if hook is wait_for_weights]:
                        del hooks[number]
                if not waiting.waits:
                    set_parameter_dict(module, waiting.copy())

    def _add_waits(self, module: nn.Module, indices: dict[Hashable, int]) -> None:
        waiting: Any = parameter_dict(module)
        if type(waiting) is not self._waiting_class:
            self._waiting_class.syncs.update(getattr(waiting, "syncs", ()))
            set_parameter_dict(module, waiting := self._waiting_class(waiting))
        self._hooked += [(weakref.ref(module), key) for key in indices]
        waiting.keeps_references |= not all(isinstance(key, str) for key in indices)
        waiting.waits.update({key: partial(self._sync.wait_for, index) for key, index in indices.items()})

    def _hook_kept_references(self, unread: Collection[int]) -> None:
        """Search the model in the first step, and again if a parameter has more references than ever."""
        counts = list(map(sys.getrefcount, self._params)) if unread else []
        if (model := self._model()) is None or not any(map(operator.gt, counts, self._most_references)):
            return
        self._most_references = list(map(max, counts, self._most_references))
        modules = list(model.modules())
        search = ReferenceSearch(modules, set(map(id, self._params)))
        for module in modules:
            parameters = parameter_dict(module)
            new = search.kept_by(module).difference(getattr(parameters, "waits", ()))
            if new and isinstance(parameters, dict):
                self._add_waits(module, {key: self._table.by_id[key].index for key in new})
                if self._pre_hooks and wait_for_weights not in forward_pre_hooks(module).values():
                    module.register_forward_pre_hook(wait_for_weights, prepend=True)
                if self._waiting_class.traces:  # a graph does not notice a new hook
                    self._waiting_class.on_trace(False)
