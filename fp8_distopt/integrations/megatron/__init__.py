"""The optimizer behind megatron-core's own interfaces."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8_distopt.integrations.megatron.cpu import run_on_cpu

# Loaded on first use, because importing Megatron takes many seconds.
_HOMES = {
    "run_on_cpu": "cpu",
}

__all__ = ["run_on_cpu"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module(f"{__name__}.version").require_megatron()
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
