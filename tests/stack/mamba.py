"""A stand-in for `mamba_ssm`, whose kernels need a GPU: Mamba-2's recurrence in plain torch."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch
import torch.nn.functional as F


class RMSNorm(torch.nn.Module):
    def __init__(self, width, eps, group_size, norm_before_gate, device, dtype):
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(width, device=device, dtype=dtype))

    def forward(self, x):
        groups = x.float().unflatten(-1, (-1, self.group_size))
        return (F.rms_norm(groups, (self.group_size,), eps=self.eps).flatten(-2) * self.weight).to(x.dtype)


def mamba_split_conv1d_scan_combined(projected, weight, bias, dt_bias, A, D, headdim, ngroups, **options):
    """`projected` is [batch, time, channel], and holds the gate, the convolution's input and the steps."""
    heads, length = len(A), projected.shape[1]
    gate, mixed, steps = projected.float().split([heads * headdim, len(weight), heads], dim=-1)
    history = F.pad(mixed, (0, 0, weight.shape[1] - 1, 0)).unfold(1, weight.shape[1], 1)
    mixed = F.silu((history * weight).sum(dim=-1) + bias)
    x = mixed[..., : heads * headdim].unflatten(-1, (heads, headdim))
    B, C = (
        part.unflatten(-1, (ngroups, -1)).repeat_interleave(heads // ngroups, dim=2)
        for part in mixed[..., heads * headdim :].chunk(2, dim=-1)
    )
    steps = F.softplus(steps + dt_bias)
    elapsed = (steps * A).cumsum(dim=1)
    future = torch.ones(length, length, dtype=torch.bool).triu(1).unsqueeze(-1)
    decay = (elapsed.unsqueeze(2) - elapsed.unsqueeze(1)).masked_fill(future, -torch.inf).exp()
    mixing = torch.einsum("bthn,bshn->btsh", C, B) * decay * steps.unsqueeze(1)
    y = torch.einsum("btsh,bshp->bthp", mixing, x) + x * D.reshape(heads, -1)
    return (y.flatten(2) * F.silu(gate)).to(projected.dtype)


def install():
    """Call it before Megatron's Mamba layer is imported."""
    for name in ("", ".ops", ".ops.triton", ".ops.triton.layernorm_gated", ".ops.triton.ssd_combined"):
        module = module_from_spec(ModuleSpec(f"mamba_ssm{name}", None, is_package=True))
        module.__version__, module.RMSNorm = "2.3.0", RMSNorm
        module.mamba_split_conv1d_scan_combined = mamba_split_conv1d_scan_combined
        module.mamba_chunk_scan_combined = lambda: None  # only inference calls it
        sys.modules[module.__name__] = module
