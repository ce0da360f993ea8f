"""Lets the weight-gradient matmuls of `fuse_wgrad_accumulation` add straight into the buckets.

TE's layers call `param.get_main_grad()` in each backward if the parameter has `__fsdp_param__`.
Layers without fusion never ask, and their gradients come through autograd.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.matmul import GradTarget
from fp8_distopt.integrations.transformer_engine.tensors import PACKAGE, is_from_te, version_problem
from fp8_distopt.optim.buffers.param_table import ParamInfo, ParamTable
from fp8_distopt.runtime import torch_private

DestinationOf = Callable[[int], GradTarget | None]


class _MainGrad:
    """`get_main_grad`. A copy of the parameter gets an empty one, so it cannot write into our bucket."""

    def __init__(self, get: Callable[[], torch.Tensor] | None = None) -> None:
        self._get = get

    def __call__(self) -> torch.Tensor:
        if self._get is None:
            raise UsageError(
                "No optimizer holds this copy of a fuse_wgrad_accumulation layer. Build one for it."
            )
        return self._get()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _MainGrad, ()


def attach(
    table: ParamTable, model: nn.Module | None, destination_of: DestinationOf | None
) -> Callable[[], None]:
    """Give TE layers' matrices a `get_main_grad`, unless `destination_of` is None. Returns the undo."""
    layers = filter(is_from_te, model.modules()) if model is not None else ()
    in_layers = {id(p) for layer in layers for p in layer.parameters(recurse=False) if p.dim() == 2}
    infos = [info for info in table if info.external is not None or id(info.param) in in_layers]

    def detach() -> None:
        for info in infos:
            # With the last of these attributes, a layer would hand autograd a gradient of garbage.
            for name in ("__fsdp_param__", "get_main_grad", "main_grad", "grad_added_to_main_grad"):
                vars(info.param).pop(name, None)

    detach()
    if destination_of is None:
        return lambda: None
    for info in infos:
        get_main_grad = _MainGrad(partial(_main_grad, info, destination_of))
        vars(info.param).update(__fsdp_param__=True, get_main_grad=get_main_grad)
    return detach


def lost_gradient_reason(param: torch.Tensor) -> str | None:
    """Say which of a parameter's attributes would lose its gradients, as the rest of a sentence."""
    if getattr(param, "skip_backward_post_hook", False):
        return (
            "has delay_wgrad_compute, so its gradient would come after its bucket is reduced. Turn that off."
        )
    if getattr(param, "overwrite_main_grad", False):
        return "has overwrite_main_grad, which would erase earlier gradients. Remove that attribute."
    return None


def _main_grad(info: ParamInfo, destination_of: DestinationOf) -> torch.Tensor:
    param = info.param
    if reason := lost_gradient_reason(param) or _fusion_problem(info):
        raise UsageError(f"'{info.name}' {reason}")
    if (target := destination_of(info.index)) is None:  # this backward is not for the weight
        return torch.zeros(param.shape, dtype=torch.float32, device=param.device)
    if target.add is not None and target.tensor.dtype == torch.bfloat16:
        warnings.warn(
            "fuse_wgrad_accumulation adds into BF16 gradients without stochastic rounding, which loses small "
            "terms over many micro-batches. Turn it off, or hold the gradients in FP32.",
            stacklevel=1,
        )
    return target.tensor if target.add is not None else target.tensor.zero_()


def _fusion_problem(info: ParamInfo) -> str | None:
    """Each of these would lose the gradient, because a fused layer hands autograd none."""
    param, node = info.param, torch_private.current_autograd_node()
    if getattr(sys.modules.get(f"{PACKAGE}.pytorch.graph"), "is_graph_capturing", bool)():
        return (
            "is being captured by make_graphed_callables, whose replays would not report its gradient. "
            "Turn fuse_wgrad_accumulation off."
        )
    if problem := version_problem():
        return problem
    if not info.has_state:
        return "was frozen when the optimizer was built. Take a step after unfreezing it, before a backward."
    if torch_private.count_grad_hooks(param) > 1:
        return "has a hook, which fuse_wgrad_accumulation would never call. Remove one of the two."
    if node is None or not any(getattr(edge, "variable", None) is param for edge, _ in node.next_functions):
        return "was asked for its main_grad outside its layer's backward. Turn fuse_wgrad_accumulation off."
    return None
