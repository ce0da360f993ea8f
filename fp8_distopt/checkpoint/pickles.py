"""Transformer Engine's layers unpickle their extra state, so they get only a pickle that we have made."""

from __future__ import annotations

import io
import pickle
import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from fp8_distopt.errors import CheckpointError
from fp8_distopt.runtime.tensors import host_bytes

_LIBRARY = "transformer_engine"
_RECIPES = f"{_LIBRARY}.common.recipe"


def made_harmless(model: nn.Module, key: str, state: Any) -> Any:
    """`state` is what a checkpoint has for `key` of the model's state dict."""
    if not isinstance(state, torch.Tensor) or not state.numel() or not _unpickles(model, key):
        return state
    try:
        value = _DataUnpickler(io.BytesIO(host_bytes(state))).load()
    except Exception as error:
        raise CheckpointError(
            f"'{key}' cannot be loaded as plain data ({error}), and loading never runs code. If that names a "
            "function of your own recipe, pass it to torch.serialization.add_safe_globals() first."
        ) from error
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _unpickles(model: nn.Module, key: str) -> bool:
    if _LIBRARY not in sys.modules:
        return False
    try:
        owner = model.get_submodule(key.rpartition(".")[0])
    except AttributeError:  # a hook has renamed the key, so it may be any layer's
        return key.endswith("_extra_state")
    return any(kind.__module__.partition(".")[0] == _LIBRARY for kind in type(owner).__mro__)


def _storage_from(raw: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(raw), weights_only=True)
    except pickle.UnpicklingError:  # torch's text advises turning the check off
        raise pickle.UnpicklingError("a tensor in it holds more than numbers") from None


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known: dict[tuple[str, str], Any] = {
            ("collections", "OrderedDict"): OrderedDict,
            ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
            ("torch.storage", "_load_from_bytes"): _storage_from,  # torch's own would unpickle anything
        }
        for trusted in filter(callable, torch.serialization.get_safe_globals()):
            known[trusted.__module__, trusted.__qualname__] = trusted
        for own_name, kind in vars(sys.modules[_RECIPES]).items():
            if isinstance(kind, type) and kind.__module__ == _RECIPES:
                known[_RECIPES, own_name] = kind
        if (module, name) not in known:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return known[module, name]
