"""What `param.grad` holds while the gradient itself is in a bucket."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.hollow import Hollow

aten = torch.ops.aten


class GradSentinel(Hollow):
    """Has no storage. Zeroing it discards the gradient; any other use is an error, not a silent no-op."""

    @staticmethod
    def __new__(cls: type, like: torch.Tensor, label: str, discard: Callable[[], None]) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    def __init__(self, like: torch.Tensor, label: str, discard: Callable[[], None]) -> None:
        self.label = label
        self.discard = discard

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values is not self:  # Module.to() assigns it to itself
            raise UsageError(
                f"The gradient of '{self.label}' is in a bucket. Assign to .grad, not .grad.data."
            )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the gradient of '{self.label}', held by DistributedAdam>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaves = tree_leaves((args, kwargs))
        first = next(leaf for leaf in leaves if isinstance(leaf, GradSentinel))
        if func is aten.detach.default:
            return GradSentinel(first, first.label, first.discard)
        if func is aten.zero_.default:
            first.discard()
            return first
        if func is aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        raise UsageError(
            f"{func} was called on the .grad of '{first.label}', but DistributedAdam keeps gradients in its "
            "buckets. To clip, pass max_grad_norm= to the optimizer; for the norm, read optimizer.grad_norm "
            "after step(); to see or change one gradient, use param.register_hook(). Do not wrap the model "
            "in DistributedDataParallel, or give its parameters to a second kind of optimizer."
        )
