"""The optimizer step. Each multiplication and addition rounds by itself, as in the other back ends."""

from __future__ import annotations

import torch

from fp8_distopt.kernels import formats
from fp8_distopt.kernels import interface as columns
from fp8_distopt.kernels.formats import GRANULE
from fp8_distopt.kernels.interface import RoundingSeed, ScaleTable, Shard
from fp8_distopt.kernels.reference import noise, state
from fp8_distopt.kernels.reference.codec import encode
from fp8_distopt.kernels.scales import scale_from_amax, to_e8m0
from fp8_distopt.layout import CHUNK
from fp8_distopt.runtime.bits import floor_divide, largest_magnitude, magnitude_bits


def sum_squares(grad: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(grad.to(torch.promote_types(grad.dtype, torch.float32)).square().sum(dim=1))


def adam(shard: Shard, coefficients: torch.Tensor, steps: torch.Tensor, table: ScaleTable) -> None:
    c = coefficients.index_select(0, shard.owners).unsqueeze(2).unbind(1)  # each [chunks, 1]
    active = c[columns.ACTIVE] != 0
    old, exp_avg, exp_avg_sq = state.decode(shard)

    grad = shard.grad * c[columns.GRAD_SCALE]
    grad = torch.where(c[columns.L2] != 0, grad + old * c[columns.L2], grad)
    exp_avg = exp_avg + (grad - exp_avg) * c[columns.MIX1]
    exp_avg_sq = exp_avg_sq * c[columns.BETA2] + (grad * c[columns.MIX2]) * grad
    denominator = exp_avg_sq.sqrt() * c[columns.DENOM_SCALE] + c[columns.EPS]
    master = old * c[columns.DECAY] - (exp_avg * c[columns.STEP_SIZE]) / denominator

    writer = _Writer(shard, active, RoundingSeed(shard.owners, shard.places, steps, 0))
    writer.write_moments(exp_avg, exp_avg_sq)
    master = writer.write_master(master, old)
    if shard.fp8_format is not None:
        _cast_fp8(shard, master, active, table)


def recast(shard: Shard, table: ScaleTable) -> None:
    assert shard.fp8_format is not None
    multipliers = _multipliers(table, _slots(shard, table)).unsqueeze(2)
    codes = encode(_granules(state.decode(shard)[0]) * multipliers, shard.fp8_format)
    _write_where(multipliers != 0, _granules(shard.weight), codes)


class _Writer:
    def __init__(self, shard: Shard, active: torch.Tensor, seed: RoundingSeed) -> None:
        self._shard, self._active, self._seed = shard, active, seed

    def write_moments(self, exp_avg: torch.Tensor, exp_avg_sq: torch.Tensor) -> None:
        shard = self._shard
        for target, values, encode_scaled, column in (
            (shard.exp_avg, exp_avg, state.encode_exp_avg, formats.EXP_AVG),
            (shard.exp_avg_sq, exp_avg_sq, state.encode_exp_avg_sq, formats.EXP_AVG_SQ),
        ):
            if target.dtype == torch.bfloat16:
                values = state.round_to_bf16(values, noise.for_chunks(self._seed, column))
            elif not target.is_floating_point():
                values, scale = encode_scaled(values, noise.for_chunks(self._seed, column))
                _write_where(self._active, shard.state_scales.narrow(1, column, 1), scale)
            _write_where(self._active, target, values)

    def write_master(self, master: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        """Writes a 16-bit weight too. Returns the master as stored."""
        shard, stored = self._shard, master
        if shard.weight.itemsize == 2:
            weight = master.to(shard.weight.dtype)
            if shard.master.dtype == torch.int16:
                weight, stored = state.split(state.step_off_ties(master, old))
            _write_where(self._active, shard.weight, weight)
        elif shard.master.dtype == torch.int16:
            stored, scale = state.encode_master(master, noise.for_chunks(self._seed, formats.MASTER))
            _write_where(self._active, shard.state_scales.narrow(1, formats.MASTER, 1), scale)
            master = stored * scale
        _write_where(self._active, shard.master, stored)
        return master


def _cast_fp8(shard: Shard, master: torch.Tensor, active: torch.Tensor, table: ScaleTable) -> None:
    assert shard.fp8_format is not None
    if shard.own_scales is not None:
        groups = master.view(*shard.own_scales.shape, -1)
        scales = scale_from_amax(largest_magnitude(groups, 2), shard.fp8_format.max_exponent)
        _write_where(active, shard.own_scales, to_e8m0(scales))
        multipliers = scales.reciprocal()
    else:
        groups, slots = _granules(master), _slots(shard, table)
        tops = torch.where(active, magnitude_bits(groups).amax(dim=2), -1)
        table.amax_bits.scatter_reduce_(0, slots.view(-1), tops.view(-1), "amax")
        multipliers = _multipliers(table, slots)
    codes = encode(groups * multipliers.unsqueeze(2), shard.fp8_format)
    _write_where(active, shard.weight, codes.view(-1, CHUNK))


def _slots(shard: Shard, table: ScaleTable) -> torch.Tensor:
    """Of each granule: [chunks, granules]. Padding holds zeros, and counts as the last row."""
    first, rows, width = table.geometry.index_select(0, shard.owners).long().unsqueeze(2).unbind(1)
    granules = CHUNK // GRANULE
    if shard.block is None:
        return first.repeat(1, granules)
    granule = shard.places.unsqueeze(1) * granules + torch.arange(granules, device=first.device)
    row, per_block = torch.minimum(floor_divide(granule, width), rows - 1), shard.block.columns // GRANULE
    return first + row // shard.block.rows * -(-width // per_block) + granule % width // per_block


def _multipliers(table: ScaleTable, slots: torch.Tensor) -> torch.Tensor:
    """Not `take`, which MPS lacks."""
    return table.multipliers.index_select(0, slots.reshape(-1)).view(slots.shape)


def _granules(chunks: torch.Tensor) -> torch.Tensor:
    return chunks.view(len(chunks), -1, GRANULE)


def _write_where(condition: torch.Tensor, target: torch.Tensor, values: torch.Tensor) -> None:
    target.copy_(torch.where(condition, values, target))
