"""A linear map whose three matmuls take FP8 operands."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.matmul import Multiplier, Operand
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.kernels import traceable
from fp8_distopt.recipes import Recipe


def fp8_linear(
    x: torch.Tensor, weight: Fp8Weight, bias: torch.Tensor | None = None, *, inputs_first: bool = False
) -> torch.Tensor:
    """`F.linear` in FP8. `inputs_first` is for a weight of shape [inputs, outputs], as in `Conv1D`."""
    inputs, outputs = weight.shape if inputs_first else weight.shape[::-1]
    autocast = _autocast_dtype(x.device)
    if x.dim() == 0 or x.shape[-1] != inputs:
        raise UsageError(f"This FP8 layer takes {inputs} features, but its input has shape {tuple(x.shape)}.")
    if x.device != weight.device or (x.dtype != weight.dtype and not (autocast and x.is_floating_point())):
        raise UsageError(
            f"The input is {x.dtype} on {x.device}, but the FP8 weight stands for {weight.dtype} on "
            f"{weight.device}. Convert the input, or use torch.autocast."
        )
    fp8, compiling = weight.fp8, torch.compiler.is_compiling()
    codes, cache = weight.codes, None if fp8.transposed is None else weight.transposed_codes
    transposed = codes.t() if cache is None else cache
    call = _Call(
        Multiplier(traceable if compiling else fp8.kernels, fp8.native_matmul),
        fp8.recipe,
        autocast or x.dtype,
        inputs_first,
        torch.is_grad_enabled() and weight.requires_grad,
        None if compiling else fp8,
    )
    oriented = (transposed, codes) if inputs_first else (codes, transposed)
    y = _Fp8Linear.apply(x.reshape(-1, inputs), weight, bias, *oriented, weight.scale, call)
    return y.view(*x.shape[:-1], outputs)


class _Call(NamedTuple):
    multiplier: Multiplier
    recipe: Recipe
    output_dtype: torch.dtype
    inputs_first: bool
    wants_weight_grad: bool
    storage: Fp8Storage | None  # None when compiling, which cannot write to a bucket


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: Fp8Weight,
        bias: torch.Tensor | None,
        forward_codes: torch.Tensor,  # [outputs, inputs]
        backward_codes: torch.Tensor,  # [inputs, outputs]
        weight_scale: torch.Tensor,
        call: _Call,
    ) -> torch.Tensor:
        multiplier, recipe = call.multiplier, call.recipe
        rows, columns, scale = multiplier.operands(x, recipe.activation, True, call.wants_weight_grad)
        assert rows is not None
        # The weight is saved for its version check. Its bytes stay in place, and need no offloading.
        ctx.save_for_backward(weight, columns, scale)
        ctx.call, ctx.input_dtype, ctx.codes, ctx.scale = call, x.dtype, backward_codes, weight_scale
        a, b = Operand(rows, scale, recipe.activation), Operand(forward_codes, weight_scale, recipe.weight)
        with _no_autocast(x.device):
            return multiplier.multiply(a, b, call.output_dtype, bias, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UsageError(
                "An FP8 layer has no second derivative, so create_graph=True cannot pass through it. "
                "Leave such layers out with convert_to_fp8(model, filter=...)."
            )
        weight, x_columns, x_scale = ctx.saved_tensors
        call, multiplier, recipe = ctx.call, ctx.call.multiplier, ctx.call.recipe
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        rows, columns, scale = multiplier.operands(grad, recipe.gradient, wants_x, wants_weight)
        grad_x = grad_weight = None
        with _no_autocast(grad.device):
            if wants_x:
                a, b = Operand(rows, scale, recipe.gradient), Operand(ctx.codes, ctx.scale, recipe.weight)
                grad_x = multiplier.multiply(a, b, ctx.input_dtype)
            if wants_weight:
                a, b = (
                    Operand(columns, scale, recipe.gradient),
                    Operand(x_columns, x_scale, recipe.activation),
                )
                a, b = (b, a) if call.inputs_first else (a, b)
                if direct := call.storage and call.storage.link and call.storage.link.gradient_target():
                    multiplier.multiply_into(a, b, *direct)
                else:
                    grad_weight = multiplier.multiply(a, b, weight.dtype)
        return grad_x, grad_weight, grad.sum(0) if wants_bias else None, None, None, None, None


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def _no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if _autocast_dtype(device) else nullcontext()
