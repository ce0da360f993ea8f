"""Makes the model's modules wait for a weight's gather before they hand the weight out or use it.

A lookup of a parameter waits, in `WaitingParameters`. A module that keeps references to parameters does no
lookups, so it gets a forward pre-hook. No other module does, because `torch.jit.script`,
`make_graphed_callables` and the fast path of `nn.TransformerEncoderLayer` all refuse modules with hooks.
"""

import operator
import sys
import weakref
from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import torch
from torch import nn

from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.weights.kept_references import ReferenceSearch
from fp8_distopt.optim.weights.param_sync import ParamSync
from fp8_distopt.runtime.torch_private import forward_pre_hooks, parameter_dict, set_parameter_dict


class WaitingParameters(dict[str, Any]):
    """Replaces a module's `_parameters`, through which every lookup of a weight goes.

    A forward pre-hook would miss a parent module that reads its child's weight. `waits` has an entry under
    the name of each own parameter, and under the id of each parameter that the module keeps a reference to.
    Listing the parameters runs them all.
    """

    syncs: weakref.WeakSet[ParamSync]  # of the optimizers that hold its weights
    stop_overlap: Callable[[], bool]

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.waits: dict[Hashable, Callable[[], None]] = getattr(parameters, "waits", {})

    def __getitem__(self, name: str) -> Any:
        self._wait(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._wait(name)
        return super().get(name, default)

    def items(self) -> Any:
        self._wait(*self.waits)
        return super().items()

    def values(self) -> Any:
        self._wait(*self.waits)
        return super().values()

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)

    def _wait(self, *names: Hashable) -> None:
        if torch.compiler.is_compiling():
            type(self).stop_overlap()
            return
        for name in names:
            if name in self.waits:
                self.waits[name]()


def _waiting_class(sync: ParamSync) -> type[WaitingParameters]:
    """Make a class for one optimizer. A new class makes torch.compile trace the model again."""
    syncs = weakref.WeakSet([sync])

    @torch.compiler.assume_constant_result
    def stop_overlap() -> bool:
        """Runs once, while tracing. Compiled code reads its weights directly, so it cannot wait."""
        for each in list(syncs):
            each.stop_overlap()
        return True

    members = {"syncs": syncs, "stop_overlap": staticmethod(stop_overlap)}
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
