"""A `DistributedAdam` for frameworks that measure and clip the gradients in calls before `step()`."""

from __future__ import annotations

import math
import weakref
from functools import partial

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.norms import check_max_norm, chunk_owners
from fp8_distopt.optim.update import clip_factor


class ClippedAdam(DistributedAdam):
    """A clip is only noted. The step applies it, along with `max_grad_norm`, and then forgets it."""

    _limit = math.inf

    def clip_next_step(self, max_norm: float) -> None:
        """Holds for the gradients at hand, and ends when they are consumed or discarded."""
        check_max_norm(max_norm)
        self._limit = min(self._limit, float(max_norm))
        self._engine.hooks.admit = partial(ClippedAdam._admit, weakref.proxy(self))
        self._engine.hooks.on_cleared = partial(setattr, weakref.proxy(self), "_limit", math.inf)

    def has_spent_gradients(self) -> bool:
        """Whether a step has consumed them, and neither a backward nor `zero_grad()` has followed."""
        engine = self._engine
        engine.hooks.collect()
        is_empty = not (engine.grads.used or engine.grads.has_sent)
        return is_empty and any(entry.param.grad is not None for entry in engine.trained)

    @torch.no_grad()
    def gradient_norms(self, scaler: torch.amp.GradScaler | None = None) -> torch.Tensor:
        """Collective. Each parameter's, in the groups' order: rank-averaged, unscaled, and clipped so far.

        `scaler` tells the loss scale, for when its `unscale_()` has not been called.
        """
        engine = self._engine
        self._take_in_unfrozen()
        if self.has_spent_gradients():
            raise UsageError(
                "step() has consumed the gradients. Measure or clip them before it, or read "
                "optimizer.grad_norm after it."
            )
        engine.hooks.sum_so_far()
        squares = engine.update.measure()
        sums = squares.new_zeros(len(engine.entries))
        if engine.buckets and engine.mesh.replicas.rank == 0:
            sums.index_add_(0, chunk_owners(engine), squares)
        engine.mesh.world.all_reduce(sums, "sum")
        norms = sums.sqrt() / engine.mesh.world.size
        if (inverse := engine.loss_scale.inverse) is not None:
            norms *= inverse
        elif scaler is not None:
            norms /= scaler.scale(torch.ones((), device=engine.device))
        return norms if self._limit == math.inf else norms * clip_factor(norms.norm(), self._limit)

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._limit = math.inf

    def _follow_the_program(self) -> None:
        super()._follow_the_program()
        if self._limit != math.inf:
            self._engine.hooks.reconcile()
        limit, self._limit = min(self._limit, self.max_grad_norm or math.inf), math.inf
        self._engine.update.max_norm.fill_(min(limit, torch.finfo(torch.float32).max))

    def _admit(self, entry: Entry) -> None:
        if self._limit != math.inf and self._built.grads.used:
            raise UsageError(
                f"A gradient of '{entry.name}' arrived after the gradients had been clipped. Clip only "
                "after the last backward of a step: in Accelerate, under `if accelerator.sync_gradients`."
            )
        self._limit = math.inf  # model.zero_grad() has discarded what any clip was for
