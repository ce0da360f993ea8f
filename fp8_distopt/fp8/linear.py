"""A linear map whose three matmuls take FP8 operands."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.matmul import Operand, multiply, multiply_into
from fp8_distopt.fp8.weight import Fp8Weight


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
    wants_weight_grad = torch.is_grad_enabled() and weight.requires_grad
    y = _Fp8Linear.apply(
        x.reshape(-1, inputs), weight, bias, autocast or x.dtype, inputs_first, wants_weight_grad
    )
    return y.view(*x.shape[:-1], outputs)


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: Fp8Weight,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        inputs_first: bool,
        wants_weight_grad: bool,
    ) -> torch.Tensor:
        kernels, fmt = weight.fp8.kernels, weight.fp8.recipe.activation
        codes, _, scale = kernels.quantize(x, fmt, data=True, transposed=False)
        assert codes is not None
        ctx.save_for_backward(weight, codes.t() if wants_weight_grad else None, scale)
        ctx.inputs_first, ctx.input_dtype = inputs_first, x.dtype
        ctx.link = weight.fp8.link
        with _no_autocast(x.device):
            return multiply(kernels, Operand(codes, scale, fmt), _operand(weight, inputs_first), dtype, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, x_transposed, x_scale = ctx.saved_tensors
        kernels, recipe = weight.fp8.kernels, weight.fp8.recipe
        codes, _, scale = kernels.quantize(grad, recipe.gradient, data=True, transposed=False)
        grad_x = grad_weight = None
        with _no_autocast(grad.device):
            if ctx.needs_input_grad[0]:
                rows = Operand(codes, scale, recipe.gradient)
                grad_x = multiply(kernels, rows, _operand(weight, not ctx.inputs_first), ctx.input_dtype)
            if ctx.needs_input_grad[1]:
                a = Operand(codes.t(), scale, recipe.gradient)
                b = Operand(x_transposed, x_scale, recipe.activation)
                a, b = (b, a) if ctx.inputs_first else (a, b)
                direct = ctx.link and ctx.link.gradient_target()
                if direct:
                    multiply_into(kernels, a, b, *direct)
                else:
                    grad_weight = multiply(kernels, a, b, weight.dtype)
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None, None, None


def _operand(weight: Fp8Weight, transposed: bool) -> Operand:
    codes = weight.codes
    if transposed:
        codes = codes.t() if weight.transposed_codes is None else weight.transposed_codes
    return Operand(codes, weight.scale, weight.fp8.recipe.weight)


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def _no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if _autocast_dtype(device) else nullcontext()
