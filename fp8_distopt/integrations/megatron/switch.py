"""One call that makes Megatron-LM and Megatron-Bridge build this wrapper and this optimizer."""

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
    """Call it before the model is built. The keywords are those of `get_megatron_optimizer`.

    Neither framework has a registry, so this rebinds Megatron's two names: where later imports find them,
    and in the script and the `megatron` modules that have imported them already. As a `with` block it
    restores those at the end.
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
    """Megatron-LM would otherwise fail only at its first save."""
    args: Any = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    if getattr(args, "save", None) and not args.no_save_optim and args.ckpt_format != "torch_dist":
        raise ConfigError(f"--ckpt-format {args.ckpt_format} is not supported. Use torch_dist.")
