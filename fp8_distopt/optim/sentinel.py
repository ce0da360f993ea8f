"""What `param.grad` holds while the gradient itself is in a bucket, and from the step until it is cleared."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.wrapper_tensor import WrapperTensor
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.loss_scale import LossScale
from fp8_distopt.runtime import devices

aten = torch.ops.aten


class Keeper(Protocol):
    loss_scale: LossScale

    def zero(self, index: int) -> None: ...

    def holds(self, index: int) -> bool:
        """False once a step has consumed the gradient."""


class GradSentinel(WrapperTensor):
    """Has no storage. It can be zeroed, or unscaled by a GradScaler; any other use is an error."""

    @staticmethod
    def __new__(cls: type, entry: Entry, keeper: Keeper, like: torch.Tensor | None = None) -> Any:
        like = entry.param if like is None else like
        return torch.Tensor._make_wrapper_subclass(cls, entry.form[1], dtype=like.dtype, device=like.device)

    def __init__(self, entry: Entry, keeper: Keeper, like: torch.Tensor | None = None) -> None:
        self.entry, self.keeper = entry, keeper

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        """A GradScaler refuses to unscale FP16 gradients, but no bucket holds them in FP16."""
        nominal = super().dtype
        return torch.float32 if nominal == torch.float16 else nominal

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if not isinstance(values, GradSentinel):
            raise UsageError(
                f"The gradient of '{self.entry.name}' is in a bucket. Assign to .grad, not .grad.data."
            )
        if values is not self:  # Module.to() has moved the parameter after its last step
            self.entry.param.grad = None

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the gradient of '{self.entry.name}', held by DistributedAdam>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, GradSentinel))
        entry, keeper = first.entry, first.keeper
        if func is aten.detach.default:
            return GradSentinel(entry, keeper)
        if func is aten._to_copy.default and not keeper.holds(entry.index):
            return GradSentinel(entry, keeper, like=func(entry.param.new_empty(0), **kwargs))
        if func is aten.zero_.default:
            devices.in_dispatch(first.device, lambda: keeper.zero(entry.index), ())
            return first
        if func is aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            grads, found_inf, inverse = args
            keeper.loss_scale.note_unscale(found_inf, inverse)
            if assigned := [grad for grad in grads if not isinstance(grad, GradSentinel)]:
                func(assigned, found_inf, inverse)
            return None
        raise UsageError(
            f"{func} was called on the .grad of '{entry.name}', but DistributedAdam keeps gradients in its "
            "buckets. To clip, pass max_grad_norm= to the optimizer; for the norm, read optimizer.grad_norm "
            "after step(); to see or change one gradient, use param.register_hook(). Do not wrap the model "
            "in DistributedDataParallel, or give its parameters to a second kind of optimizer."
        )
