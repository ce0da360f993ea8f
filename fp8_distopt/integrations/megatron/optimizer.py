"""The optimizer that Megatron's training loops hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from megatron.core.optimizer import grad_scaler, optimizer

from fp8_distopt.errors import UsageError
from fp8_distopt.integrations.megatron.checkpoint import Checkpointer
from fp8_distopt.integrations.megatron.wrapper import DistributedDataParallel
from fp8_distopt.optim.chain import ChainedOptimizer
from fp8_distopt.optim.engine import clip_factor
from fp8_distopt.optim.memory import MemoryReport
from fp8_distopt.optim.rules.adamw import AdamW
from fp8_distopt.optim.rules.hyperparameters import read_group

_USE_SHARDED = "Save sharded_state_dict() with megatron.core.dist_checkpointing (--ckpt-format torch_dist)."


class MegatronOptimizer(optimizer.MegatronOptimizer):
    """Made by `get_megatron_optimizer`. It stands for all of Megatron's chained optimizers at once."""

    optimizer: ChainedOptimizer
    is_stub_optimizer = False
    chained_optimizers = ()

    def __init__(
        self, adam: ChainedOptimizer, config: Any, model_chunks: Sequence[DistributedDataParallel]
    ) -> None:
        super().__init__(adam, config)
        self.model_chunks = list(model_chunks)
        self.grad_scaler = _grad_scaler(config)
        self._one = torch.ones(1, dtype=torch.float32, device=adam.device)
        self._unscale = self._one.view(())
        self._norm: torch.Tensor | None = None  # unscaled, from `prepare_grads` until the update
        self._max_norm = 0.0

    def step(self) -> tuple[bool, float | None, int | None]:
        """Collective. Returns whether it stepped, the norm before clipping, and the count of zeros."""
        norm = self._prepare()
        if not math.isfinite(norm):
            return False, None if self.grad_scaler else norm, None
        zeros = self.count_zeros() if self.config.log_num_zeros_in_grad else None
        if norm > getattr(self.config, "grad_norm_skip_threshold", math.inf):
            self._skip_step()
            return False, norm, zeros
        self._max_norm = self.config.clip_grad
        return self.step_with_ready_grads(), norm, zeros

    def prepare_grads(self) -> bool:
        """Collective. True, on every rank, if a gradient was not finite. They are then dropped."""
        return not math.isfinite(self._prepare())

    def get_grad_norm(self) -> float:
        """Collective."""
        return (self._measure() if self._norm is None else self._norm).item()

    def clip_grad_norm(self, clip_grad: float) -> float:
        """Collective. Returns the norm, and leaves the clipping to `step_with_ready_grads`."""
        self._max_norm = clip_grad
        return self.get_grad_norm()

    def count_zeros(self) -> int:
        return int(self.optimizer.count_zeros())

    def step_with_ready_grads(self) -> bool:
        for group in self.param_groups:  # also those without parameters here, so that all ranks raise
            read_group(AdamW(), group, self.optimizer.device)
        chain, norm = self.optimizer, self._measure() if self._norm is None else self._norm
        clip = clip_factor(norm, self._max_norm) if self._max_norm > 0 else 1
        chain.scale_grads(self._unscale * clip)
        self._norm, self._max_norm = None, 0.0
        updated = chain.update()
        chain.start_param_sync()
        return updated

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._norm, self._max_norm = None, 0.0
        self.optimizer.zero_grad()

    @property
    def skipped_steps(self) -> int:
        return self.optimizer.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, count: int) -> None:
        self.optimizer.skipped_steps = count

    def get_loss_scale(self) -> torch.Tensor:
        return self.grad_scaler.scale if self.grad_scaler else self._one

    def get_parameters(self) -> list[torch.Tensor]:
        self.wait_for_params()
        return super().get_parameters()

    def wait_for_params(self) -> None:
        """Collective. Complete the gathers."""
        for chunk in self.model_chunks:
            chunk.start_param_sync(force_sync=True)

    # Megatron-Bridge's name for it, after a load. The load has cast the weights from the masters already.
    quantize_and_sync_model_params_from_main_params = wait_for_params

    @torch.no_grad()
    def full_state(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """Collective over the parameter's data-parallel group. As `DistributedAdam.full_state`."""
        return self.optimizer.full_state(param)

    def memory_report(self) -> MemoryReport:
        return self.optimizer.memory_report()

    @torch.no_grad()
    def reload_model_params(self, state_dict: dict[str, Any] | None = None) -> None:
        """Load the masters from `state_dict`, if given. Writes to the weights reach them without this."""
        self.wait_for_params()
        if state_dict is not None:
            self._checkpoint().load_masters(state_dict)

    def state_dict(self) -> dict[str, Any]:
        """As with Megatron's distributed optimizer: the groups and the loss scale, but no tensors."""
        if not self.config.use_distributed_optimizer:  # the caller would take it for the whole state
            raise UsageError(f"state_dict() cannot hold the state, which is sharded. {_USE_SHARDED}")
        return self._checkpoint().settings(self.param_groups)

    @torch.no_grad()
    def sharded_state_dict(
        self,
        model_sharded_state_dict: dict[str, Any],
        is_loading: bool = False,
        metadata: dict[str, Any] | None = None,
    ) -> dict[Any, Any]:
        """Collective. Always in the fully reshardable layout, which a save records in `metadata`."""
        return self._checkpoint().sharded_state_dict(model_sharded_state_dict, is_loading, metadata)

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[Any, Any]) -> None:
        """Collective. Saved masters also set the weights."""
        self._checkpoint().load_state_dict(state_dict)

    def save_parameter_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"Megatron's legacy checkpoint format 'torch' is not supported. {_USE_SHARDED}")

    load_parameter_state = save_parameter_state

    def offload_to_cpu(self) -> NoReturn:
        raise UsageError("offload_to_cpu is not supported: the state never moves. Try precision='compact'.")

    restore_from_cpu = offload_to_cpu

    @property
    def state(self) -> NoReturn:
        raise UsageError("optimizer.state is not used: the state is sharded. Read it with full_state(param).")

    def _checkpoint(self) -> Checkpointer:
        return Checkpointer(self.optimizer, self.model_chunks, self.config, self.grad_scaler)

    def _measure(self) -> torch.Tensor:
        for chunk in self.model_chunks:
            chunk.require_finalized()
        # Kept for the update, because the scaler may change its scale before then.
        self._unscale = (self.grad_scaler.inv_scale if self.grad_scaler else self._one).view(())
        return self.optimizer.grad_norm() * self._unscale

    def _prepare(self) -> float:
        self._norm = self._measure()
        norm = self._norm.item()
        if self.grad_scaler:
            self.grad_scaler.update(not math.isfinite(norm))
        if not math.isfinite(norm):
            self._skip_step()
            if any(chunk.ddp_config.check_for_nan_in_grad for chunk in self.model_chunks):
                raise UsageError(
                    f"The gradient norm is {norm}, and check_for_nan_in_grad is set. The step changed "
                    "nothing. Turn that check off to skip such steps and train on."
                )
        return norm

    def _skip_step(self) -> None:
        self._norm, self._max_norm = None, 0.0
        self.optimizer.skip_step()


def _grad_scaler(config: Any) -> Any:
    if config.loss_scale:
        return grad_scaler.ConstantGradScaler(config.loss_scale)
    if not config.fp16:
        return None
    return grad_scaler.DynamicGradScaler(
        initial_scale=config.initial_loss_scale,
        min_scale=config.min_loss_scale,
        growth_factor=2.0,
        backoff_factor=0.5,
        growth_interval=config.loss_scale_window,
        hysteresis=config.hysteresis,
    )
