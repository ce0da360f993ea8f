"""What `param.grad` is while the real gradient is in a bucket, and from the step until it is cleared.

With a placeholder there, `model.zero_grad()` can discard a backward, and a call of `clip_grad_norm_` is an
error instead of a silent no-op.
"""

from typing import Any, Protocol

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.wrapper_tensor import WrapperTensor
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.grads.step_state import StepState
from fp8_distopt.runtime import devices, torch_private

aten = torch.ops.aten


class GradOwner(Protocol):
    """What a placeholder needs of `GradHooks`."""

    step: StepState

    def zero(self, index: int) -> None: ...

    def holds(self, index: int) -> bool: ...


class GradPlaceholder(WrapperTensor):
    """A tensor without storage. It can be zeroed, or unscaled by a GradScaler; any other use is an error."""

    @staticmethod
    def __new__(cls: type, info: ParamInfo, owner: GradOwner, like: torch.Tensor | None = None) -> Any:
        like = info.param if like is None else like
        return torch_private.make_wrapper_tensor(cls, info.signature[1], dtype=like.dtype, device=like.device)

    def __init__(self, info: ParamInfo, owner: GradOwner, like: torch.Tensor | None = None) -> None:
        self.info, self.owner = info, owner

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
        if not isinstance(values, GradPlaceholder):
            raise UsageError(
                f"The gradient of '{self.info.name}' is in a bucket. Assign to .grad, not .grad.data."
            )
        if values is not self:  # Module.to() has moved the parameter after its last step
            self.info.param.grad = None

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the gradient of '{self.info.name}', held by DistributedAdam>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = next(x for x in torch_private.tree_leaves((args, kwargs)) if isinstance(x, GradPlaceholder))
        info, owner = first.info, first.owner
        if func is aten.detach.default:
            return GradPlaceholder(info, owner)
        if func is torch_private.TO_COPY_OP and not owner.holds(info.index):
            return GradPlaceholder(info, owner, like=func(info.param.new_empty(0), **kwargs))
        if func is aten.zero_.default:
            devices.in_dispatch(first.device, lambda: owner.zero(info.index), ())
            return first
        if func is torch_private.FOREACH_ZERO_OP:
            for tensor in args[0]:
                tensor.zero_()
            return None
        if func is torch_private.AMP_UNSCALE_OP:
            grads, found_inf, inverse = args
            owner.step.record_unscale(found_inf, inverse)
            if assigned := [grad for grad in grads if not isinstance(grad, GradPlaceholder)]:
                func(assigned, found_inf, inverse)
            return None
        raise UsageError(
            f"{func} was called on the .grad of '{info.name}', but DistributedAdam keeps gradients in its "
            "buckets. To clip, pass max_grad_norm= to the optimizer; for the norm, read optimizer.grad_norm "
            "after step(); to see or change one gradient, use param.register_hook(). Do not wrap the model "
            "in DistributedDataParallel, or give its parameters to a second kind of optimizer."
        )
