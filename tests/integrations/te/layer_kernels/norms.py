"""LayerNorm and RMSNorm. As the real kernels do, they compute in FP32 and can quantize their output."""

import torch

from tests.integrations.te import kernels


def _rows(tensor):
    return tensor.float().flatten(0, -2)


def _gain(weight, zero_centered):
    return weight.float() + 1 if zero_centered else weight.float()


@torch.no_grad()
def _forward(x, weight, bias, eps, out, quantizer, dtype, zero_centered, mean):
    centered = _rows(x) if mean is None else _rows(x) - mean.unsqueeze(1)
    inverse_std = torch.rsqrt(centered.pow(2).mean(dim=1) + eps)
    y = centered * inverse_std.unsqueeze(1) * _gain(weight, zero_centered)
    y = (y if bias is None else y + bias).to(kernels.DTYPES[dtype.name]).reshape(x.shape)
    if quantizer is not None:
        return kernels.quantize(y, quantizer, out), mean, inverse_std
    return y if out is None else out.copy_(y), mean, inverse_std


def layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, sm_margin, zero_centered):
    mean = _rows(x.detach()).mean(dim=1)
    return _forward(x, weight, bias, eps, out, quantizer, dtype, zero_centered, mean)


def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, sm_margin, zero_centered):
    return _forward(x, weight, None, eps, out, quantizer, dtype, zero_centered, None)


@torch.no_grad()
def layernorm_bwd(grad, x, mean, inverse_std, weight, sm_margin, zero_centered):
    grad_x, grad_weight, grad_bias = torch.ops.aten.native_layer_norm_backward(
        _rows(grad),
        _rows(x),
        x.shape[-1:],
        mean.reshape(-1, 1),
        inverse_std.reshape(-1, 1),
        _gain(weight, zero_centered),
        torch.zeros(weight.shape),
        [True] * 3,
    )
    return grad_x.to(x.dtype).reshape(x.shape), grad_weight.to(weight.dtype), grad_bias.to(weight.dtype)


@torch.no_grad()
def rmsnorm_bwd(grad, x, inverse_std, weight, sm_margin, zero_centered):
    inverse_std = inverse_std.reshape(-1, 1)
    normalized, scaled = _rows(x) * inverse_std, _rows(grad) * _gain(weight, zero_centered)
    grad_x = inverse_std * (scaled - normalized * (scaled * normalized).mean(dim=1, keepdim=True))
    return grad_x.to(x.dtype).reshape(x.shape), (_rows(grad) * normalized).sum(dim=0).to(weight.dtype)


def rmsnorm_bwd_add(grad, x, addend, *more):
    grad_x, grad_weight = rmsnorm_bwd(grad, x, *more)
    return grad_x + addend.reshape(x.shape), grad_weight


KERNELS = {f.__name__: f for f in (layernorm_fwd, layernorm_bwd, rmsnorm_fwd, rmsnorm_bwd, rmsnorm_bwd_add)}
