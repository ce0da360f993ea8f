"""Megatron-LM's `save_checkpoint` with `--ckpt-format torch`.

It calls `state_dict()` only on the ranks that write. Without `--use-distributed-optimizer` it expects the
whole state from that call. The state is sharded all the same, so all ranks have to gather it first.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from fp8_distopt.integrations.megatron.checkpoint.checkpointer import Checkpointer


def gathering_saves() -> dict[int, Callable[..., Any]]:
    """Return a replacement for `save_checkpoint`, under the id of the original, if this run may need it."""
    checkpointing: Any = sys.modules.get("megatron.training.checkpointing")
    if checkpointing is None or hasattr(save := checkpointing.save_checkpoint, "gathers_state"):
        return {}

    @functools.wraps(save)
    def save_checkpoint(iteration: int, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        flags, checkpointer = checkpointing.get_args(), getattr(optimizer, "checkpointer", None)
        is_torch_format = (
            isinstance(checkpointer, Checkpointer)
            and (kwargs.get("ckpt_format") or flags.ckpt_format) == "torch"
            and not flags.no_save_optim
        )
        with optimizer.checkpointer.torch_format() if is_torch_format else nullcontext():
            return save(iteration, model, optimizer, *args, **kwargs)

    vars(save_checkpoint)["gathers_state"] = True
    return {id(save): save_checkpoint}
