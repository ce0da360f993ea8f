"""Makes the model's modules wait for a weight's gather before they hand the weight out."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.weights.param_sync import ParamSync
from fp8_distopt.runtime.torch_private import parameter_dict, set_parameter_dict


class WaitingParameters(dict[str, Any]):
    """Replaces a module's `_parameters`, through which every access to a weight goes.

    A forward pre-hook would miss a parent module that reads its child's weight.
    """

    syncs: weakref.WeakSet[ParamSync]  # of the optimizers that hold its weights
    stop_overlap: Callable[[], bool]

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.waits: dict[str, Callable[[], None]] = getattr(parameters, "waits", {})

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

    def _wait(self, *names: str) -> None:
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


class ModuleHooks:
    """Installs the waits, and lets a gather overlap if they cover all of its bucket's weights."""

    def __init__(self, model: nn.Module | None, table: ParamTable, sync: ParamSync) -> None:
        # Weak references, so that a model which holds its optimizer is still collected.
        self._hooked: list[tuple[weakref.ref[nn.Module], str]] = []
        if model is None:
            return
        waiting_class, hooked, unhookable = _waiting_class(sync), set[int](), set[int]()
        for module in model.modules():
            parameters = parameter_dict(module)
            held = {name: table.by_id[id(p)].index for name, p in parameters.items() if id(p) in table.by_id}
            if not isinstance(parameters, dict):  # TorchScript keeps them in C++
                unhookable.update(held.values())
            elif held:
                waiting_class.syncs.update(getattr(parameters, "syncs", ()))
                set_parameter_dict(module, waiting := waiting_class(parameters))
                waiting.waits.update({name: partial(sync.wait_for, index) for name, index in held.items()})
                self._hooked += [(weakref.ref(module), name) for name in held]
                hooked.update(held.values())
        sync.allow_overlap(hooked - unhookable)

    def remove(self) -> None:
        for reference, name in self._hooked:
            module = reference()
            if module is not None and isinstance(waiting := parameter_dict(module), WaitingParameters):
                waiting.waits.pop(name, None)
                if not waiting.waits:
                    set_parameter_dict(module, waiting.copy())
