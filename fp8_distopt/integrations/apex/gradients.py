"""The methods of Apex's `DistributedFusedAdam` that sum, measure, scale and consume the gradients."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.amp.grad_scaler import OptState

from fp8_distopt.errors import UsageError
from fp8_distopt.integrations.apex.options import OptionError, require_two_norm
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.engine import Stage, check_max_norm, clip_factor
from fp8_distopt.runtime.torch_private import disable_dynamo, scaler_scale, scaler_state

Params = Iterable[torch.Tensor] | torch.Tensor


class ApexGradientMethods(DistributedAdam):
    """The base of `DistributedFusedAdam`, which sets the attributes below."""

    adam_w_mode: bool
    average_grad_sync: bool
    overlap_grad_sync: bool
    contiguous_grad_buffer: bool
    _norms_span_job = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Norms before any factor, by the indices of the parameters. As in Apex, None is the last one taken.
        self._norms: dict[frozenset[int] | None, torch.Tensor] = {}
        self._norms_version: object = None
        self._viewed: set[int] = set()  # parameters whose gradient buffers the program may add to
        self._complete: set[int] = set()  # parameters whose gradients the program has declared complete
        self._no_sync_depth, self._last_backward_is_next = 0, False
        super().__init__(*args, **kwargs)
        self._update_grad_sync()

    def _finalize_buckets(self) -> None:
        """Apply the `init_params` calls so far, with defaults for the rest. Collective if buckets change."""
        raise NotImplementedError

    @disable_dynamo
    def step(
        self, closure: Callable[[], Any] | None = None, *, grad_scaler: torch.amp.GradScaler | None = None
    ) -> Any:
        """Collective. Update the weights, unless a gradient is non-finite, and consume the gradients."""
        self._engine.require_alive()
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._finalize_buckets()
        engine, factors = self._engine, list[float | torch.Tensor]()
        record = scaler_state(grad_scaler, self) if grad_scaler and grad_scaler.is_enabled() else {}
        if grad_scaler and record.get("stage") is OptState.READY:
            factors.append(_inverse_scale(grad_scaler))
        self._rule.decoupled = self.adam_w_mode
        self._run_phases(*factors, *([] if self.average_grad_sync else [engine.ranks]))
        record["found_inf_per_device"] = _overflow_flags(engine.state.last_norm) if record else {}
        if not self._norms_span_job:  # NeMo's norm leaves out tensor-parallel copies, so keep it
            self._norms.pop(None, None)
        self._begin_iteration()
        return loss

    @disable_dynamo
    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = False) -> None:
        """Discard the gradients, and any factor on them. `set_to_none` changes nothing."""
        self._engine.zero_grad()
        self._engine.prepare_main_grads()
        self._begin_iteration()

    @contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Backwards in here only accumulate, always straight into the buckets."""
        self._engine.require_alive()
        self._no_sync_depth += 1
        self._update_grad_sync()
        try:
            yield
        finally:
            self._no_sync_depth -= 1
            self._last_backward_is_next = True
            self._update_grad_sync()

    @torch.no_grad()
    def grad_buffer_view(self, param: torch.Tensor) -> torch.Tensor:
        """View the gradient in its bucket. Additions count from `zero_grad` until the bucket is reduced."""
        if not self.contiguous_grad_buffer:
            raise UsageError("grad_buffer_view() needs contiguous_grad_buffer=True. Pass it when building.")
        self._finalize_buckets()
        (info,) = self._infos_of(param)
        if not info.has_state:
            raise UsageError(f"'{info.name}' is frozen, so it has no gradient buffer. Leave it out.")
        self._viewed.add(info.index)
        self._update_grad_sync()
        return self._engine.grad_view(info, fused=True)

    @torch.no_grad()
    def grad_sync(self) -> None:
        """Collective. Sum the gradients so far. More may follow."""
        self._finalize_buckets()
        self._engine.finish_grad_sync(for_step=False)

    @torch.no_grad()
    def grad_norm(  # type: ignore[override]
        self, parameters: Params | None = None, norm_type: float = 2.0, force: bool = False
    ) -> torch.Tensor:
        """Return the gradient norm. It is cached until the gradients change. Only a miss is collective."""
        require_two_norm(norm_type)
        engine, norms = self._engine, self._norms
        self._finalize_buckets()
        engine.add_unfrozen(self.param_groups)
        chosen = None if parameters is None else frozenset(info.index for info in self._infos_of(parameters))
        if (version := engine.grad_version()) != self._norms_version:
            self._norms_version = version
            norms.clear()
        step = engine.step_state
        if step.stage is Stage.CONSUMED and step.norm_result is not None:
            norms.setdefault(None, step.norm_result.raw_norm)
        if force or chosen not in norms:
            norms[chosen] = norms[None] = engine.grad_norm(chosen, raw=True)
        # After a step, the factor includes the rank count already.
        undo_average = 1 if self.average_grad_sync or step.stage is Stage.CONSUMED else engine.ranks
        return norms[chosen] * (step.factor * undo_average) / engine.ranks

    def clip_grad_norm(
        self, max_norm: float, parameters: Params | None = None, norm_type: float = 2.0
    ) -> torch.Tensor:
        """Return `grad_norm(parameters)`, and clip all gradients by it."""
        check_max_norm(max_norm)
        norm = self.grad_norm(parameters, norm_type)
        self._scale_grads(clip_factor(norm, max_norm))
        return norm

    def unscale_grads(
        self,
        *args: Any,
        inv_scale: torch.Tensor | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> dict[torch.device, torch.Tensor]:
        """Collective. Pass `inv_scale` (also positionally) or `grad_scaler`. Returns the overflow flag."""
        record: dict[str, Any] = {}
        inv_scale = args[0] if inv_scale is None and args else inv_scale
        if grad_scaler is not None and grad_scaler.is_enabled():
            record = scaler_state(grad_scaler, self)
            if record["stage"] is not OptState.READY:
                raise UsageError("These gradients were unscaled or used already. Call scaler.update() first.")
            inv_scale = _inverse_scale(grad_scaler)
        elif inv_scale is None and grad_scaler is None:
            raise OptionError("unscale_grads() got no factor. Pass inv_scale or grad_scaler.")
        flags = _overflow_flags(self.grad_norm())
        self._scale_grads(torch.as_tensor(1.0 if inv_scale is None else inv_scale))
        record.update(found_inf_per_device=flags, stage=OptState.UNSCALED)
        return flags

    def _scale_grads(self, factor: torch.Tensor) -> None:
        if self._engine.step_state.stage is not Stage.CONSUMED:  # or it would apply to the next step
            self._engine.scale_grads(factor)

    def _infos_of(self, params: Params) -> list[ParamInfo]:
        by_id = self._engine.params.by_id
        listed = [params] if isinstance(params, torch.Tensor) else list(params)
        if not all(id(param) in by_id for param in listed):
            raise UsageError(
                f"A tensor was passed that is not managed by this {type(self).__name__}. "
                "Pass only the optimizer's own parameters."
            )
        return [by_id[id(param)] for param in listed]

    def _begin_iteration(self) -> None:
        self._last_backward_is_next = False
        self._complete.clear()
        self._update_grad_sync()

    def _update_grad_sync(self) -> None:
        # Writes to a view go unnoticed, so reduce its bucket only in a backward known to be the last.
        is_safe = not self._viewed or self._last_backward_is_next
        self._engine.set_requires_grad_sync(is_safe and self.overlap_grad_sync and not self._no_sync_depth)


def _inverse_scale(scaler: torch.amp.GradScaler) -> torch.Tensor:
    if (scale := scaler_scale(scaler)) is None:
        raise UsageError("This GradScaler has scaled no loss yet. Call scaler.scale(loss).backward() first.")
    return scale.reciprocal()


def _overflow_flags(norm: torch.Tensor) -> dict[torch.device, torch.Tensor]:
    return {norm.device: (~norm.isfinite()).float()}
