"""Loads a state dict into sharded FP8 weights without the copies of the masters that could undo the load."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fp8_distopt.fp8.edit import Edit
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim.sharded.param import is_sharded


@contextmanager
def final_loads(models: Iterable[nn.Module]) -> Iterator[None]:
    """Loads in the block will not be undone, so they need not keep the record that other edits keep."""
    with ExitStack() as stack:
        for module in (module for model in models for module in model.modules()):
            if _sharded_fp8_weights(module):
                stack.callback(module.register_load_state_dict_post_hook(_drop_records).remove)
        yield


def _sharded_fp8_weights(module: nn.Module) -> list[Fp8Weight]:
    return [p for p in module.parameters(recurse=False) if isinstance(p, Fp8Weight) and is_sharded(p)]


def _drop_records(module: nn.Module, _incompatible_keys: Any) -> None:
    """Collective. A record stays if the codes differ from what was loaded, since reads must see that."""
    for weight in _sharded_fp8_weights(module):
        fp8 = weight.fp8
        if fp8.in_training and (edit := fp8.edit) is not None:
            loaded = fp8.read(weight.dtype)
            fp8.edit = Edit(None, rounded=True, step=edit.step)
            if not torch.equal(loaded, fp8.read(weight.dtype)):
                fp8.edit = edit
