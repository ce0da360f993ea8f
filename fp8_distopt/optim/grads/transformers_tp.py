"""Runs the hook by which transformers sums a plain parameter's gradient over the tensor ranks.

Its "replicated_with_grad_allreduce" style, as on Qwen3's `q_norm`, all-reduces `param.grad` in a
post-accumulate hook. Our gradients never reach `param.grad`, so the hook gets each on its way to the bucket.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from fp8_distopt.runtime import torch_private


@dataclass
class _Suspended:
    """Takes the hook's place, and does nothing when autograd calls it."""

    hook: Callable[[Any], None]

    def __call__(self, _param: torch.Tensor) -> None:
        pass


def sum_over_tensor_ranks(param: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor | None:
    """Return the gradient as the hook leaves it, if there is one. The first forward adds that hook."""
    hooks = torch_private.grad_hook_dicts(param)[1] or {}
    for key, hook in list(hooks.items()):
        if getattr(hook, "__name__", "") == "_all_reduce_grad" and hook.__module__.startswith(
            "transformers."
        ):
            hook = hooks[key] = _Suspended(hook)
        if isinstance(hook, _Suspended) and grad is not None:
            grad = grad.detach().clone(memory_format=torch.contiguous_format)
            hook.hook(SimpleNamespace(grad=grad))
    return grad


def restore_hooks(param: torch.Tensor) -> None:
    hooks = torch_private.grad_hook_dicts(param)[1] or {}
    hooks.update({key: hook.hook for key, hook in hooks.items() if isinstance(hook, _Suspended)})
