"""`ShardedParam`: a parameter that is not in FP8, and whose values are gathered when an operator reads them.

Its views are of the same class, and autograd saves those. So backward gathers as forward does, and no tensor
that the program or autograd holds points into the pool.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import nn

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.operators import (
    blank_like,
    geometry,
    is_batch,
    mutated_tensors,
    needs_no_values,
    run_singly,
)
from fp8_distopt.fp8.weight import is_sharded_fp8
from fp8_distopt.fp8.wrapper_tensor import WrapperTensor
from fp8_distopt.runtime import torch_private
from fp8_distopt.runtime.tensors import in_memory_order, is_dense, writing_like
from fp8_distopt.runtime.torch_private import tree_leaves, tree_map_only

aten = torch.ops.aten
_behind_pointers: deque[torch.Tensor] = deque(maxlen=16)  # enough for the arguments of one kernel


class Place(Protocol):
    """A weight's part of a sharded bucket."""

    casts: weakref.WeakSet[Values]  # copies in another dtype that have no memory yet

    @property
    def bucket(self) -> object: ...

    def gathered(self) -> torch.Tensor:
        """Collective. Return its flat elements, which are valid until another bucket is gathered."""

    def before_write(self) -> None:
        """Collective. Wait for the other ranks to make the same write."""

    def written(self) -> None:
        """Copy this rank's part of `gathered()` to the shard."""

    def export(self, weight: torch.Tensor, state: Mapping[str, Any]) -> torch.Tensor:
        """Collective. Return a copy for a state dict."""


class Values:
    """The elements that a `ShardedParam` and its views share: those at a `place`, or else `private` ones."""

    def __init__(self, dtype: torch.dtype, place: Place | None, private: torch.Tensor | None = None) -> None:
        self.dtype, self.place, self.private = dtype, place, private

    def read(self) -> torch.Tensor:
        """Collective. Return the flat elements, perhaps in the pool."""
        if self.place is not None:
            return self.place.gathered().to(self.dtype)
        assert self.private is not None
        return self.private

    def leave_bucket(self) -> None:
        """Collective. Keep the present values, whatever becomes of the weight."""
        if self.place is not None:
            with writing_like(None):
                self.private = self.read().clone()
            self.place.casts.discard(self)
            self.place = None

    def before_write(self) -> None:
        """Collective."""
        if self.place is not None and self in self.place.casts:
            self.leave_bucket()
        if self.place is not None:
            for cast in list(self.place.casts):
                cast.leave_bucket()
            self.place.before_write()


class ShardedParam(WrapperTensor):
    """Every operator on its values is collective. Its shape, strides and dtype are those of the weight."""

    elements: Values

    @staticmethod
    def __new__(cls: type, elements: Values, like: torch.Tensor, device: torch.device) -> Any:
        tensor = torch_private.make_wrapper_tensor(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=device,
        )
        tensor.elements = elements
        return tensor

    def over(self, flat: torch.Tensor) -> torch.Tensor:
        """Return the view of the flat elements that this tensor stands for."""
        flat = flat.view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.storage_offset())

    def dense(self) -> torch.Tensor:
        """Collective. Return a plain copy, detached from autograd."""
        return self.over(self.elements.read()).clone()

    @property
    def data(self) -> torch.Tensor:
        with torch.inference_mode(self.is_inference()):
            return ShardedParam(self.elements, self, self.device)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """As in torch, earlier aliases keep the earlier values. The next step moves the new ones in."""
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise UsageError(
                f"A sharded weight cannot become {values.dtype} {tuple(values.shape)} on {values.device}. "
                "Change the model before building the optimizer, or change a copy.deepcopy() of it."
            )
        if isinstance(values, ShardedParam) and geometry(values) == geometry(self):
            self.elements = values.elements
            return
        with writing_like(None):
            values = values.detach()
            if type(values) is not torch.Tensor or values.stride() != self.stride() or not is_dense(values):
                values = torch.empty_like(self).copy_(values)
            if self.storage_offset() or not is_dense(self):
                raise UsageError("A slice of a sharded weight cannot get new .data. Write with copy_().")
            self.elements = Values(self.dtype, None, in_memory_order(values))

    def data_ptr(self) -> int:
        """Collective. Return the address of a copy, for a Triton kernel to read right away."""
        _behind_pointers.append(flat := self.elements.read().clone())
        return self.over(flat).data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dense().numpy(force=force)
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    def tolist(self) -> Any:
        return self.dense().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedParam(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return format(self.dense(), format_spec) if self.dim() == 0 else super().__format__(format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(self.dense(), self.requires_grad)
        return self.dense().requires_grad_(self.requires_grad)

    @classmethod
    @torch_private.disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.detach_.default:
            return args[0]
        # Collectives write to tensors without declaring it.
        if func.namespace == "c10d" or torch.Tag.inplace_view in func.tags:
            raise UsageError(
                f"{func} cannot work on a sharded weight. Run it on weight.clone(), and write a result back "
                "with weight.copy_(). A model under shard_params needs no DDP wrapper."
            )
        if func.is_view:
            # Under inference_mode, ops that may or may not alias (`to`, `reshape`) are not decomposed.
            result = func.decompose(*args, **kwargs)
            return _view(func, args, kwargs) if result is NotImplemented else result
        if needs_no_values(func):
            return func(blank_like(args[0]), *args[1:], **kwargs)
        if func is torch_private.TO_COPY_OP and _is_autocast(args[0], kwargs):
            return _lazy_cast(args[0], kwargs["dtype"])
        if is_batch(func, args, kwargs):
            return run_singly(func, args, kwargs)
        return _run(func, args, kwargs)


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether reading it is collective."""
    return is_sharded_fp8(tensor) or (isinstance(tensor, ShardedParam) and tensor.elements.place is not None)


def _on_meta(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    layout = torch.empty(0, dtype=dtype, device="meta")
    return layout.set_(layout.untyped_storage(), int(like.storage_offset()), like.shape, like.stride())


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base: ShardedParam = args[0]
    if func in torch_private.SIGN_FLIPPING_VIEWS:  # a shape and strides cannot express them
        with writing_like(base):
            return func(base.dense())
    geometries = base
    if func is not aten.detach.default and func is not aten.alias.default:
        geometries = func(_on_meta(base, base.dtype), *args[1:], **kwargs)
    with torch.inference_mode(base.is_inference()):  # a view shares its base's version counter
        return tree_map_only(
            torch.Tensor, lambda like: ShardedParam(base.elements, like, base.device), geometries
        )


def _is_autocast(weight: ShardedParam, kwargs: dict[str, Any]) -> bool:
    """Whether this copy may be autocast's, which its cache and autograd would keep for every weight."""
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    place, dtype = weight.elements.place, torch.get_autocast_dtype(weight.device.type)
    is_plain_view = place is not None and weight.elements not in place.casts and is_dense(weight)
    return (
        depth > 0 and kwargs == {"dtype": dtype} and is_plain_view and weight.dtype == weight.elements.dtype
    )


def _lazy_cast(weight: ShardedParam, dtype: torch.dtype) -> ShardedParam:
    """Return a copy that holds no memory until the weight is about to change."""
    place = weight.elements.place
    assert place is not None
    place.casts.add(elements := Values(dtype, place))
    return ShardedParam(elements, _on_meta(weight, dtype), weight.device)


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator on plain tensors.

    Gathering one bucket may evict another. So only the largest operand's bucket is used in the pool, and the
    other operands are copied first.
    """
    wrappers = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, WrapperTensor)]
    operands = sorted((w for w in wrappers if isinstance(w, ShardedParam)), key=torch.Tensor.numel)
    written = {t.elements for t in mutated_tensors(func, args, kwargs) if isinstance(t, ShardedParam)}
    for elements in written:
        elements.before_write()
    last = operands[-1].elements.place if len(operands) == len(wrappers) else None
    copied = {
        elements: elements.read().clone()
        for elements in dict.fromkeys(operand.elements for operand in operands)
        if elements.place is not None and (last is None or elements.place.bucket is not last.bucket)
    }
    flats = copied | {w.elements: w.elements.read() for w in operands if w.elements not in copied}
    originals: dict[int, tuple[torch.Tensor, ShardedParam]] = {}

    def plain(operand: ShardedParam) -> torch.Tensor:
        dense = operand.over(flats[operand.elements])
        if operand.elements in written:
            originals[id(dense)] = dense, operand
        return dense

    plain_args, plain_kwargs = tree_map_only(ShardedParam, plain, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if any(dense.shape != operand.shape for dense, operand in originals.values()):
        raise UsageError(f"{func} would resize a sharded weight. Pass an out= of the result's shape.")
    storages = {torch_private.storage_id(flat.untyped_storage()) for flat in flats.values()}

    def outside_pool(out: torch.Tensor) -> torch.Tensor:
        if id(out) in originals:
            return originals[id(out)][1]
        if type(out) is not torch.Tensor:
            return out
        is_opaque = out.layout != torch.strided  # a sparse tensor keeps the values that it is built from
        may_alias = is_opaque or torch_private.storage_id(out.untyped_storage()) in storages
        return out.clone() if may_alias else out

    result = tree_map_only(torch.Tensor, outside_pool, result)
    for elements in reversed(flats):  # those in the pool first
        if elements in written and elements.place is not None:
            if elements in copied:
                elements.place.gathered().copy_(copied[elements])
            elements.place.written()
    return result
