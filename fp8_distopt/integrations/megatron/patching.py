"""`install()`, which makes Megatron-LM and Megatron-Bridge build this package's wrapper and optimizer."""

from __future__ import annotations

import functools
import sys
from contextlib import ExitStack
from typing import Any

from megatron.core import optimizer as megatron_optimizer

from fp8_distopt.integrations.megatron.build import get_megatron_optimizer
from fp8_distopt.integrations.megatron.checkpoint.megatron_lm import gathering_saves
from fp8_distopt.integrations.megatron.wrapper import DistributedDataParallel, MegatronDDP
from fp8_distopt.precision import Precision, resolve_precision


def install(
    *,
    precision: str | Precision | None = None,
    shard_grads: bool = False,
    bucket_cap_mb: float | None = None,
    kernels: str = "auto",
) -> ExitStack:
    """Replace Megatron's `DistributedDataParallel` and `get_megatron_optimizer`, which gets the keywords.

    Call it before building the model. Neither framework has a registry, so the two names are rebound in the
    script and in every imported `megatron` module. A `with` block restores them on exit.
    """
    if precision is not None:
        resolve_precision(precision)

    @functools.wraps(get_megatron_optimizer)
    def build(*args: Any, **kwargs: Any) -> Any:
        _rebind(gathering_saves(), undo)  # not earlier, when Megatron-LM may not be imported yet
        return get_megatron_optimizer(
            *args,
            **kwargs,
            precision=precision,
            shard_grads=shard_grads,
            bucket_cap_mb=bucket_cap_mb,
            kernels=kernels,
        )

    replacements = {
        id(MegatronDDP): DistributedDataParallel,
        id(megatron_optimizer.get_megatron_optimizer): build,
    }
    undo = ExitStack()
    _rebind(replacements, undo)
    return undo


def _rebind(replacements: dict[int, Any], undo: ExitStack) -> None:
    for name, module in list(sys.modules.items()):
        if name == "__main__" or (name.startswith("megatron.") and name != MegatronDDP.__module__):
            for attribute, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in replacements:
                    setattr(module, attribute, replacements[id(value)])
                    undo.callback(setattr, module, attribute, value)
