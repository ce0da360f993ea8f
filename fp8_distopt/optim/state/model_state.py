"""Keeps the buckets out of `model.state_dict()`.

A parameter is a view of its bucket. As such it would drag the whole bucket into `torch.save`, and safetensors
would refuse it. So each saved weight gets a storage of its own over the same memory.
"""

import weakref
from collections.abc import Container
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fp8_distopt.runtime import devices
from fp8_distopt.runtime.tensors import is_dense, is_plain
from fp8_distopt.runtime.torch_private import parameter_dict, storage_id

# Tied weights share one narrowed storage, so that they are saved once.
_narrowed: weakref.WeakValueDictionary[tuple[int, int, int], torch.UntypedStorage] = (
    weakref.WeakValueDictionary()
)


def hook_state_dicts(model: nn.Module | None, param_ids: Container[int]) -> list[RemovableHandle]:
    """Add `narrow_storages` to the modules that hold any of these parameters."""
    return [
        module.register_state_dict_post_hook(narrow_storages)
        for module in (model.modules() if model is not None else ())
        if isinstance(own := parameter_dict(module), dict) and any(id(p) in param_ids for p in own.values())
    ]


def narrow_storages(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name in parameter_dict(module):
        saved = state.get(prefix + name)
        if type(saved) is not torch.Tensor or not is_plain(saved) or not devices.has_pointers(saved.device):
            continue
        bucket, start = saved.untyped_storage(), int(saved.storage_offset()) * saved.itemsize
        if saved.nbytes < bucket.nbytes() and is_dense(saved):
            key = (storage_id(bucket), start, saved.nbytes)
            own = _narrowed.setdefault(key, bucket[start : start + saved.nbytes])
            state[prefix + name] = saved.new_empty(0).set_(own, 0, saved.shape, saved.stride())
