"""The operators through which compiled code reaches the optimizer that holds an FP8 weight.

`after_gather` waits for the weight's all-gather, and `write_grad` multiplies its gradient into the bucket.
Both name the weight by its *handle*, a tensor on the host that holds the parameter's `id`. It is an input of
the graph and no constant, so one graph serves all equal layers, and may be cached for another process.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Protocol, cast

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8 import casts
from fp8_distopt.fp8.matmul import Fp8Matmul, GradTarget, Operand
from fp8_distopt.fp8.storage import Fp8Storage, OwnerCallbacks
from fp8_distopt.kernels import traceable
from fp8_distopt.recipes import FORMATS, Block
from fp8_distopt.runtime import devices, torch_private

Tensor = torch.Tensor
RUNS_PYTHON = (torch.Tag.cudagraph_unsafe,)  # so Inductor keeps these operators out of its CUDA graphs


class CompiledOwner(OwnerCallbacks, Protocol):
    """What compiled code needs of an owner besides."""

    handle: Tensor | None  # made on first use
    wants_calls: bool  # False keeps both operators out of the graph, and so its CUDA graph in one piece
    overlaps: bool  # whether a gather may outlast the step
    shards_grads: bool

    def gradient_written(self) -> None:
        """Learn that a compiled backward has filled `gradient_target()`, long before autograd will say so."""


_owners: weakref.WeakValueDictionary[int, CompiledOwner] = weakref.WeakValueDictionary()


def handle_of(weight: Any) -> tuple[Tensor | None, bool]:
    """Return a weight's handle, if it has one, and whether the graph itself waits for its gather."""
    fp8 = weight.fp8
    if isinstance(fp8, TracedStorage):
        return fp8.handle, fp8.waits_in_graph
    owner = cast(CompiledOwner | None, fp8.owner)
    if owner is None or not (owner.has_state and owner.wants_calls) or owner.holder() is not weight:
        return None, False
    if not torch_private.CAN_CALL_BACK_FROM_GRAPHS or torch_private.is_exporting():
        return None, False
    if owner.handle is None:
        _owners[id(weight)] = owner
        with torch_private.no_dispatch_modes(), torch.inference_mode(False):
            owner.handle = torch.tensor([id(weight)], device="cpu")
    # Without a cache, a matmul transposes the codes first, which nothing would order after the wait.
    return owner.handle, owner.overlaps and fp8.transposed is not None


class TracedStorage(Fp8Storage):
    """The storage that the compiler sees in place of one with a handle."""

    handle: Tensor
    waits_in_graph: bool

    def decode(self, dtype: torch.dtype, matrices: slice | None = None) -> Tensor:
        scale = after_gather(self.scale, None, self.handle) if self.waits_in_graph else self.scale
        codes, scale = (t if matrices is None else t[matrices] for t in (self.data, scale))
        return casts.decode(traceable, codes, scale, self.recipe, dtype)


@torch.library.custom_op("fp8_distopt::after_gather", mutates_args=(), tags=RUNS_PYTHON)
def after_gather(scale: Tensor, after: Tensor | None, handle: Tensor) -> Tensor:
    """Wait for a weight's gather, and return a copy of its scale.

    Whatever reads the codes also reads that copy, so no compiler can run it earlier. Nor can it move the
    wait ahead of `after`.
    """
    wait_for_gather(handle)
    return scale.clone()


@after_gather.register_fake
def _after_gather_fake(scale: Tensor, after: Tensor | None, handle: Tensor) -> Tensor:
    return torch.empty_like(scale)


def wait_for_gather(handle: Tensor) -> None:
    if (owner := _owners.get(int(handle))) is not None:
        owner.wait()


@torch.library.custom_op("fp8_distopt::distinct", mutates_args=())
def distinct(handle: Tensor) -> Tensor:
    """Copy a handle as a side effect. The compiler then keeps its write in backward, and apart from others.

    A write cannot declare a side effect itself: that would hide `RUNS_PYTHON` from Inductor.
    """
    return handle.clone()


distinct.register_fake(torch.empty_like)
torch_private.keep_in_order(distinct)


def write_grad(a: Operand, b: Operand, dtype: torch.dtype, weight: Tensor, handle: Tensor) -> Tensor:
    """Make a @ b.T a gradient of the weight, and return the zeros that the graph gives autograd instead."""
    zero = _write_grad(
        *a[:2], *b[:2], a.fmt.name, b.fmt.name, list(a.block or ()), dtype, weight.dtype, distinct(handle)
    )
    return zero.expand(weight.shape)


@torch.library.custom_op("fp8_distopt::write_grad", mutates_args=(), tags=RUNS_PYTHON)
def _write_grad(
    a_codes: Tensor,
    a_scale: Tensor,
    b_codes: Tensor,
    b_scale: Tensor,
    a_fmt: str,
    b_fmt: str,
    block: list[int],
    layer_dtype: torch.dtype,
    dtype: torch.dtype,
    handle: Tensor,
) -> Tensor:
    grad, scaled_by = WeightGrad(handle), Block(*block) if block else None
    a = Operand(a_codes, a_scale, FORMATS[a_fmt], scaled_by)
    b = Operand(b_codes, b_scale, FORMATS[b_fmt], scaled_by)
    matmul = Fp8Matmul(grad.fp8.kernels, grad.fp8.native_matmul, layer_dtype)
    with devices.without_autocast(a_codes.device):
        if (target := grad.target) is None:
            return grad.finish(matmul.multiply(a, b, dtype))
        matmul.multiply_into(a, b, target)
    return grad.finish(target.dummy)


@_write_grad.register_fake
def _write_grad_fake(a_codes: Tensor, *arguments: Any) -> Tensor:
    return a_codes.new_empty((), dtype=arguments[-2])


class WeightGrad:
    """One gradient of a weight, computed inside the autograd node of a compiled graph.

    Only now is it known whether the bucket may take it: `torch.autograd.grad` or a hook may want to see it.
    So the graph always returns zeros, and a hook on the node replaces them with what eager code returns.
    """

    def __init__(self, handle: Tensor) -> None:
        node: Any = torch_private.current_autograd_node()
        if node is None:
            raise UsageError(
                "This optimizer does not support compiled autograd, which hides the parameters from a "
                "compiled FP8 layer. Turn compiled_autograd off."
            )
        if (positions := node.metadata.get(WeightGrad)) is None:
            leaves = (getattr(each, "variable", None) for each, _ in node.next_functions)
            positions = node.metadata[WeightGrad] = {id(leaf): (n, leaf) for n, leaf in enumerate(leaves)}
        self._node, (self._position, self.weight) = node, positions[int(handle)]
        self.fp8: Fp8Storage = self.weight.fp8
        self._owner = cast(CompiledOwner | None, self.fp8.owner)
        self.target: GradTarget | None = None
        # Buckets may stay open until the graph ends, and each would take a buffer of the pool for good.
        if self._owner is not None and not self._owner.shards_grads:
            self.target = self._owner.gradient_target()

    def finish(self, for_autograd: Tensor | None) -> Tensor:
        """Return the graph's zero, once `target` is written, or with the gradient if there is no target."""
        if self._owner is not None and self.target is not None:
            self._owner.gradient_written()
        zero = self.fp8.data.new_zeros((), dtype=self.weight.dtype)
        pending = [(torch_private.current_backward_id(), zero, for_autograd)]
        self._node.register_hook(partial(_replace_zeros, self._position, pending))
        return zero


def _replace_zeros(position: int, pending: list[Any], grads: Any, _outputs: Any) -> Any:
    """It acts once, although `retain_graph` may run the node again."""
    if not pending:
        return None
    backward, zero, own = pending.pop()
    if backward != torch_private.current_backward_id():  # that one failed
        return None
    # The graph may have added the gradients of other uses of the weight.
    others = grads[position]
    if others is not None and not any(others.stride()) and others.data_ptr() == zero.data_ptr():
        others = None
    total = own if others is None else others if own is None else others + own
    return (*grads[:position], total, *grads[position + 1 :])
