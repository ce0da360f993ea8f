"""The arithmetic of a step. Every decision is made on the device, and nothing is read back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.transport import Transport
from fp8_distopt.kernels import interface as columns
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.optim import hyper
from fp8_distopt.optim.buffers import Bucket
from fp8_distopt.optim.holdings import Holdings
from fp8_distopt.optim.weights import Fp8Weights
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.graphs import GraphState
from fp8_distopt.runtime.profiler import phase

_CLIP_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def clip_factor(norm: torch.Tensor, max_norm: float | torch.Tensor) -> torch.Tensor:
    return (max_norm / (norm + _CLIP_EPS)).clamp(max=1.0)


class Update:
    """Tensors named per parameter have one element for each entry, frozen ones included."""

    def __init__(self, held: Holdings, mesh: Mesh, kernels: Kernels, captures: GraphState) -> None:
        entries, buckets, squares = held.entries, held.buckets, held.squares
        self._held, self._world, self._kernels, self._captures = held, mesh.world, kernels, captures
        self._counts_in_norm = mesh.replicas.rank == 0
        self._agreeing = [(b, b.weights) for b in buckets if isinstance(b.weights, Fp8Weights) and b.agrees]

        def per_parameter(values: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            return torch.tensor(values, dtype=dtype, device=squares.device)

        self._group = per_parameter([entry.group for entry in entries], torch.int32)
        self._trainable = per_parameter([entry.kind.trainable for entry in entries], squares.dtype)
        self._trainable_count = sum(entry.kind.trainable for entry in entries)
        self._totals = squares.new_zeros(1 + len(entries))  # the sum of squares, then "used"
        self._coefficients = {
            dtype: squares.new_zeros(len(entries), columns.COEFFICIENTS, dtype=dtype)
            for dtype in (torch.float32, squares.dtype)
        }
        self._squares_of = squares.split([len(bucket.shard.owners) for bucket in buckets]) if buckets else ()

        self.decoupled = True  # if not, the decay joins the gradient, as in torch's Adam
        self.max_norm = squares.new_full((), math.inf)
        self.grad_norm = squares.new_zeros(())
        self.skipped_steps = squares.new_zeros((), dtype=torch.int64)

    def tables(self) -> list[torch.Tensor]:
        own = [value for value in vars(self).values() if isinstance(value, torch.Tensor)]
        return [*own, *self._coefficients.values()]

    def counters(self) -> dict[str, Any]:
        return {"skipped_steps": int(self.skipped_steps), "grad_norm": float(self.grad_norm)}

    def restore_counters(self, counters: Mapping[str, Any]) -> None:
        self.skipped_steps.fill_(counters.get("skipped_steps", 0))
        self.grad_norm.copy_(torch.tensor(counters.get("grad_norm", 0.0), dtype=self.grad_norm.dtype))

    @property
    def squares_sum(self) -> torch.Tensor:
        """Of the last step's gradients as summed, before any factor."""
        return self._totals.select(0, 0)

    def prepare(
        self,
        used: set[int],
        hyper_table: torch.Tensor,
        unscale: torch.Tensor | None = None,
        job: Transport | None = None,
    ) -> None:
        """Collective. Takes the norm, decides whether to skip, and works out the coefficients.

        `job` reaches the ranks that hold the rest of the model. They all skip together.
        """
        squares = self.measure()
        squares_sum, used_anywhere = self.squares_sum, self._totals.narrow(0, 1, len(self._held.steps))
        if self._counts_in_norm:
            squares_sum.copy_(squares.sum())
        else:
            squares_sum.zero_()
        self._write_flags(used_anywhere, used)
        with phase("all-reduce the norm"):
            self._world.all_reduce(self._totals, "sum")

        ranks = self._world.size
        self.grad_norm.copy_(squares_sum.sqrt() / ranks)
        if unscale is not None:
            self.grad_norm.mul_(unscale)
        if job is not None:
            poison = self.grad_norm * 0  # NaN unless the norm is finite
            job.all_reduce(poison, "sum")
            self.grad_norm.add_(poison)
        finite = self.grad_norm < math.inf
        active = (used_anywhere > 0) & finite
        self.skipped_steps.add_(~finite)
        clip = clip_factor(self.grad_norm, self.max_norm)
        self.advance(hyper_table, active, (clip if unscale is None else clip * unscale) / ranks)

    def measure(self) -> torch.Tensor:
        """The sum of squares of each chunk of this rank's shards."""
        for bucket, squares in zip(self._held.buckets, self._squares_of, strict=True):
            with phase("norm", bucket.number):
                self._kernels.sum_squares(bucket.shard.grad, squares)
        return self._held.squares

    def advance(self, hyper_table: torch.Tensor, active: torch.Tensor, grad_scale: torch.Tensor) -> None:
        """Counts a step for the active parameters, and works out its coefficients."""
        self._held.steps.add_(active)
        self._write_coefficients(hyper_table, active, grad_scale)

    def run(self, bucket: Bucket) -> None:
        coefficients = self._coefficients[bucket.formats.arithmetic]
        with phase("adam", bucket.number):
            self._kernels.adam(bucket.shard, coefficients, self._held.steps, self._held.scales.table)

    def run_fp8(self) -> None:
        """Collective. Adam casts with the old scales; only weights whose scale then moves are cast again."""
        if not self._agreeing:
            return
        scales = self._held.scales
        for _, weights in self._agreeing:
            weights.read_scales()
        scales.before_adam()
        for bucket, _ in reversed(self._agreeing):  # the norm has left the last gradients in the cache
            self.run(bucket)
        with phase("agree on scales"):
            scales.after_adam(self._world)
        for bucket, weights in self._agreeing:
            with phase("recast", bucket.number):
                self._kernels.recast(bucket.shard, scales.table)
            weights.write_scales()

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
            # MPS would read the host's memory later, when it has been freed.
            flags.copy_(on_host, non_blocking=devices.has_pointers(flags.device))

    def _write_coefficients(
        self, hyper_table: torch.Tensor, active: torch.Tensor, grad_scale: torch.Tensor
    ) -> None:
        h = hyper_table.index_select(0, self._group).unbind(1)
        step = self._held.steps.clamp(min=1)
        decay, none = h[hyper.WEIGHT_DECAY], torch.zeros_like(h[hyper.WEIGHT_DECAY])
        values = {
            columns.ACTIVE: active.to(grad_scale.dtype),
            columns.GRAD_SCALE: grad_scale.expand(len(step)),
            columns.MIX1: h[hyper.MIX1],
            columns.BETA2: h[hyper.BETA2],
            columns.MIX2: h[hyper.MIX2],
            columns.DECAY: 1 - h[hyper.LR] * (decay if self.decoupled else none),
            columns.STEP_SIZE: h[hyper.LR] / -torch.expm1(h[hyper.LOG_BETA1] * step),
            columns.DENOM_SCALE: torch.rsqrt(-torch.expm1(h[hyper.LOG_BETA2] * step)),
            columns.EPS: h[hyper.EPS],
            columns.L2: none if self.decoupled else decay,
        }
        table = torch.stack([values[column] for column in range(columns.COEFFICIENTS)], dim=1)
        for coefficients in self._coefficients.values():
            coefficients.copy_(table)
