"""An FP8 weight's inner tensors, as programs and the compiler see them.

Before each run of a graph, the compiler reads the attributes that `__tensor_flatten__` names. Those are the
`_traced_` twins of the public ones. They wait for the gather only if the graph does not (`compiled.py`).
An exported program uses the public ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fp8_distopt.fp8.compiled import TracedStorage, handle_of
from fp8_distopt.fp8.edit import Edit
from fp8_distopt.fp8.storage import Fp8Storage, Use
from fp8_distopt.fp8.wrapper_tensor import WrapperTensor
from fp8_distopt.recipes import Recipe
from fp8_distopt.runtime.torch_private import disable_dynamo, is_exporting

# The recipe and dtype, and whether it has changed values, has a handle, and waits in the graph.
Context = tuple[Recipe, torch.dtype, bool, bool, bool]

# The storage field behind each tensor property of the weight.
_INNER_TENSORS = {"codes": "data", "transposed_codes": "transposed"} | {
    name: name for name in ("scale", "transposed_scale", "delayed_scales", "delayed_amaxes")
}


class _UnlessSharded:
    """A method that a sharded weight lacks, so that torch.compile leaves its uses to eager mode.

    A property would not do, because torch also calls the method through the class.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, weight: TraceableWeight | None, owner: type) -> Any:
        if weight is not None and weight.fp8.place is not None:
            raise AttributeError("A sharded FP8 weight cannot be traced.")
        return self._method.__get__(weight, owner)


class TraceableWeight(WrapperTensor):
    """The base class of `Fp8Weight`."""

    fp8: Fp8Storage

    @property
    def codes(self) -> torch.Tensor:
        """The FP8 bytes of the whole matrix, as uint8."""
        return self._inner("data")

    @property
    def scale(self) -> torch.Tensor:
        """The factor from codes to values: one per matrix or per block. MXFP8's are E8M0 bytes."""
        return self._inner("scale")

    @property
    def transposed_codes(self) -> torch.Tensor | None:
        """The transpose cache, if there is one."""
        return self._inner("transposed")

    @property
    def transposed_scale(self) -> torch.Tensor | None:
        """The scales of MXFP8's transpose cache. Other recipes use `scale`, transposed."""
        return self._inner("transposed_scale")

    @property
    def delayed_scales(self) -> torch.Tensor | None:
        """The delayed scales of the weight, the input and the output gradient. 0 until there is a history."""
        return self.fp8.delayed_scales

    @property
    def delayed_amaxes(self) -> torch.Tensor | None:
        """The FP32 bits of the same three tensors' amaxes on this rank since the last step."""
        return self.fp8.delayed_amaxes

    @property
    def _changed_values(self) -> torch.Tensor | None:
        """What reads see instead of the codes even after a matmul. Compiled code needs it as a property."""
        return None if self.fp8.in_training else self.fp8.edited_values

    def _inner(self, field: str) -> Any:
        """A sharded weight gives a copy, since another bucket will take its memory."""
        fp8 = self.fp8
        fp8.wait(Use.MATMUL)
        if fp8.place is None or getattr(fp8, field) is None:
            return getattr(fp8, field)
        fp8.fetch(transposed=field.startswith("transposed"))
        return getattr(fp8, field).clone()

    # Compiled code runs these getters before its graph, where Dynamo would try to compile them too.
    @property
    @disable_dynamo
    def _traced_handle(self) -> torch.Tensor | None:
        return handle_of(self)[0]

    @property
    @disable_dynamo
    def _waits_in_graph(self) -> bool:
        return handle_of(self)[1]

    def _traced(self, field: str) -> Any:
        fp8 = self.fp8
        if not handle_of(self)[1] or fp8.edit is not None or fp8.dense_aliases is not None:
            fp8.wait(Use.MATMUL)
        return getattr(fp8, field)

    @_UnlessSharded
    def __tensor_flatten__(self) -> tuple[list[str], Context]:
        (handle, waits), is_changed = handle_of(self), self._changed_values is not None
        names = [name for name, field in _INNER_TENSORS.items() if getattr(self.fp8, field) is not None]
        if not is_exporting():
            names = [f"_traced_{name}" for name in names] + ["_traced_handle"] * (handle is not None)
        context = self.fp8.recipe, self.dtype, is_changed, handle is not None, waits
        return names + ["_changed_values"] * is_changed, context


def _traced_property(field: str) -> property:
    return property(disable_dynamo(lambda weight: weight._traced(field)))


for _name, _field in _INNER_TENSORS.items():
    setattr(TraceableWeight, f"_traced_{_name}", _traced_property(_field))

if torch.__version__ < "2.10":  # older Dynamo recurses forever when it compiles these getters
    for _name in (*_INNER_TENSORS, "_changed_values"):
        setattr(TraceableWeight, _name, property(disable_dynamo(getattr(TraceableWeight, _name).fget)))


def storage_of(inner: dict[str, torch.Tensor], context: Context) -> Fp8Storage:
    """The inverse of `__tensor_flatten__`."""
    recipe, _, is_changed, has_handle, waits_in_graph = context
    inner = {name.removeprefix("_traced_"): tensor for name, tensor in inner.items()}
    fields: dict[str, Any] = {field: inner.get(name) for name, field in _INNER_TENSORS.items()}
    if not has_handle:
        return Fp8Storage(
            recipe=recipe, edit=Edit(inner["_changed_values"]) if is_changed else None, **fields
        )
    fp8 = TracedStorage(recipe=recipe, **fields)
    fp8.handle, fp8.waits_in_graph = inner["handle"], waits_in_graph
    return fp8
