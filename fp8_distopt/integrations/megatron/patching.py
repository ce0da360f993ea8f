"""`install()`, which makes Megatron-LM and Megatron-Bridge build this package's wrapper and optimizer."""

from __future__ import annotations

import functools
import sys
from contextlib import ExitStack
from typing import Any

from megatron.core import optimizer as megatron_optimizer

from fp8_distopt.errors import ConfigError
from fp8_distopt.integrations.megatron.build import get_megatron_optimizer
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
        _require_distributed_checkpoints()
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
    for name, module in list(sys.modules.items()):
        if name == "__main__" or (name.startswith("megatron.") and name != MegatronDDP.__module__):
            for attribute, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in replacements:
                    setattr(module, attribute, replacements[id(value)])
                    undo.callback(setattr, module, attribute, value)
    return undo


def _require_distributed_checkpoints() -> None:
    """Reject other checkpoint formats now, and not at Megatron-LM's first save."""
    args: Any = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    if getattr(args, "save", None) and not args.no_save_optim and args.ckpt_format != "torch_dist":
        raise ConfigError(f"--ckpt-format {args.ckpt_format} is not supported. Use torch_dist.")
