"""`grouped_linear` under torch.compile: one operator for forward and one for backward.

The token counts decide which matmuls run, and the shapes of the FP8 inputs. The operators hide both from the
compiler, so backward keeps the input as it is, and casts it again.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fp8_distopt.fp8 import compiled, differentiable
from fp8_distopt.fp8.expert_matmuls import Grouped, Groups, OneByOne, choose_matmuls
from fp8_distopt.fp8.grouped_linear import weight_grad
from fp8_distopt.fp8.linear_call import InnerTensors, LinearCall, checked_input
from fp8_distopt.fp8.matmul import Fp8Matmul, GradTarget, multiplies_natively
from fp8_distopt.fp8.storage import ACTIVATION_SLOT, GRADIENT_SLOT
from fp8_distopt.fp8.weight import is_sharded_fp8, multiplies_in_fp8
from fp8_distopt.kernels import select_kernels, traceable
from fp8_distopt.kernels.interface import DelayedScaleState
from fp8_distopt.recipes import FORMATS, RECIPES, Recipe
from fp8_distopt.runtime import devices, torch_private

Tensor = torch.Tensor


def can_compile(x: Tensor, weight: Tensor) -> bool:
    if not torch_private.CAN_CALL_BACK_FROM_GRAPHS or torch_private.is_exporting():
        return False
    is_plain_use = isinstance(weight, torch.nn.Parameter) and not differentiable.is_transformed(x, weight)
    return is_plain_use and not is_sharded_fp8(weight) and multiplies_in_fp8(weight)


def grouped_linear(x: Tensor, weight: Any, groups: Groups, *, inputs_first: bool) -> Tensor:
    autocast, wants_weight_grad = (
        devices.autocast_dtype(x.device),
        torch.is_grad_enabled() and weight.requires_grad,
    )
    matmul = Fp8Matmul(traceable, False, autocast or weight.dtype)
    call = LinearCall(matmul, weight.fp8.recipe, inputs_first, wants_weight_grad, None)
    x = checked_input("input", x, weight, autocast)
    return _GroupedLinear.apply(x, weight, groups.counts, call, *InnerTensors.traced(weight))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, counts: Tensor, call: LinearCall, *tensors: Any
    ) -> Tensor:
        inner = InnerTensors(*tensors)
        y, ctx.input_amax = _forward(x, counts, *_arguments(call, inner))
        ctx.save_for_backward(x, weight, counts)
        ctx.call, ctx.inner = call, tensors
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, counts), call, inner = ctx.saved_tensors, ctx.call, InnerTensors(*ctx.inner)
        wants_x, wants_weight, delay = call.plan_backward(ctx, inner)
        if inner.handle is not None:
            inner = inner._replace(handle=compiled.distinct(inner.handle))
        grad_x, grad_weight, amax_bits = _backward(
            grad, x, counts, wants_x, wants_weight, weight.dtype, *_arguments(call, inner)
        )
        if delay is not None and delay.amax_bits is not None:
            call.record_amaxes(inner, ctx.input_amax, DelayedScaleState(delay.scale, amax_bits))
        grads = grad_x if wants_x else None, grad_weight.expand(weight.shape) if wants_weight else None
        return *grads, None, None, *(None for _ in ctx.inner)


def _arguments(call: LinearCall, inner: InnerTensors) -> tuple[Any, ...]:
    """Put a call in the types that an operator takes. `_Stack.of` is the inverse."""
    recipe = call.recipe
    scaling = next(name for name, known in RECIPES.items() if known.input_block == recipe.input_block)
    words = f"{scaling} {recipe.weight.name} {recipe.activation.name} {recipe.gradient.name}"
    tensors = [*inner[:4], inner.delayed_scales]
    return tensors, inner.handle, words, call.inputs_first, call.matmul.layer_dtype


class _Stack(NamedTuple):
    matmuls: OneByOne | Grouped
    inner: InnerTensors
    recipe: Recipe

    @staticmethod
    def of(counts: Tensor, tensors: list[Any], words: str, inputs_first: bool, dtype: torch.dtype) -> _Stack:
        (scaling, *names), inner = words.split(), InnerTensors(*tensors, None)  # type: ignore[call-arg]
        weight, activation, gradient = (FORMATS[name] for name in names)
        recipe = replace(RECIPES[scaling], weight=weight, activation=activation, gradient=gradient)
        device = inner.codes.device
        matmul = Fp8Matmul(
            select_kernels("auto", device), multiplies_natively(device, recipe.input_block), dtype
        )
        call = LinearCall(matmul, recipe, inputs_first, True, None)
        return _Stack(choose_matmuls(call, Groups(counts), device), inner, recipe)

    def cast(self, x: Tensor, slot: int, by_rows: bool, by_columns: bool) -> tuple[Any, Any, Tensor]:
        """Return the two operands, and the amax if the scales are delayed."""
        scales, amax_bits = self.inner.delayed_scales, _new_amax(x)
        delay = None if scales is None else DelayedScaleState(scales.narrow(0, slot, 1), amax_bits)
        fmt = self.recipe.activation if slot == ACTIVATION_SLOT else self.recipe.gradient
        return *self.matmuls.cast(x, fmt, by_rows, by_columns, delay), amax_bits


def _new_amax(x: Tensor) -> Tensor:
    return x.new_zeros(1, dtype=torch.int32)


@torch.library.custom_op("fp8_distopt::experts_forward", mutates_args=(), tags=compiled.RUNS_PYTHON)
def _forward(
    x: Tensor,
    counts: Tensor,
    tensors: list[Tensor | None],
    handle: Tensor | None,
    recipe: str,
    inputs_first: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    stack, y = (
        _Stack.of(counts, tensors, recipe, inputs_first, dtype),
        _new_output(x, tensors[0], inputs_first, dtype),
    )
    with devices.without_autocast(x.device):
        rows, _, amax_bits = stack.cast(x, ACTIVATION_SLOT, True, False)
        if handle is not None:
            compiled.wait_for_gather(handle)
        stack.matmuls.times_weight(rows, stack.inner, False, y)
    return y, amax_bits


@_forward.register_fake
def _forward_fake(x: Tensor, _counts: Tensor, tensors: list[Any], *others: Any) -> tuple[Tensor, Tensor]:
    return _new_output(x, tensors[0], *others[-2:]), _new_amax(x)


def _new_output(x: Tensor, codes: Any, inputs_first: bool, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[2 if inputs_first else 1], dtype=dtype)


@torch.library.custom_op("fp8_distopt::experts_backward", mutates_args=(), tags=compiled.RUNS_PYTHON)
def _backward(
    grad: Tensor,
    x: Tensor,
    counts: Tensor,
    wants_x: bool,
    wants_weight: bool,
    weight_dtype: torch.dtype,
    tensors: list[Tensor | None],
    handle: Tensor | None,
    recipe: str,
    inputs_first: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """With a handle, the weight's gradient goes to its bucket, and the graph gets a zero."""
    stack = _Stack.of(counts, tensors, recipe, inputs_first, dtype)
    grad_x, grad_weight, _ = _new_grads(grad, x, counts, wants_x, wants_weight, weight_dtype, tensors, handle)
    with devices.without_autocast(x.device):
        rows, columns, amax_bits = stack.cast(grad, GRADIENT_SLOT, wants_x, wants_weight)
        if wants_x:
            stack.matmuls.times_weight(rows, stack.inner, True, grad_x)
        if wants_weight:
            x_columns = stack.cast(x, ACTIVATION_SLOT, False, True)[1]
            a, b = (x_columns, columns) if inputs_first else (columns, x_columns)
            if handle is None:
                stack.matmuls.weight_grad(a, b, GradTarget(grad_weight, None))
            else:
                own = compiled.WeightGrad(handle)
                grad_weight = own.finish(weight_grad(stack.matmuls, a, b, own.weight, own.target))
    return grad_x, grad_weight, amax_bits


def _new_grads(
    grad: Tensor,
    x: Tensor,
    _counts: Tensor,
    wants_x: bool,
    wants_weight: bool,
    weight_dtype: torch.dtype,
    tensors: list[Any],
    handle: Tensor | None,
    *_others: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = tensors[0].shape if wants_weight and handle is None else ()
    return x.new_empty(x.shape if wants_x else ()), x.new_empty(shape, dtype=weight_dtype), _new_amax(grad)


_backward.register_fake(_new_grads)
