"""`DistributedAdam`, the optimizer that users hold."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import ParamsT

from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.comm.transport import Transport
from fp8_distopt.errors import ConfigError, RankMismatchError, UsageError
from fp8_distopt.optim import state, state_dicts
from fp8_distopt.optim.containers import NoState, ParamGroup, require_same_members
from fp8_distopt.optim.engine import Engine, Options
from fp8_distopt.optim.grad_sync import Call
from fp8_distopt.optim.hyper import FIXED_OPTIONS, IDLE_OPTIONS, positive_or_none, read_group, write_number
from fp8_distopt.optim.memory import MemoryReport, memory_report
from fp8_distopt.optim.regroup import regroup
from fp8_distopt.optim.replicas import differing_weight
from fp8_distopt.precision import Precision, resolve_precision
from fp8_distopt.runtime import devices

_LARGEST_NORM = torch.finfo(torch.float32).max


class DistributedAdam(torch.optim.Optimizer):
    """AdamW on the rank-averaged gradients, with its state sharded over the ranks. It replaces DDP.

    Building it is collective, and gives every rank the weights of the group's first rank.

    Args:
        params, lr, betas, eps, weight_decay: As in `torch.optim.AdamW`.
        model: Names the parameters, orders the buckets, and lets the all-gather overlap the next forward.
        process_group: The data-parallel ranks. By default all ranks, or this process if there is no group.
        max_grad_norm: Clips the global gradient norm.
        bucket_cap_mb: MiB of gradients per bucket. The default grows with the rank count.
        precision: How gradients and state are stored and sent. A parameter group may have its own.
        shard_grads: Keep only this rank's shard of the gradients. Every backward then communicates.
        shard_size: Shard over this many consecutive ranks, and replicate across such sets. By default all.
        overlap_grad_sync: Reduce-scatter each bucket during backward, as soon as it is full.
        overlap_param_sync: Let the all-gather outlast `step()`. Needs `model`.
        kernels: A kernel back end, or "auto" for the device's fastest.
        transport: "auto", "native" for the back end's own, "staged" through the host, or a `Transport`.
        check_replicas_every: Call `check_replicas()` before every so many steps.
        adamw_options: AdamW's other keywords. Those that would change its arithmetic are refused.
    """

    _step_supports_amp_scaling = True  # a GradScaler then leaves the skipping to step()

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        model: nn.Module | None = None,
        process_group: dist.ProcessGroup | None = None,
        max_grad_norm: float | None = None,
        bucket_cap_mb: float | None = None,
        precision: str | Precision = "full",
        shard_grads: bool = False,
        shard_size: int | None = None,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = True,
        kernels: str = "auto",
        transport: str | Transport = "auto",
        check_replicas_every: int | None = None,
        **adamw_options: Any,
    ) -> None:
        hyperparameters = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        for option in adamw_options.keys() - {*FIXED_OPTIONS, *IDLE_OPTIONS}:
            raise TypeError(f"DistributedAdam got an unexpected keyword argument {option!r}")
        read_group(hyperparameters | adamw_options, device=None)
        super().__init__(params, hyperparameters | {"precision": precision})
        if not any(group["params"] for group in self.param_groups):
            raise ConfigError("Every parameter group is empty. Pass at least one parameter.")
        if model is not None and not isinstance(model, nn.Module):
            raise ConfigError(
                f"model= is a {type(model).__name__}. Pass one torch.nn.Module, or a ModuleList."
            )
        for group in self.param_groups:
            read_group(group, device=None)
        resolve_precision(precision)
        positive_or_none("max_grad_norm", max_grad_norm)
        options = Options(
            positive_or_none("bucket_cap_mb", bucket_cap_mb),
            shard_grads,
            shard_size,
            overlap_grad_sync,
            overlap_param_sync,
            kernels,
            transport,
            check_replicas_every,
        )

        self._built = engine = self._make_engine(model, process_group, options)
        weakref.finalize(self, engine.release, "it was dropped, or the program is ending")
        self._check_replicas_every, self._steps_taken = check_replicas_every, 0
        self.max_grad_norm = max_grad_norm
        self._present_groups()

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Updates the weights, unless a gradient is non-finite, and consumes the gradients."""
        engine = self._engine
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._follow_the_program()
            engine.update.prepare(engine.hooks.consume(), engine.hyper.table, self._unscale())
            engine.loss_scale.report(engine.update.grad_norm)
            engine.update_and_gather()
            if self._optimizer_step_post_hooks:  # they mostly read the new weights
                engine.params.wait_for_all()
        return loss

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients since the last step. No bucket is zeroed: the next ones overwrite them."""
        engine = self._engine
        engine.loss_scale.forget()
        if set_to_none:
            engine.hooks.discard_all()
            for entry in engine.stateless:
                entry.param.grad = None
        else:
            for entry in engine.entries:
                if entry.param.grad is not None:
                    entry.param.grad.detach().zero_()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backwards in here only accumulate. The next backward outside, or `step()`, sends the sum.

        With `shard_grads` there is nowhere to accumulate, so they communicate all the same.
        """
        engine = self._engine
        was_paused, engine.grads.paused = engine.grads.paused, True
        try:
            yield
        finally:
            if hasattr(engine, "grads"):
                engine.grads.paused = was_paused

    @property
    def grad_norm(self) -> torch.Tensor:
        """The last step's global gradient norm, before clipping. A 0-d tensor on the device."""
        return self._engine.update.grad_norm.clone()

    @property
    def skipped_steps(self) -> torch.Tensor:
        """How many steps were dropped as non-finite. A 0-d tensor on the device."""
        return self._engine.update.skipped_steps.clone()

    @property
    def max_grad_norm(self) -> float | None:
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self._max_grad_norm = positive_or_none("max_grad_norm", value)
        write_number(self._engine.update.max_norm, min(self._max_grad_norm or math.inf, _LARGEST_NORM))

    def wait_for_params(self) -> None:
        """Ends any gather in flight. Only a reference to a weight kept across `step()` needs this."""
        self._engine.params.wait_for_all()

    @torch.no_grad()
    def full_state(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """Collective. Copies of "master", "exp_avg" and "exp_avg_sq" in the parameter's shape, and "step"."""
        engine = self._engine
        if (entry := engine.entry_of.get(id(param))) is None:
            raise UsageError(
                "This tensor is not one of the optimizer's parameters. Pass the parameter itself."
            )
        if not entry.kind.trainable:
            raise UsageError(f"'{entry.name}' is frozen or an integer, so it has no optimizer state.")
        return state.gather_one(engine, entry)

    @torch.no_grad()
    def check_replicas(self) -> None:
        """Collective. Raises on every rank, naming the parameter, unless all ranks hold the same weights."""
        engine = self._engine
        if engine.captures.active:
            raise UsageError(
                "A CUDA graph cannot compare the replicas. Leave check_replicas_every out, and call "
                "check_replicas() between replays."
            )
        engine.hooks.meet(Call.CHECK_REPLICAS)
        engine.params.wait_for_all()
        if difference := differing_weight(engine.mesh.control, ((e.name, e.param) for e in engine.entries)):
            raise RankMismatchError(
                f"The replicas differ. {difference} Make every write to a weight on all ranks alike. "
                "If nothing wrote to it, suspect that rank's hardware, and resume from a checkpoint."
            )

    def memory_report(self) -> MemoryReport:
        """Bytes held on this rank per kind of buffer, and bytes sent per step."""
        engine = self._engine
        return memory_report(
            engine.held, [engine.hyper.table, *engine.update.tables()], engine.mesh.staging_bytes()
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective. The buckets are laid out anew, and keep their state and gradients."""
        if not hasattr(self, "_built"):
            return super().add_param_group(param_group)
        engine = self._engine
        engine.hooks.meet(Call.REGROUP)
        self._require_untouched_containers()
        count = len(self.param_groups)
        try:
            with fail_together(engine.mesh.control):
                super().add_param_group(param_group)
                read_group(param_group, device=None)
                resolve_precision(param_group["precision"])
            regroup(engine, self.param_groups, engine.waking())
        except BaseException:
            del self.param_groups[count:]
            raise
        self._present_groups()

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """This rank's shard of the state, copied to the CPU. It loads only where that shard belongs."""
        return self._hooked_state_dict(state_dicts.local_state_dict)

    def full_state_dict(self, *, keep: bool = True) -> dict[str, Any]:
        """Collective. The whole state on the CPU, in `torch.optim.AdamW`'s format plus masters.

        A rank that passes `keep=False` only hands over its shard, and gets an empty dict.
        """
        self._engine.hooks.meet(Call.FULL_STATE_DICT)
        if not keep:
            with torch.no_grad():
                return state_dicts.full_state_dict(self._engine, self.param_groups, keep=False)
        return self._hooked_state_dict(state_dicts.full_state_dict)

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Collective. Takes either kind of state dict, or AdamW's. Saved masters also set the weights."""
        engine = self._engine
        engine.hooks.meet(Call.LOAD_STATE_DICT)
        self._require_untouched_containers()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            shallow_copy = dict(state_dict)
            state_dict = pre_hook(self, shallow_copy) or shallow_copy
        with torch.no_grad():
            self._load(state_dict)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch_xla."):
            raise UsageError(
                "torch_xla would reduce the gradients a second time. Call optimizer.step() in place of "
                "xm.optimizer_step(optimizer)."
            )
        raise UsageError(
            "A DistributedAdam cannot be pickled or copied. Copy the model and build another for it."
        )

    def _make_engine(
        self, model: nn.Module | None, process_group: dist.ProcessGroup | None, options: Options
    ) -> Engine:
        return Engine(self.param_groups, model, process_group, options)

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        state_dicts.load_state_dict(self._engine, self.param_groups, state_dict)

    def _hooked_state_dict(self, make: Callable[[Engine, state_dicts.Groups], Any]) -> dict[str, Any]:
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        self._require_untouched_containers()
        with torch.no_grad():
            result = make(self._engine, self.param_groups)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            result = post_hook(self, result) or result
        return result

    def _present_groups(self) -> None:
        engine = self._engine
        engine.hyper.refresh(self.param_groups)
        self.state = NoState.of(engine.entries)  # type: ignore[assignment]
        for number, group in enumerate(self.param_groups):
            if not isinstance(group, ParamGroup):
                on_change = partial(engine.assign_settings, number)
                self.param_groups[number] = ParamGroup(group, on_change, engine.wait_for_params)

    def _require_untouched_containers(self) -> None:
        if not isinstance(self.state, NoState):
            NoState().refuse()
        for group in self.param_groups:
            if isinstance(group, ParamGroup):
                group.follow_given()
        require_same_members(self.param_groups, self._engine.members)

    def _follow_the_program(self) -> None:
        """Takes in what was done to the parameters and to this object since the last step."""
        engine = self._engine
        devices.require_supported_mode(engine.device, stepping=True)
        engine.settle_weights()
        engine.warn_of_strays()
        self._require_untouched_containers()
        self._take_in_unfrozen()
        self._steps_taken += 1
        if (every := self._check_replicas_every) and (
            self._steps_taken % every == 0 or engine.captures.active
        ):
            self.check_replicas()
        engine.captures.note_step()
        engine.hyper.refresh(self.param_groups)

    def _take_in_unfrozen(self) -> None:
        """Collective, if a parameter without state now trains."""
        engine = self._engine
        if waking := engine.waking():
            engine.hooks.meet(Call.REGROUP)
            regroup(engine, self.param_groups, waking)

    def _unscale(self) -> torch.Tensor | None:
        """The factor that a GradScaler asks for. It sets two attributes for the length of its call."""
        engine = self._engine
        if hasattr(self, "found_inf") and engine.loss_scale.inverse is None and engine.mesh.world.size > 1:
            raise UsageError(
                "The GradScaler saw no gradient from a backward on this rank, so it cannot learn of an "
                "overflow on the others. Run a backward on every rank before scaler.step(). If only newly "
                "unfrozen parameters have gradients, add them with add_param_group() before the forward."
            )
        return engine.loss_scale.factor(getattr(self, "grad_scale", None))

    @property
    def _engine(self) -> Engine:
        self._built.require_alive()
        return self._built
