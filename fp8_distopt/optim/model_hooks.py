"""What the optimizer adds to the model's modules, and takes away again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.param_sync import ParamSync
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.tensors import is_dense, is_ordinary

_overlapping: weakref.WeakSet[ParamSync] = weakref.WeakSet()
# Tied weights share one narrowed storage, so that they are saved once.
_narrowed: weakref.WeakValueDictionary[tuple[int, int, int], torch.UntypedStorage] = (
    weakref.WeakValueDictionary()
)


@torch.compiler.assume_constant_result
def _stop_overlapping() -> bool:
    """Runs once, while tracing. Compiled code takes its weights without asking, so it cannot wait."""
    for sync in list(_overlapping):
        sync.stop_overlapping()
    return True


class WaitingParameters(dict[str, Any]):
    """A module's `_parameters` that waits for a weight's gather before handing the weight out.

    Every way to a weight leads through here. A forward hook would miss a parent that reads its child's.
    """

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
            _stop_overlapping()
            return
        for name in names:
            if name in self.waits:
                self.waits[name]()


class ModelHooks:
    """Refers to modules weakly: a model that holds its optimizer must still be collected."""

    def __init__(self, model: nn.Module | None, entries: Sequence[Entry]) -> None:
        by_param = {id(entry.param): entry for entry in entries}
        self._places: list[tuple[weakref.ref[nn.Module], str, Entry]] = []
        self._handles: list[RemovableHandle] = []
        self._waiting: list[tuple[weakref.ref[nn.Module], str]] = []
        for module in model.modules() if model is not None else ():
            held = [(name, by_param[id(p)]) for name, p in module._parameters.items() if id(p) in by_param]
            self._places += [(weakref.ref(module), name, entry) for name, entry in held]
            if held and isinstance(module._parameters, dict):
                self._handles.append(module.register_state_dict_post_hook(narrow_storages))

    def make_readers_wait(self, sync: ParamSync) -> None:
        """Lets a bucket's gather overlap if no module hands out any of its weights without waiting."""
        # A class of its own makes torch.compile trace again, and so notice this optimizer.
        waiting_class = type("WaitingParameters", (WaitingParameters,), {})
        guarded, exposed = set(), set()
        for reference, name, entry in self._places:
            module = reference()
            if module is None or not isinstance(module._parameters, dict):  # TorchScript keeps them in C++
                exposed.add(entry.index)
                continue
            if type(module._parameters) is not waiting_class:
                module._parameters = waiting_class(module._parameters)
            cast(WaitingParameters, module._parameters).waits[name] = partial(sync.wait_for, entry.index)
            self._waiting.append((reference, name))
            guarded.add(entry.index)
        sync.overlap(guarded - exposed)
        _overlapping.add(sync)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for reference, name in self._waiting:
            module = reference()
            if module is not None and isinstance(module._parameters, WaitingParameters):
                module._parameters.waits.pop(name, None)
                if not module._parameters.waits:
                    module._parameters = module._parameters.copy()


def narrow_storages(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """Gives each saved weight a storage of its own over the same memory.

    As a view it would drag its whole bucket into `torch.save`, and safetensors would refuse it.
    """
    for name in module._parameters:
        saved = state.get(prefix + name)
        if (
            type(saved) is not torch.Tensor
            or not is_ordinary(saved)
            or not devices.has_pointers(saved.device)
        ):
            continue
        bucket, start = saved.untyped_storage(), int(saved.storage_offset()) * saved.itemsize
        if saved.nbytes < bucket.nbytes() and is_dense(saved):
            own = _narrowed.setdefault(
                (bucket._cdata, start, saved.nbytes), bucket[start : start + saved.nbytes]
            )
            state[prefix + name] = saved.new_empty(0).set_(own, 0, saved.shape, saved.stride())
