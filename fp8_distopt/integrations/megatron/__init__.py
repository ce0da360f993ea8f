"""Drop-in replacements for megatron-core's `DistributedDataParallel` and `get_megatron_optimizer`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fp8_distopt.integrations.common.versions import require_megatron

if TYPE_CHECKING:
    from fp8_distopt.integrations.megatron.build import get_megatron_optimizer as get_megatron_optimizer
    from fp8_distopt.integrations.megatron.cpu import run_on_cpu as run_on_cpu
    from fp8_distopt.integrations.megatron.linear import convert_to_fp8 as convert_to_fp8
    from fp8_distopt.integrations.megatron.optimizer import MegatronOptimizer as MegatronOptimizer
    from fp8_distopt.integrations.megatron.patching import install as install
    from fp8_distopt.integrations.megatron.wrapper import DistributedDataParallel as DistributedDataParallel

# Loaded on first use, because importing Megatron takes many seconds.
_MODULES = {
    "DistributedDataParallel": "wrapper",
    "MegatronOptimizer": "optimizer",
    "convert_to_fp8": "linear",
    "get_megatron_optimizer": "build",
    "install": "patching",
    "run_on_cpu": "cpu",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_megatron()
    return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name))


def __dir__() -> list[str]:
    return __all__
