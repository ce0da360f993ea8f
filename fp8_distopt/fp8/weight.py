"""`Fp8Weight`: a tensor subclass that is stored in FP8 and behaves like a tensor of its original dtype."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.wrapper_tensor import WrapperTensor
from fp8_distopt.recipes import Recipe
from fp8_distopt.runtime import devices, torch_private
from fp8_distopt.runtime.torch_private import tree_leaves, tree_map_only

aten = torch.ops.aten
_RELATIVE_WRITES = {"add_", "sub_", "mul_", "div_", "addcmul_", "addcdiv_", "addmm_", "lerp_"}
_LOADS = {"copy_", "fill_", "zero_", "uniform_", "normal_"}
# The storage field behind each tensor property of the weight.
_INNER_TENSORS = {"codes": "data", "transposed_codes": "transposed"} | {
    name: name for name in ("scale", "transposed_scale", "delayed_scales", "delayed_amaxes")
}


class Fp8Weight(WrapperTensor):
    """An FP8 matrix, or a view of one.

    Reads see the dequantized values. Writes, including those through views, update the codes and the master.
    `dtype` stays the original one, so that autograd does not round gradients to FP8.
    """

    fp8: Fp8Storage

    @staticmethod
    def __new__(cls: type, fp8: Fp8Storage, dtype: torch.dtype, like: torch.Tensor | None = None) -> Any:
        geometry = fp8.data if like is None else like
        return torch_private.make_wrapper_tensor(
            cls,
            geometry.shape,
            strides=geometry.stride(),
            storage_offset=0 if like is None else like.storage_offset(),
            dtype=dtype,
            device=fp8.data.device,
        )

    def __init__(self, fp8: Fp8Storage, dtype: torch.dtype, like: torch.Tensor | None = None) -> None:
        self.fp8 = fp8

    @property
    def codes(self) -> torch.Tensor:
        """The FP8 bytes of the whole matrix, as uint8."""
        self.fp8.wait()
        return self.fp8.data

    @property
    def scale(self) -> torch.Tensor:
        """The factor from codes to values: 0-d, or one per block. MXFP8's scales are E8M0 bytes."""
        self.fp8.wait()
        return self.fp8.scale

    @property
    def transposed_codes(self) -> torch.Tensor | None:
        """The transpose cache, if there is one."""
        self.fp8.wait()
        return self.fp8.transposed

    @property
    def transposed_scale(self) -> torch.Tensor | None:
        """The scales of MXFP8's transpose cache. Other recipes use `scale`, transposed."""
        self.fp8.wait()
        return self.fp8.transposed_scale

    @property
    def delayed_scales(self) -> torch.Tensor | None:
        """The delayed scales of the weight, the input and the output gradient. 0 until there is a history."""
        return self.fp8.delayed_scales

    @property
    def delayed_amaxes(self) -> torch.Tensor | None:
        """The FP32 bits of the same three tensors' amaxes on this rank since the last step."""
        return self.fp8.delayed_amaxes

    def dequantize(self) -> torch.Tensor:
        """Return a plain tensor with the same values, detached from autograd."""
        return self._view_of(self.fp8.dequantize(self.dtype))

    @property
    def data(self) -> torch.Tensor:
        alias = Fp8Weight(self.fp8, self.dtype, like=self)
        self.fp8.aliases[id(alias)] = alias
        return alias

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        # torch's setter would replace the wrapper's empty storage and leave the codes unchanged.
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise UsageError(
                "Assigning to an FP8 weight's .data cannot change its shape, dtype or device. "
                "Use module.to(...), or call convert_from_fp8(model) first."
            )
        # `backup = weight.data` must keep the old values, as it does when a plain tensor is rebound.
        fp8 = self.fp8
        if others := [alias for alias in fp8.aliases.values() if alias is not self]:
            earlier = fp8.snapshot()
            fp8.aliases.clear()
            for alias in others:
                alias.fp8 = earlier
        is_whole = isinstance(values, Fp8Weight) and values.is_contiguous() and self.shape == fp8.data.shape
        if not (is_whole and fp8.restore(cast(Fp8Weight, values).fp8)):
            Fp8Weight(fp8, self.dtype, like=self).copy_(values.detach())

    def data_ptr(self) -> int:
        return self.fp8.data.data_ptr() + int(self.storage_offset())

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Fp8Weight({self.fp8.recipe.weight.name}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not isinstance(self, torch.nn.Parameter):
            return self.dequantize().__reduce_ex__(protocol)
        return as_parameter, (self.fp8.copy_to(self.device), self.dtype, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not isinstance(self, torch.nn.Parameter):
            return copy.deepcopy(self.dequantize(), memo)
        return as_parameter(self.fp8.copy_to(self.device), self.dtype, self.requires_grad)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Recipe, torch.dtype]]:
        names = [name for name, field in _INNER_TENSORS.items() if getattr(self.fp8, field) is not None]
        return names, (self.fp8.recipe, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], context: tuple[Recipe, torch.dtype], size: Any, stride: Any
    ) -> Fp8Weight:
        fields: dict[str, Any] = {field: inner.get(name) for name, field in _INNER_TENSORS.items()}
        fp8 = Fp8Storage(recipe=context[0], **fields)
        return Fp8Weight(fp8, context[1], like=torch.empty_strided(size, stride, device="meta"))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.detach_.default:
            return args[0]
        # Collectives write to tensors without declaring it.
        if func.namespace == "c10d" or func is aten.view.dtype or torch.Tag.inplace_view in func.tags:
            raise UsageError(
                f"{func} cannot work on an FP8 weight. Run it on weight.dequantize(), and write a result "
                "back with weight.copy_(). A model with FP8 weights needs no DDP wrapper."
            )
        if func.is_view:
            # Under inference_mode, ops that may or may not alias (`to`, `reshape`) are not decomposed.
            result = func.decompose(*args, **kwargs)
            return _view(func, args, kwargs) if result is NotImplemented else result
        device = next(leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Fp8Weight))
        return devices.in_dispatch(device, partial(_run_on_dense_values, func, args, kwargs), (args, kwargs))

    def _view_of(self, whole: torch.Tensor) -> torch.Tensor:
        if self.is_contiguous() and devices.is_xla(whole.device):  # XLA's as_strided is a gather
            return whole.view(-1).narrow(0, int(self.storage_offset()), self.numel()).view(self.shape)
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())


if torch.__version__ < "2.10":  # older Dynamo recurses forever when it compiles these getters
    for _name in _INNER_TENSORS:
        setattr(Fp8Weight, _name, property(torch_private.disable_dynamo(getattr(Fp8Weight, _name).fget)))


def as_parameter(fp8: Fp8Storage, dtype: torch.dtype, requires_grad: bool = True) -> Fp8Weight:
    weight = torch.nn.Parameter(Fp8Weight(fp8, dtype), requires_grad)
    assert isinstance(weight, Fp8Weight)
    return weight


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base = args[0]
    if func is aten.detach.default or func is aten.alias.default:
        geometries = base
    else:
        geometry = base._view_of(torch.empty(base.fp8.data.shape, dtype=base.dtype, device="meta"))
        geometries = func(geometry, *args[1:], **kwargs)
    with torch.inference_mode(base.is_inference()):  # a view shares its base's version counter
        return tree_map_only(torch.Tensor, lambda like: Fp8Weight(base.fp8, base.dtype, like), geometries)


def _run_on_dense_values(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator on dequantized copies, and write back the weights that it mutates."""
    written = list(_written_weights(func, args, kwargs))
    matrices: dict[Fp8Storage, torch.Tensor] = {}
    name = func.overloadpacket.__name__.removeprefix("_foreach_")
    relative, initializes = name in _RELATIVE_WRITES, name in _LOADS
    originals: dict[int, Fp8Weight] = {}

    def dense(weight: Fp8Weight) -> torch.Tensor:
        if weight.fp8 not in matrices:
            matrices[weight.fp8] = weight.fp8.dequantize(weight.dtype)
        values = weight._view_of(matrices[weight.fp8])
        originals[id(values)] = weight
        return values

    with ExitStack() as edits:
        for weight in written:
            if devices.is_xla(weight.device) and not weight.is_contiguous():
                raise UsageError(
                    "XLA cannot write through a strided view of an FP8 weight. Change weight.dequantize(), "
                    "and write it back with weight.copy_()."
                )
            if weight.fp8 not in matrices:
                matrices[weight.fp8] = edits.enter_context(
                    weight.fp8.editing(weight.dtype, relative, initializes)
                )
        dense_args, dense_kwargs = tree_map_only(Fp8Weight, dense, (args, kwargs))
        result = func(*dense_args, **dense_kwargs)
    return tree_map_only(torch.Tensor, lambda out: originals.get(id(out), out), result) if written else result


def _written_weights(func: Any, args: Any, kwargs: Any) -> Iterator[Fp8Weight]:
    for position, name in torch_private.mutated_arguments(func):
        value = args[position] if position < len(args) else kwargs.get(name)
        yield from (leaf for leaf in tree_leaves(value) if isinstance(leaf, Fp8Weight))
