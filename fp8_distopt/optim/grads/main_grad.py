"""Megatron's convention for a layer that adds to `param.main_grad` itself, inside a CUDA graph.

A graph's maker keeps only the parameters that get a gradient from autograd. So such a layer hands autograd a
dummy of any content, and sets `param.grad_added_to_main_grad`. With `zero_out_wgrad` the dummy is zero, since
another use of the weight adds a real gradient to it.
"""

import torch

from fp8_distopt.fp8.matmul import GradTarget
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.runtime import torch_private


def is_dummy(info: ParamInfo, grad: torch.Tensor) -> bool:
    """Whether a gradient that autograd has for this parameter must be dropped."""
    if not info.attributes.in_layer_graph:
        return False
    own = vars(info.param)
    was_added = own.get("grad_added_to_main_grad", False) and not own.get("zero_out_wgrad", False)
    return was_added or torch_private.is_zero_tensor(grad)


def static_destination(info: ParamInfo) -> GradTarget:
    """Return where an FP8 layer's matmul adds its gradient on every replay, whichever micro-batch that is."""
    param, own = info.param, vars(info.param)
    own["grad_added_to_main_grad"] = True
    make = torch.zeros if own.get("zero_out_wgrad", False) else torch.empty
    dummy = make(param.shape, dtype=param.dtype, device=param.device)
    return GradTarget(own["main_grad"], own["main_grad"].add_, dummy)
