"""Finds the parameters that a module can reach without looking them up in their own modules.

Such a *kept reference* may be in a container, a closure, a helper object, a module that is not registered
as a child, or a global variable that one of the module's methods names. The search runs none of their code.
"""

import gc
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from fp8_distopt.runtime.torch_private import child_dict, other_attributes, parameter_dict

MAX_DEPTH = 7  # references that are followed from an attribute
MAX_LENGTH = (
    4096  # a container longer than this and than the list of parameters is data, such as a vocabulary
)

_CONTAINERS = list, tuple, dict, set, frozenset, deque
# An optimizer refers to every parameter, but no forward pass reads them there.
_OPAQUE = type, ModuleType, torch.Tensor, torch.optim.Optimizer, str, bytes, int, float, type(None)
_PACKAGE = __name__.partition(".")[0] + "."


class ReferenceSearch:
    """One search of a model. Objects that its modules share, such as a config, are visited once."""

    def __init__(self, modules: Iterable[nn.Module], param_ids: Collection[int]) -> None:
        self._registered, self._param_ids = set(map(id, modules)), param_ids
        self._max_length = max(MAX_LENGTH, len(param_ids))
        self._found: dict[tuple[int, int], tuple[object, set[int]]] = {}  # holding the object reserves its id
        self._found_in_class: dict[type, set[int]] = {}

    def kept_by(self, module: nn.Module) -> set[int]:
        """Return the ids of the parameters that the module keeps references to."""
        if (kind := type(module)) not in self._found_in_class:
            self._found_in_class[kind] = self._reachable(_seen_by_methods(kind), MAX_DEPTH)
        return self._found_in_class[kind] | self._reachable(other_attributes(module), MAX_DEPTH)

    def _reachable(self, values: Iterable[object], depth: int) -> set[int]:
        found = set()
        for value in values:
            if id(value) in self._param_ids:
                found.add(id(value))
            elif depth and not issubclass(type(value), _OPAQUE) and id(value) not in self._registered:
                if (key := (id(value), depth)) not in self._found:
                    self._found[key] = value, self._reachable(self._referents(value), depth - 1)
                found |= self._found[key][1]
        return found

    def _referents(self, value: Any) -> Iterable[object]:
        kind = type(value)  # isinstance could run a proxy's code
        if issubclass(kind, nn.Module):
            return [*self._unregistered_parameters(value), *other_attributes(value)]
        if kind is FunctionType:
            return *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__
        if kind is MethodType and issubclass(type(value.__self__), nn.Module):
            return (value.__func__,)  # such as a wrapper's `no_sync`, in a config
        if kind is weakref.ref:
            return (value(),)
        is_long = kind in _CONTAINERS and len(value) > self._max_length
        return () if is_long or str(kind.__module__).startswith(_PACKAGE) else gc.get_referents(value)

    def _unregistered_parameters(self, module: nn.Module) -> Iterator[object]:
        if id(module) not in self._registered and isinstance(parameters := parameter_dict(module), dict):
            yield from dict.values(parameters)
            for child in child_dict(module).values():
                yield from () if child is None else self._unregistered_parameters(child)


def _seen_by_methods(kind: type) -> Iterator[object]:
    """Yield a module class's attributes, and the global variables that its methods name."""
    for base in kind.__mro__[:-1]:
        for member in () if base.__module__.startswith("torch.") else vars(base).values():
            yield member
            if type(member) is FunctionType:
                yield from map(member.__globals__.get, member.__code__.co_names)
