"""The arithmetic of a step. Every decision is made on the device, and nothing is read back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from fp8_distopt.comm.transport import Transport
from fp8_distopt.kernels import interface as columns
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.optim import hyper
from fp8_distopt.optim.buffers import Bucket
from fp8_distopt.optim.capture import Captures
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.recipes import scale_from_amax

_CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class Update:
    """Tensors named per parameter have one element for each entry, frozen ones included."""

    def __init__(
        self,
        entries: Sequence[Entry],
        buckets: Sequence[Bucket],
        scales: torch.Tensor,
        transport: Transport,
        kernels: Kernels,
        captures: Captures,
    ) -> None:
        device = scales.device
        has_fp64 = any(bucket.grads.dtype == torch.float64 for bucket in buckets)
        dtype = torch.float64 if has_fp64 else torch.float32
        self._buckets, self._transport, self._kernels = buckets, transport, kernels
        self._fp8_buckets = [bucket for bucket in buckets if bucket.shard.fp8_format]
        self._scales, self._captures = scales, captures

        def per_parameter(values: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        formats = [entry.kind.fp8_format for entry in entries]
        self._group = per_parameter([entry.group for entry in entries], torch.int32)
        self._max_exponent = per_parameter([fmt.max_exponent if fmt else 0 for fmt in formats], torch.int32)
        self._is_fp8 = self._max_exponent != 0
        self._trainable = per_parameter([entry.kind.trainable for entry in entries], dtype)
        self._trainable_count = sum(entry.kind.trainable for entry in entries)
        self._amax = scales.new_zeros(len(entries))
        self._totals = scales.new_zeros(1 + len(entries), dtype=dtype)  # the sum of squares, then "used"
        self._coefficients = {
            state_dtype: scales.new_zeros(len(entries), columns.COEFFICIENTS, dtype=state_dtype)
            for state_dtype in (torch.float32, dtype)
        }
        chunks = [len(bucket.shard.owners) for bucket in buckets]
        self._squares = scales.new_zeros(sum(chunks), dtype=dtype)
        self._squares_of = self._squares.split(chunks) if chunks else ()

        self.steps = scales.new_zeros(len(entries), dtype=torch.int64)
        self.max_norm = scales.new_full((), math.inf, dtype=dtype)
        self.grad_norm = scales.new_zeros((), dtype=dtype)
        self.skipped_steps = scales.new_zeros((), dtype=torch.int64)

    def tables(self) -> list[torch.Tensor]:
        own = [value for value in vars(self).values() if isinstance(value, torch.Tensor)]
        return [*own, *self._coefficients.values()]

    def reduced_bytes(self) -> int:
        return self._totals.nbytes + (self._amax.nbytes if self._fp8_buckets else 0)

    def prepare(self, used: set[int], hyper_table: torch.Tensor) -> None:
        """Collective. Takes the norm, decides whether to skip, and works out the coefficients."""
        for bucket, squares in zip(self._buckets, self._squares_of, strict=True):
            self._kernels.sum_squares(bucket.shard.grad, squares)
        squares_sum, used_anywhere = self._totals.select(0, 0), self._totals.narrow(0, 1, len(self.steps))
        squares_sum.copy_(self._squares.sum())
        self._write_flags(used_anywhere, used)
        self._transport.all_reduce(self._totals, "sum")

        ranks = self._transport.size
        self.grad_norm.copy_(squares_sum.sqrt() / ranks)
        finite = self.grad_norm < math.inf
        active = (used_anywhere > 0) & finite
        self.skipped_steps.add_(~finite)
        self.steps.add_(active)
        clip = (self.max_norm / (self.grad_norm + _CLIP_EPS)).clamp(max=1.0)
        self._write_coefficients(hyper_table, active, clip / ranks)

    def run(self, bucket: Bucket) -> None:
        self._kernels.adam(bucket.shard, self._coefficients[bucket.shard.master.dtype], self._amax)

    def run_fp8(self) -> None:
        """Collective. Adam casts with the old scales; only weights whose scale then moves are cast again."""
        if not self._fp8_buckets:
            return
        self._amax.zero_()
        for bucket in self._fp8_buckets:
            self.run(bucket)
        self._transport.all_reduce(self._amax.view(torch.int32), "max")  # as integers, NaN wins
        active = self._coefficients[torch.float32].select(1, columns.ACTIVE) != 0
        scales = torch.where(
            active & self._is_fp8, scale_from_amax(self._amax, self._max_exponent), self._scales
        )
        multipliers = torch.where(scales != self._scales, scales.reciprocal(), 0.0)
        self._scales.copy_(scales)
        for bucket in self._fp8_buckets:
            self._kernels.recast(bucket.shard, multipliers)

    def _write_flags(self, flags: torch.Tensor, used: set[int]) -> None:
        if len(used) == self._trainable_count:
            flags.copy_(self._trainable)
        elif self._captures.active:  # a graph cannot hold a copy from pageable memory
            start = 0
            for is_used, run in itertools.groupby(index in used for index in range(len(flags))):
                length = len(list(run))
                flags.narrow(0, start, length).fill_(is_used)
                start += length
        else:
            on_host = torch.tensor([index in used for index in range(len(flags))], device="cpu")
            flags.copy_(on_host, non_blocking=True)

    def _write_coefficients(
        self, hyper_table: torch.Tensor, active: torch.Tensor, grad_scale: torch.Tensor
    ) -> None:
        h = hyper_table.index_select(0, self._group).unbind(1)
        step = self.steps.clamp(min=1)
        values = {
            columns.ACTIVE: active.to(grad_scale.dtype),
            columns.GRAD_SCALE: grad_scale.expand(len(step)),
            columns.MIX1: h[hyper.MIX1],
            columns.BETA2: h[hyper.BETA2],
            columns.MIX2: h[hyper.MIX2],
            columns.DECAY: 1 - h[hyper.LR] * h[hyper.WEIGHT_DECAY],
            columns.STEP_SIZE: h[hyper.LR] / -torch.expm1(h[hyper.LOG_BETA1] * step),
            columns.DENOM_SCALE: torch.rsqrt(-torch.expm1(h[hyper.LOG_BETA2] * step)),
            columns.EPS: h[hyper.EPS],
            columns.CAST_SCALE: self._scales.reciprocal().to(grad_scale.dtype),
        }
        table = torch.stack([values[column] for column in range(columns.COEFFICIENTS)], dim=1)
        for coefficients in self._coefficients.values():
            coefficients.copy_(table)
