"""The activations of the op fuser, with their gradients."""

from functools import partial

import torch
import torch.nn.functional as F

from tests.integrations.te import kernels


def _gated(function):
    def apply(x):
        gate, linear = x.chunk(2, dim=-1)
        return function(gate) * linear

    return apply


_PLAIN = {
    "gelu": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "srelu": lambda x: F.relu(x).square(),
}
_GATED = {"geglu": "gelu", "reglu": "relu", "swiglu": "silu", "sreglu": "srelu"}
_FUNCTIONS = _PLAIN | {name: _gated(_PLAIN[inner]) for name, inner in _GATED.items()}


def _output(values, quantizer):
    return values if quantizer is None else kernels.quantize(values, quantizer)


def _forward(function, x, quantizer):
    return _output(function(x.detach().float()).to(x.dtype), quantizer)


def _backward(function, grad, x, quantizer):
    with torch.enable_grad():
        leaf = x.detach().float().requires_grad_()
        y = function(leaf)
    (grad_x,) = torch.autograd.grad(y, leaf, grad.float().reshape(y.shape))
    return _output(grad_x.to(x.dtype), quantizer)


def _backward_with_bias(function, grad, x, quantizer):
    grad_x = _backward(function, grad, x, None)
    return grad_x.flatten(0, -2).sum(dim=0), _output(grad_x, quantizer)


KERNELS = {name: partial(_forward, function) for name, function in _FUNCTIONS.items()}
KERNELS |= {f"d{name}": partial(_backward, function) for name, function in _FUNCTIONS.items()}
KERNELS |= {f"dbias_d{name}": partial(_backward_with_bias, function) for name, function in _PLAIN.items()}
