"""What the FP8 linear functions of one matrix and of a stack share: checks, operands and delayed scales."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8 import compiled
from fp8_distopt.fp8.matmul import Fp8Matmul, Operand, transposed_scale
from fp8_distopt.fp8.storage import ACTIVATION_SLOT, GRADIENT_SLOT, Fp8Storage
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.kernels.interface import DelayedScaleState
from fp8_distopt.recipes import Recipe
from fp8_distopt.runtime.torch_private import is_exporting, will_execute_node

INPUT, WEIGHT = 0, 1  # among the arguments of both autograd functions


def checked_input(
    role: str, tensor: torch.Tensor, weight: Fp8Weight, autocast: torch.dtype | None
) -> torch.Tensor:
    """Check device and dtype by `nn.Linear`'s rules. Autocast converts every float dtype except FP64."""
    castable = tensor.is_floating_point() and tensor.dtype != torch.float64
    if tensor.device != weight.device or not (castable if autocast else tensor.dtype == weight.dtype):
        may_help = castable and tensor.device == weight.device
        raise UsageError(
            f"The {role} is {tensor.dtype} on {tensor.device}, but the FP8 weight has dtype {weight.dtype} "
            f"on {weight.device}. Convert the {role}{', or use torch.autocast' if may_help else ''}."
        )
    is_float8 = tensor.dtype.itemsize == 1  # the cast kernels cannot read float8
    return tensor.to(autocast) if is_float8 else tensor


class InnerTensors(NamedTuple):
    codes: torch.Tensor
    scale: torch.Tensor
    transposed_codes: torch.Tensor | None
    transposed_scale: torch.Tensor | None
    delayed_scales: torch.Tensor | None
    delayed_amaxes: torch.Tensor | None
    handle: torch.Tensor | None = None  # only in compiled code

    @staticmethod
    def of(fp8: Fp8Storage) -> InnerTensors:
        # All layers share the amaxes' version counter, which a compiled backward may check.
        amaxes = None if fp8.delayed_amaxes is None else fp8.delayed_amaxes.data
        return InnerTensors(
            fp8.data, fp8.scale, fp8.transposed, fp8.transposed_scale, fp8.delayed_scales, amaxes
        )

    @staticmethod
    def traced(weight: Any) -> InnerTensors:
        """Read them under torch.compile, which may only read those that exist."""
        fp8, handle = weight.fp8, weight._traced_handle
        prefix = "" if is_exporting() else "_traced_"
        return InnerTensors(
            getattr(weight, f"{prefix}codes"),
            getattr(weight, f"{prefix}scale"),
            None if fp8.transposed is None else getattr(weight, f"{prefix}transposed_codes"),
            None if fp8.transposed_scale is None else getattr(weight, f"{prefix}transposed_scale"),
            None if fp8.delayed_scales is None else getattr(weight, f"{prefix}delayed_scales"),
            None if fp8.delayed_amaxes is None else getattr(weight, f"{prefix}delayed_amaxes"),
            handle,
        )

    def of_expert(self, number: int, aligned: bool) -> InnerTensors:
        """Return one matrix of a stack. `aligned` copies its scale, since cuBLAS wants that at 16 bytes."""
        cache, cache_scale = [None if tensor is None else tensor[number] for tensor in self[2:4]]
        scale = self.scale[number].clone() if aligned else self.scale[number]
        return InnerTensors(self.codes[number], scale, cache, cache_scale, *self[4:])


def fetched(fp8: Fp8Storage, transposed: bool) -> InnerTensors:
    fp8.fetch(transposed)
    return InnerTensors.of(fp8)


class LinearCall(NamedTuple):
    matmul: Fp8Matmul
    recipe: Recipe
    inputs_first: bool
    wants_weight_grad: bool
    storage: Fp8Storage | None  # None under torch.compile
    waits_in_graph: bool = False

    def gathered(self, inner: InnerTensors, transposed: bool, after: Operand) -> InnerTensors:
        """Make compiled code wait for the weight's gather, once the matmul's other operand is ready."""
        if not self.waits_in_graph:
            return inner
        if transposed and inner.transposed_scale is not None:
            scale = compiled.after_gather(inner.transposed_scale, after.scale, inner.handle)
            return inner._replace(transposed_scale=scale)
        return inner._replace(scale=compiled.after_gather(inner.scale, after.scale, inner.handle))

    def weight(self, inner: InnerTensors, transposed: bool) -> Operand:
        """Return the weight as a matmul operand, using the transpose cache if there is one."""
        fmt, block = self.recipe.weight, self.recipe.weight_block
        if transposed and inner.transposed_codes is not None:
            scale = (
                transposed_scale(inner.scale) if inner.transposed_scale is None else inner.transposed_scale
            )
            return Operand(inner.transposed_codes, scale, fmt, block)
        stored = Operand(inner.codes, inner.scale, fmt, block)
        return self.matmul.transpose(stored) if transposed else stored

    def delay(self, inner: InnerTensors, slot: int) -> DelayedScaleState | None:
        """Return a slot's delayed scale, and where the cast leaves its amax if a step can follow.

        The input's amax goes to a temporary, because it counts only if a backward follows.
        """
        if inner.delayed_scales is None or inner.delayed_amaxes is None:
            return None
        amax_bits = inner.delayed_amaxes.narrow(0, slot, 1) if self.wants_weight_grad else None
        if amax_bits is not None and (slot == ACTIVATION_SLOT or self.storage is None):
            amax_bits = torch.zeros_like(amax_bits)
        return DelayedScaleState(inner.delayed_scales.narrow(0, slot, 1), amax_bits)

    def plan_backward(self, ctx: Any, inner: InnerTensors) -> tuple[bool, bool, DelayedScaleState | None]:
        """Return whether the input's and the weight's gradients are used, and how to cast the output's."""
        wants_x, wants_weight = ctx.needs_input_grad[:2]
        delay = self.delay(inner, GRADIENT_SLOT)
        if not (wants_x and wants_weight and self.storage is not None):
            return wants_x, wants_weight, delay
        if grad_is_used(ctx, WEIGHT):
            return grad_is_used(ctx, INPUT), True, delay  # it is not in the weight pass of a split backward
        # No step follows torch.autograd.grad(y, x), so it must not affect the delayed scales.
        return True, False, delay and DelayedScaleState(delay.scale, None)

    def record_amaxes(
        self, inner: InnerTensors, of_input: torch.Tensor, delay: DelayedScaleState | None
    ) -> None:
        """Update the layer's running amaxes in backward.

        Under torch.compile, one operation that depends on the gradient must update all slots. Otherwise
        AOTAutograd moves the read into forward, and amaxes that were recorded in between are lost.
        """
        if delay is None or delay.amax_bits is None or (amaxes := inner.delayed_amaxes) is None:
            return
        if self.storage is None:
            amaxes.clamp_(min=torch.cat([torch.full_like(of_input, -(2**31)), of_input, delay.amax_bits]))
        else:  # the cast has already raised the gradient's slot in place
            amaxes.narrow(0, ACTIVATION_SLOT, 1).clamp_(min=of_input)


def grad_is_used(ctx: Any, position: int) -> bool:
    try:
        return will_execute_node(ctx.next_functions[position][0])
    except RuntimeError:  # torch.autograd.grad() asked for this gradient
        return True
