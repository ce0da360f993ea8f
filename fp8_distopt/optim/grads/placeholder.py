"""What `param.grad` is while the real gradient is in a bucket, and from the step until it is cleared.

It is a tensor without storage, which turns each operation into the cheapest call of `GradAccess` that gives
the same result. With it there, `model.zero_grad()` can also discard a backward.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol, cast

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.fp8.wrapper_tensor import WrapperTensor
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.grads.access import GradAccess
from fp8_distopt.optim.grads.readable import ReadableWrapper
from fp8_distopt.optim.grads.step_state import StepState
from fp8_distopt.runtime import devices, torch_private
from fp8_distopt.runtime.dtensors import is_dtensor, local_tensor, placed_like, whole_tensor
from fp8_distopt.runtime.tensors import in_memory_order, is_dense, is_plain

aten = torch.ops.aten
_UNSHARED = 2  # the references to a value that has one holder: that one's, and getrefcount's own
_SCALINGS = {aten.mul_.Tensor: False, aten.mul_.Scalar: False, aten.div_.Tensor: True, aten.div_.Scalar: True}
_UNTAGGED_POINTWISE = (aten.copy_, aten.fill_, aten.masked_fill_)
# The foreach operators whose arguments are those of the operator for one tensor.
_FOREACH = {
    f"_foreach_{name}": getattr(aten, name)
    for name in ("zero_", "mul_", "div_", "add_", "sub_", "copy_", "clamp_min_", "clamp_max_")
} | {"_foreach_norm": aten.linalg_vector_norm}


class GradOwner(Protocol):
    """What a placeholder needs of `GradHooks`."""

    step: StepState
    access: GradAccess

    def zero(self, index: int) -> None: ...

    def add_from_stage(self, index: int, grad: torch.Tensor) -> bool: ...

    def is_current(self, placeholder: GradPlaceholder) -> bool: ...


class GradPlaceholder(ReadableWrapper):
    """A parameter's gradient or, with a `base`, the view of it that has the layout of `like`."""

    @staticmethod
    def __new__(
        cls: type,
        info: ParamInfo,
        owner: GradOwner,
        base: GradPlaceholder | None = None,
        like: torch.Tensor | None = None,
    ) -> Any:
        dtype, shape, device = info.signature
        layout: dict[str, Any] = {"strides": info.strides, "dtype": dtype, "device": device}
        if like is not None:
            shape = tuple(like.shape)
            layout |= {"strides": like.stride(), "storage_offset": like.storage_offset(), "dtype": like.dtype}
            layout["device"] = device if like.is_meta else like.device
        with torch.inference_mode(False):  # autograd gives a view the version counter of its base
            return torch_private.make_wrapper_tensor(cls, shape, **layout)

    def __init__(
        self,
        info: ParamInfo,
        owner: GradOwner,
        base: GradPlaceholder | None = None,
        like: torch.Tensor | None = None,
    ) -> None:
        self.info, self.owner, self.base = info, owner, base

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        """A GradScaler refuses to unscale FP16 gradients, but no bucket holds them in FP16."""
        nominal = super().dtype
        is_refused = nominal == torch.float16 and sys._getframe(1).f_code.co_name == "_unscale_grads_"
        return torch.float32 if is_refused else nominal

    @property
    def data(self) -> torch.Tensor:
        return self.detach() if self.requires_grad else self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if _has_moved(self.info):  # by Module.to(), after its last step
            self.info.model_param.grad = None
        elif values is not self:
            if values.shape != self.shape:
                raise UsageError(
                    f"The gradient of '{self.info.name}' has shape {tuple(self.shape)}, and cannot become "
                    f"{tuple(values.shape)}. Assign a tensor of its own shape."
                )
            self.detach().copy_(values.detach())

    @property
    def is_whole(self) -> bool:
        """Whether it shows each element of the gradient once."""
        if self.base is None:
            return True
        return self.numel() == self.base.numel() and self.dtype == self.base.dtype and is_dense(self)

    @property
    def is_alias(self) -> bool:
        """Whether it shows the gradient just as `param.grad` does."""
        base = self.base
        return base is None or (self.is_whole and (self.shape, self.stride()) == (base.shape, base.stride()))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if not self.owner.is_current(self):
            return f"<an earlier gradient of '{self.info.name}', which the optimizer has discarded>"
        return super().__repr__()

    @classmethod
    @torch_private.disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], cls) else _placeholders((args, kwargs))[0]
        run = partial(_handler(func), func, args, kwargs)
        # The engine's operations then reach a dispatch mode just as they do from step().
        with torch.overrides.enable_reentrant_dispatch(), torch.no_grad():
            return devices.in_dispatch(first.device, run, (args, kwargs))


def shown_placeholder(info: ParamInfo, owner: GradOwner) -> torch.Tensor:
    """Make what goes into `.grad`. That of a DTensor is a DTensor, with a placeholder as its local tensor."""
    with torch.inference_mode(False):
        return placed_like(GradPlaceholder(info, owner), info.model_param)


def is_shared(shown: dict[int, torch.Tensor], index: int) -> bool:
    """Whether the program holds a result of `shown_placeholder`, or a view of it, besides this dict."""
    if sys.getrefcount(shown[index]) > _UNSHARED or shown[index].requires_grad:
        return True
    return is_dtensor(shown[index]) and sys.getrefcount(local_tensor(shown[index])) > _UNSHARED


@cache
def _handler(func: Any) -> Callable[[Any, Any, dict[str, Any]], Any]:
    name = func.overloadpacket.__name__
    named = {
        aten.linalg_vector_norm.default: _norm,
        aten.zero_.default: _zero,
        aten.add_.Tensor: _add,
        torch_private.TO_COPY_OP: _convert,
        torch_private.AMP_UNSCALE_OP: _unscale,
    }
    if func in named:
        return named[func]
    if func in _SCALINGS:
        return _scale
    if name in _FOREACH:
        return _for_each
    if torch.Tag.inplace_view in func.tags:
        return _reshape_in_place
    if torch_private.has_kernel(func.name(), "CompositeImplicitAutograd"):  # only under inference_mode
        return lambda func, args, kwargs: func.decompose(*args, **kwargs)
    if func.is_view:
        return _view
    if name.endswith("_like") or name.startswith("new_") or func is aten.is_same_size.default:
        return _without_values
    is_pointwise = torch.Tag.pointwise in func.tags or func.overloadpacket in _UNTAGGED_POINTWISE
    writes_first = [position for position, _ in torch_private.mutated_arguments(func)] == [0]
    return _pointwise if is_pointwise and writes_first else _on_whole_gradients


def _norm(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    defaults: tuple[Any, ...] = (None, 2, None, False)
    grad, order, dims, keep_dims = args + defaults[len(args) :]
    dtype = kwargs.get("dtype") or grad.dtype
    is_total = grad.is_whole and not dims and not keep_dims and dtype.is_floating_point
    norm = _access(grad).norm(grad.info.index, order, dtype) if is_total else None
    return _on_whole_gradients(func, args, kwargs) if norm is None else norm


def _zero(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not (grad := args[0]).is_whole:
        return _on_whole_gradients(func, args, kwargs)
    if grad.owner.is_current(grad):
        grad.owner.zero(grad.info.index)
    return grad


def _add(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    grad, term = args
    if isinstance(grad, GradPlaceholder) and grad.is_alias and grad.owner.is_current(grad):
        is_gradient = isinstance(term, torch.Tensor) and _is_ordinary(term) and kwargs.get("alpha", 1) == 1
        if is_gradient and grad.owner.add_from_stage(grad.info.index, term):
            return grad
    return _pointwise(func, args, kwargs)


def _scale(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    grad, factor = args = args[0], whole_tensor(args[1])  # a clip factor may be a DTensor
    if isinstance(factor, torch.Tensor):
        is_number = _is_ordinary(factor) and factor.numel() == 1 and factor.dim() <= grad.dim()
        is_number = is_number and not factor.is_complex()
    else:
        is_number = not isinstance(factor, complex)
    is_scaling = is_number and isinstance(grad, GradPlaceholder) and grad.is_whole
    if is_scaling and _access(grad).scale(grad.info.index, factor, _SCALINGS[func]):
        return grad
    return _pointwise(func, args, kwargs)


def _pointwise(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    grad, *rest = args
    operands = torch_private.tree_map_only(Fp8Weight, Fp8Weight.dequantize, (rest, kwargs))
    tensors = [leaf for leaf in torch_private.tree_leaves(operands) if isinstance(leaf, torch.Tensor)]
    if not isinstance(grad, GradPlaceholder) or not grad.is_alias or not all(map(_is_ordinary, tensors)):
        return _on_whole_gradients(func, args, kwargs)

    def change(values: torch.Tensor, elements: slice) -> None:
        def own_part(operand: torch.Tensor) -> torch.Tensor:
            if not operand.dim():
                return operand
            if (operand.shape, operand.stride()) != (grad.shape, grad.stride()):
                operand = grad.info.view(operand.new_empty(grad.numel())).copy_(operand)
            return in_memory_order(operand)[elements]

        own_args, own_kwargs = torch_private.tree_map_only(torch.Tensor, own_part, operands)
        func(values, *own_args, **own_kwargs)

    if _access(grad).edit(grad.info.index, func.name(), change):
        return grad
    return _on_whole_gradients(func, args, kwargs)


def _on_whole_gradients(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run any operator on gathered copies, and write back those that it changes."""
    wholes: dict[int, torch.Tensor] = {}
    shown: dict[int, tuple[torch.Tensor, GradPlaceholder]] = {}

    def gathered(grad: GradPlaceholder) -> torch.Tensor:
        if (key := id(grad.info)) not in wholes:
            wholes[key] = _access(grad).read(grad.info.index).to(grad.info.signature[0])
        values = _as_view(wholes[key], grad)
        shown[id(values)] = (values, grad)
        return values

    plain_args, plain_kwargs = torch_private.tree_map_only(GradPlaceholder, gathered, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    written = [
        args[position] if position < len(args) else kwargs.get(name)
        for position, name in torch_private.mutated_arguments(func)
    ]
    if func.namespace == "c10d":  # their schemas do not say what they write
        written = list(args)
        for leaf in torch_private.tree_leaves(result):
            if isinstance(leaf, torch.ScriptObject):
                cast(Any, leaf).wait()
    for grad in {id(grad.info): grad for grad in _placeholders(written)}.values():
        grad.owner.access.write(grad.info.index, wholes[id(grad.info)])
    if not written or func.namespace == "c10d":
        return result
    return torch_private.tree_map_only(torch.Tensor, lambda t: shown.get(id(t), (t, t))[1], result)


def _convert(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    grad = args[0]
    if _has_moved(grad.info):  # Module.to() is converting .grad after the parameter, and one rank may do so
        if grad.owner.access.holds(grad.info.index):
            grad.info.require_unchanged()
        return GradPlaceholder(grad.info, grad.owner, grad, func(_empty_like(grad, grad.device), **kwargs))
    if grad.dtype != grad.info.signature[0] or not grad.is_alias:
        return _on_whole_gradients(func, args, kwargs)
    values = _access(grad).read(grad.info.index)  # not rounded to the parameter's dtype on the way
    return func(values, **kwargs | {"dtype": kwargs.get("dtype") or grad.dtype})


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    grad = args[0]
    view_of = partial(GradPlaceholder, grad.info, grad.owner, grad if grad.base is None else grad.base)
    if func is aten.detach.default:
        return view_of(grad)
    whole = torch.empty(grad.info.param.numel(), dtype=grad.info.signature[0], device="meta")
    views = func(_as_view(grad.info.view(whole), grad), *args[1:], **kwargs)
    if any(view.is_neg() or view.is_conj() for view in torch_private.tree_leaves(views)):
        return _on_whole_gradients(func, args, kwargs)
    return torch_private.tree_map_only(torch.Tensor, view_of, views)


def _without_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = torch_private.tree_map_only(
        GradPlaceholder, lambda grad: _empty_like(grad, grad.device), (args, kwargs)
    )
    return func(*args, **kwargs)


def _for_each(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    op = _FOREACH[func.overloadpacket.__name__]
    columns = [arg if isinstance(arg, list | tuple) else [arg] * len(args[0]) for arg in args]
    if op is aten.linalg_vector_norm:
        return [op(*row[:2], dtype=row[2] if len(row) > 2 else None) for row in zip(*columns, strict=True)]
    for row in zip(*columns, strict=True):
        op(*row, **kwargs)
    return None


def _unscale(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    grads, found_inf, inverse = args
    _placeholders(grads)[0].owner.step.record_unscale(found_inf, inverse)
    if assigned := [grad for grad in grads if not isinstance(grad, GradPlaceholder)]:
        func(assigned, found_inf, inverse)


def _reshape_in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is aten.detach_.default:
        return args[0]
    raise UsageError(
        f"{func} would change the shape or the memory of the gradient of "
        f"'{_placeholders((args, kwargs))[0].info.name}', which the optimizer holds. Call it on a clone."
    )


def _access(grad: GradPlaceholder) -> GradAccess:
    if not grad.owner.is_current(grad):
        raise UsageError(
            f"This is an earlier gradient of '{grad.info.name}', which has since been cleared or replaced. "
            "To keep a gradient's values, keep param.grad.clone()."
        )
    return grad.owner.access


def _as_view(whole: torch.Tensor, grad: GradPlaceholder) -> torch.Tensor:
    if grad.is_alias:
        return whole
    flat = in_memory_order(whole).view(grad.dtype)
    return flat.as_strided(grad.shape, grad.stride(), grad.storage_offset())


def _empty_like(grad: GradPlaceholder, device: torch.device) -> torch.Tensor:
    if is_dense(grad) and not grad.is_contiguous():
        return torch.empty_strided(grad.shape, grad.stride(), dtype=grad.dtype, device=device)
    return torch.empty(grad.shape, dtype=grad.dtype, device=device)


def _placeholders(tree: Any) -> list[GradPlaceholder]:
    return [leaf for leaf in torch_private.tree_leaves(tree) if isinstance(leaf, GradPlaceholder)]


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not isinstance(tensor, WrapperTensor)


def _has_moved(info: ParamInfo) -> bool:
    return (info.param.dtype, info.param.device) != (info.signature[0], info.signature[2])
