"""The optimizer behind megatron-core's own interfaces."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8_distopt.integrations.megatron.build import get_megatron_optimizer
    from fp8_distopt.integrations.megatron.cpu import run_on_cpu
    from fp8_distopt.integrations.megatron.linear import convert_to_fp8
    from fp8_distopt.integrations.megatron.optimizer import MegatronOptimizer
    from fp8_distopt.integrations.megatron.switch import install
    from fp8_distopt.integrations.megatron.wrapper import DistributedDataParallel

# Loaded on first use, because importing Megatron takes many seconds.
_HOMES = {
    "DistributedDataParallel": "wrapper",
    "MegatronOptimizer": "optimizer",
    "convert_to_fp8": "linear",
    "get_megatron_optimizer": "build",
    "install": "switch",
    "run_on_cpu": "cpu",
}

__all__ = [
    "DistributedDataParallel",
    "MegatronOptimizer",
    "convert_to_fp8",
    "get_megatron_optimizer",
    "install",
    "run_on_cpu",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module(f"{__name__}.version").require_megatron()
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
