"""Safe loading of Transformer Engine's extra state, a pickle that its layers load without any check."""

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
from fp8_distopt.runtime.torch_private import rebuild_tensor

_TE = "transformer_engine"
_RECIPES = f"{_TE}.common.recipe"


def sanitize_state(model: nn.Module, key: str, state: Any) -> Any:
    """Return the saved `state` of a state dict key. A pickle is checked against an allowlist and rebuilt."""
    if not isinstance(state, torch.Tensor) or not state.numel() or not _is_te_state(model, key):
        return state
    try:
        value = _AllowlistUnpickler(io.BytesIO(host_bytes(state))).load()
    except Exception as error:
        raise CheckpointError(
            f"'{key}' cannot be loaded as plain data ({error}), and loading never runs code. If that error "
            "names a function in your own recipe, first pass it to torch.serialization.add_safe_globals()."
        ) from error
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _is_te_state(model: nn.Module, key: str) -> bool:
    if _TE not in sys.modules:
        return False
    try:
        owner = model.get_submodule(key.rpartition(".")[0])
    except AttributeError:  # a state dict hook renamed the key, so its layer is unknown
        return key.endswith("_extra_state")
    return any(kind.__module__.partition(".")[0] == _TE for kind in type(owner).__mro__)


def _load_storage(raw: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(raw), weights_only=True)
    except pickle.UnpicklingError:  # torch's message suggests disabling the check
        raise pickle.UnpicklingError("a tensor in it holds more than numbers") from None


class _AllowlistUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known: dict[tuple[str, str], Any] = {
            ("collections", "OrderedDict"): OrderedDict,
            ("torch._utils", "_rebuild_tensor_v2"): rebuild_tensor,
            ("torch.storage", "_load_from_bytes"): _load_storage,  # torch's version runs arbitrary code
        }
        for trusted in filter(callable, torch.serialization.get_safe_globals()):
            known[trusted.__module__, trusted.__qualname__] = trusted
        # Importing a newer megatron-core makes tensors pickle under this name.
        known["megatron.core.safe_globals", "safe_load_from_bytes"] = _load_storage
        for class_name, kind in vars(sys.modules[_RECIPES]).items():
            if isinstance(kind, type) and kind.__module__ == _RECIPES:
                known[_RECIPES, class_name] = kind
        if (module, name) not in known:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return known[module, name]
