"""A `DistributedAdam` for frameworks that measure and clip the gradients in calls before `step()`."""

from __future__ import annotations

import math

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.optim.engine import check_max_norm, clip_factor


class DeferredClipAdam(DistributedAdam):
    """Clipping only lowers the threshold of the next step, which takes the norm anyway."""

    _requested_max_norm = math.inf

    def clip_next_step(self, max_norm: float) -> None:
        """Clip the present gradients. The request ends when they are consumed or discarded."""
        check_max_norm(max_norm)
        self._requested_max_norm = min(self._pending_max_norm(), float(max_norm))
        self._engine.scale_grads(1.0)  # the engine tracks the request's lifetime, and refuses later gradients

    def has_consumed_gradients(self) -> bool:
        """Whether a step has consumed them, and neither a backward nor `zero_grad()` has followed."""
        engine = self._engine
        return not engine.has_grads() and any(i.param.grad is not None for i in engine.params.stateful)

    @torch.no_grad()
    def gradient_norms(self, scaler: torch.amp.GradScaler | None = None) -> torch.Tensor:
        """Collective. Return each parameter's norm, in the groups' order: averaged, unscaled and clipped.

        `scaler` gives the loss scale, for when its `unscale_()` has not been called.
        """
        engine = self._engine
        engine.add_unfrozen(self.param_groups)
        if self.has_consumed_gradients():
            raise UsageError(
                "step() has consumed the gradients. Measure or clip them before it, or read "
                "optimizer.grad_norm after it."
            )
        norms, max_norm = engine.param_grad_norms(), self._pending_max_norm()
        if scaler is not None and engine.step_state.inverse_loss_scale is None:
            norms /= scaler.scale(torch.ones((), device=engine.device))
        return norms if max_norm == math.inf else norms * clip_factor(norms.norm(), max_norm)

    def _prepare_step(self) -> None:
        super()._prepare_step()
        self._set_clip_threshold(min(self._pending_max_norm(), self.max_grad_norm or math.inf))

    def _pending_max_norm(self) -> float:
        self._engine.grad_version()  # notices a model.zero_grad(), which ends the request
        return self._requested_max_norm if self._engine.step_state.is_scaled else math.inf
