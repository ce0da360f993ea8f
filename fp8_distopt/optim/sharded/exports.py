"""A sharded weight's entry in the model's `state_dict()`: a whole copy, in host memory.

It is gathered at once, so that one rank can then save it alone. The device could not hold all of them.
"""

import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8_distopt.errors import UsageError
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.sharded.param import ShardedParam
from fp8_distopt.runtime.dtensors import is_dtensor, local_tensor, placed_like
from fp8_distopt.runtime.tensors import writing_like
from fp8_distopt.runtime.torch_private import parameter_dict, set_dtensor_local, version_counter

_hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _Entry(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    watcher: torch.Tensor  # has the tensor's version counter, and not its memory
    version: int  # when it was made
    weight_version: int


class Export:
    """Makes one weight's entries, and notices a write to one of them, which could only be lost."""

    def __init__(self, info: ParamInfo) -> None:
        self._info = info
        self._entries: list[_Entry] = []  # since the last check

    def of(self, weight: torch.Tensor, state: Mapping[str, Any]) -> torch.Tensor:
        """Collective. A tied weight's entries in `state` share memory, by which savers detect the tie."""
        self._entries = self._current_entries()
        last = self._entries[-1].tensor() if self._entries else None
        if last is not None and any(value is last for value in state.values()):
            return last.detach()
        with writing_like(None):  # an inference tensor has no version counter
            entry = weight.detach().to("cpu", copy=True)
            watcher = entry.detach()
            if is_dtensor(entry):
                set_dtensor_local(watcher, torch.empty(0))
            else:
                watcher.data = entry.new_empty(0)
        versions = version_counter(entry), version_counter(self._info.model_param)
        self._entries.append(_Entry(weakref.ref(entry), watcher, *versions))
        return entry

    def require_unchanged(self) -> None:
        """Raise if an entry was written, unless the weight was too, as by `load_state_dict`."""
        entries, self._entries = self._current_entries(), []
        if any(version_counter(entry.watcher) != entry.version for entry in entries):
            raise UsageError(
                f"The state_dict() entry of '{self._info.name}' was changed in place. Under shard_params it "
                "is a copy, so the weight did not follow. Call load_state_dict() after the change, or make "
                "the change on a clone."
            )

    def _current_entries(self) -> list[_Entry]:
        return [e for e in self._entries if e.weight_version == version_counter(self._info.model_param)]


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
