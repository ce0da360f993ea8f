"""A sharded weight's entry in the model's `state_dict()`: a whole copy, in host memory.

It is gathered at once, so that one rank can then save it alone. The device could not hold all of them.
"""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from fp8_distopt.errors import UsageError
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.sharded.param import ShardedParam
from fp8_distopt.runtime.dtensors import is_dtensor, local_tensor, placed_like
from fp8_distopt.runtime.tensors import writing_like
from fp8_distopt.runtime.torch_private import parameter_dict, set_dtensor_local, version_counter

_hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Export:
    """Makes one weight's entries, and notices a write to the last, which could only be lost."""

    def __init__(self, info: ParamInfo) -> None:
        self._info = info
        self._watcher: torch.Tensor | None = None  # has the entry's version counter, and not its memory
        self._versions = (0, 0)  # of the entry and of the weight, when they were last looked at
        self._last: weakref.ref[torch.Tensor] | None = None

    def of(self, weight: torch.Tensor, state: Mapping[str, Any]) -> torch.Tensor:
        """Collective. A tied weight's entries in `state` share memory, by which savers detect the tie."""
        last = None if self._last is None else self._last()
        is_current = last is not None and self._versions[1] == version_counter(self._info.model_param)
        if is_current and (earlier := next((e for e in state.values() if e is last), None)) is not None:
            return earlier.detach()
        with writing_like(None):  # an inference tensor has no version counter
            entry = weight.detach().to("cpu", copy=True)
            self._watcher = entry.detach()
            if is_dtensor(entry):
                set_dtensor_local(self._watcher, torch.empty(0))
            else:
                self._watcher.data = entry.new_empty(0)
        self._versions = version_counter(entry), version_counter(self._info.model_param)
        self._last = weakref.ref(entry)
        return entry

    def require_unchanged(self) -> None:
        """Raise if the entry was written, unless the weight was too, as by `load_state_dict`."""
        if (watcher := self._watcher) is None:
            return
        self._watcher = None
        entry, weight = self._versions
        if version_counter(watcher) != entry and version_counter(self._info.model_param) == weight:
            raise UsageError(
                f"The state_dict() entry of '{self._info.name}' was changed in place. Under shard_params it "
                "is a copy, so the weight did not follow. Call load_state_dict() after the change, or make "
                "the change on a clone."
            )


def hook_state_dicts(model: nn.Module, param_ids: Collection[int]) -> None:
    """Hook the modules that hold these parameters. An FP8 layer exports its weight by itself."""
    for module in model.modules():
        if module not in _hooked and any(
            id(param) in param_ids for param in module.parameters(recurse=False)
        ):
            module.register_state_dict_post_hook(gather_entries)
            _hooked.add(module)


def gather_entries(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """Collective. The state dict hook. Pickled models refer to it by name."""
    for key in (prefix + name for name in parameter_dict(module)):
        entry: Any = state.get(key)
        if isinstance(local := local_tensor(entry), ShardedParam) and not isinstance(entry, nn.Parameter):
            place = local.elements.place
            state[key] = placed_like(local.dense(), entry) if place is None else place.export(entry, state)
