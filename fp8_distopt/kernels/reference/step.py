"""The optimizer step. Each multiplication and addition rounds by itself, as in the other back ends."""

from __future__ import annotations

import torch

from fp8_distopt.kernels import interface as columns
from fp8_distopt.kernels.interface import Shard
from fp8_distopt.kernels.reference.casts import encode


def sum_squares(grad: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(grad.square().sum(dim=1))


def adopt_outside_writes(master: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The masters, but for elements whose 16-bit weight is no longer their cast."""
    return torch.where(master.to(weight.dtype) == weight, master, weight.to(master.dtype))


def adam(shard: Shard, coefficients: torch.Tensor, amax: torch.Tensor) -> None:
    c = coefficients.index_select(0, shard.owners).unsqueeze(2).unbind(1)  # each [chunks, 1]
    active = c[columns.ACTIVE] != 0
    is_16_bit = shard.weight.element_size() == 2
    master = adopt_outside_writes(shard.master, shard.weight) if is_16_bit else shard.master

    grad = shard.grad * c[columns.GRAD_SCALE]
    exp_avg = shard.exp_avg + (grad - shard.exp_avg) * c[columns.MIX1]
    exp_avg_sq = shard.exp_avg_sq * c[columns.BETA2] + (grad * c[columns.MIX2]) * grad
    denominator = exp_avg_sq.sqrt() * c[columns.DENOM_SCALE] + c[columns.EPS]
    master = master * c[columns.DECAY] - (exp_avg * c[columns.STEP_SIZE]) / denominator

    _write_where(active, shard.exp_avg, exp_avg)
    _write_where(active, shard.exp_avg_sq, exp_avg_sq)
    _write_where(active, shard.master, master)
    if is_16_bit:
        _write_where(active, shard.weight, master.to(shard.weight.dtype))
    elif shard.fp8_format is not None:
        _write_where(active, shard.weight, encode(master * c[columns.CAST_SCALE], shard.fp8_format))
        chunk_amax = torch.where(active.squeeze(1), master.abs().amax(dim=1), 0.0)
        amax.scatter_reduce_(0, shard.owners.long(), chunk_amax, "amax")


def recast(shard: Shard, multipliers: torch.Tensor) -> None:
    assert shard.fp8_format is not None
    multiplier = multipliers.index_select(0, shard.owners).unsqueeze(1)
    _write_where(multiplier != 0, shard.weight, encode(shard.master * multiplier, shard.fp8_format))


def _write_where(condition: torch.Tensor, target: torch.Tensor, values: torch.Tensor) -> None:
    target.copy_(torch.where(condition, values, target))
