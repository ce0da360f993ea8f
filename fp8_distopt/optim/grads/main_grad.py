"""Megatron's convention for a layer that adds to `param.main_grad` itself, inside a CUDA graph.

A graph's maker keeps only the parameters that get a gradient from autograd. So such a layer hands autograd a
dummy of any content, and sets `param.grad_added_to_main_grad`. With `zero_out_wgrad` the dummy is zero, since
another use of the weight adds a real gradient to it.
"""

import torch

from fp8_distopt.fp8.matmul import GradTarget
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.runtime import torch_private

# Ours. Megatron clears its own flag at each step, and older releases restore it only for fused layers.
_ADDS_IN_GRAPH = "_fp8_distopt_adds_in_graph"


def adds_in_graph(info: ParamInfo) -> bool:
    """Whether a graph has been given this parameter's `static_destination`."""
    return info.attributes.in_layer_graph and _ADDS_IN_GRAPH in vars(info.param)


def is_dummy(info: ParamInfo, grad: torch.Tensor) -> bool:
    """Whether a gradient that autograd has for this parameter must be dropped."""
    if not info.attributes.in_layer_graph:
        return False
    own = vars(info.param)
    was_added = own.get("grad_added_to_main_grad", False) or adds_in_graph(info)
    return (was_added and not own.get("zero_out_wgrad", False)) or torch_private.is_zero_tensor(grad)


def static_destination(info: ParamInfo) -> GradTarget:
    """Return where an FP8 layer's matmul adds its gradient on every replay, whichever micro-batch that is."""
    param, own = info.param, vars(info.param)
    own["grad_added_to_main_grad"] = own[_ADDS_IN_GRAPH] = True
    make = torch.zeros if own.get("zero_out_wgrad", False) else torch.empty
    dummy = make(param.shape, dtype=param.dtype, device=param.device)
    return GradTarget(own["main_grad"], own["main_grad"].add_, dummy)
