"""Weight gradients that Transformer Engine computes in `backward_dw`, after the layer's backward."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.integrations.megatron.schedule import is_delayed
from fp8_distopt.optim.chunk import ModelChunkOptimizer


class DelayedWgrads:
    """Has each delaying layer of a model chunk announce its gradients, as it would to Megatron's wrapper."""

    def __init__(self, chunk: nn.Module, optimizers: Sequence[ModelChunkOptimizer]) -> None:
        self._layers = {name: layer for name, layer in chunk.named_modules() if _delays(layer)}
        for name, layer in self._layers.items():
            if not hasattr(layer, "register_wgrad_accumulation_and_reduce_hooks"):
                raise ConfigError(
                    f"'{name}' has delay_wgrad_compute, but cannot say when its gradient is ready. Install "
                    "Transformer Engine 2.8 or later, or turn off model.delay_wgrad_compute "
                    "(--delay-wgrad-compute)."
                )
            for optimizer in optimizers:
                held = optimizer.engine.params.by_id
                if params := [p for p in layer.parameters() if is_delayed(p) and id(p) in held]:
                    layer.register_wgrad_accumulation_and_reduce_hooks(_Announce(optimizer, params))

    def require_computed(self) -> None:
        for name, layer in self._layers.items():
            if not layer.wgrad_store.context.empty():
                raise UsageError(
                    f"'{name}' has delay_wgrad_compute, and its weight gradient has not been computed. Call "
                    "backward_dw() after each backward, as overlap_moe_expert_parallel_comm does."
                )


class _Announce:
    """A layer cannot remove such a hook, so it does nothing in a copy, or once its optimizer is gone."""

    def __init__(self, optimizer: ModelChunkOptimizer, params: Sequence[torch.Tensor]) -> None:
        self._optimizer, self._params = weakref.ref(optimizer), params

    def __call__(self) -> None:
        if (optimizer := self._optimizer()) is not None and optimizer.engine.is_alive:
            for param in self._params:
                optimizer.collect_grad(param)

    def __reduce__(self) -> tuple[Any, ...]:
        return type, (None,)  # NoneType, which returns None when it is called


def _delays(layer: nn.Module) -> bool:
    store = getattr(layer, "wgrad_store", None)
    return store is not None and store.delay_wgrad_compute()
