"""Lets Transformer Engine's weight-gradient matmuls add straight into the buckets."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8 import transformer_engine
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.grad_hooks import GradHooks


class Fusion:
    """Layers without `fuse_wgrad_accumulation` never ask, and their gradients come through autograd."""

    def __init__(self, entries: Sequence[Entry], model: nn.Module | None, hooks: GradHooks) -> None:
        in_layers = transformer_engine.layer_weights(model)
        self._entries = [e for e in entries if e.foreign is not None or id(e.param) in in_layers]
        for entry in self._entries:
            transformer_engine.offer_main_grad(entry.param, partial(_main_grad, entry, hooks))

    def remove(self) -> None:
        for entry in self._entries:
            transformer_engine.withdraw_main_grad(entry.param)
        self._entries = []


def _main_grad(entry: Entry, hooks: GradHooks) -> torch.Tensor:
    param = entry.param
    if problem := transformer_engine.fusion_obstacle(param) or _obstacle(entry):
        raise UsageError(f"'{entry.name}' {problem}")
    if (target := hooks.direct_target(entry.index)) is None:  # this backward is not for the weight
        return torch.zeros(param.shape, dtype=torch.float32, device=param.device)
    if target.add is not None and target.tensor.dtype == torch.bfloat16:
        warnings.warn(
            "fuse_wgrad_accumulation adds into BF16 gradients without stochastic rounding, which loses small "
            "terms over many micro-batches. Turn it off, or hold the gradients in FP32.",
            stacklevel=1,
        )
    return target.tensor if target.add is not None else target.tensor.zero_()


def _obstacle(entry: Entry) -> str | None:
    """These would lose the gradient, because a fused layer hands autograd none."""
    param, node = entry.param, torch._C._current_autograd_node()
    if not entry.kind.trainable:
        return "was frozen when the optimizer was built. Take a step after unfreezing it, before a backward."
    if len(param._backward_hooks or ()) > 1:
        return "has a hook, which fuse_wgrad_accumulation would never call. Remove one of the two."
    if node is None or not any(getattr(edge, "variable", None) is param for edge, _ in node.next_functions):
        return "was asked for its main_grad outside its layer's backward. Turn fuse_wgrad_accumulation off."
    return None
