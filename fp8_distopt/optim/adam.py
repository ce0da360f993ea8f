"""`DistributedAdam`, the optimizer that users hold."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import ParamsT

from fp8_distopt.comm.transport import Transport
from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.optim.containers import NoState, ParamGroup, require_same_members
from fp8_distopt.optim.engine import Engine, Options
from fp8_distopt.optim.hyper import positive_or_none, read_group
from fp8_distopt.optim.memory import MemoryReport, memory_report
from fp8_distopt.optim.state import StateAccess
from fp8_distopt.precision import Precision, resolve_precision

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
        transport: "auto", "native" for the back end's own collectives, or a `Transport`.
    """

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
    ) -> None:
        hyperparameters = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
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
        )

        self._built = engine = Engine(self.param_groups, model, process_group, options)
        weakref.finalize(self, engine.release, "it was dropped, or the program is ending")
        self._state_access = StateAccess(engine)
        self.max_grad_norm = max_grad_norm
        engine.hyper.refresh(self.param_groups)
        self.state = NoState()  # type: ignore[assignment]
        self.param_groups = [
            ParamGroup(group, partial(engine.hyper.assign, number), engine.wait_for_params)
            for number, group in enumerate(self.param_groups)
        ]

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Updates the weights, unless a gradient is non-finite, and consumes the gradients."""
        engine = self._engine
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._follow_the_program()
            engine.update.prepare(engine.hooks.consume(), engine.hyper.table)
            engine.update.run_fp8()
            for bucket in reversed(engine.buckets):  # the order in which forward needs them
                if not bucket.agrees:
                    engine.update.run(bucket)
                engine.params.start(bucket)
            engine.params.end_step()
            if self._optimizer_step_post_hooks:  # they mostly read the new weights
                engine.params.wait_for_all()
            # Makes autograd refuse a graph from before this step, as it does after any optimizer's.
            torch.autograd.graph.increment_version([e.param for e in engine.entries if e.kind.trainable])
        return loss

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients since the last step. Nothing is zeroed: the next ones overwrite them."""
        self._engine.hooks.discard_all()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backwards in here only accumulate. The next backward outside, or `step()`, sends the sum.

        With `shard_grads` there is nowhere to accumulate, so they communicate all the same.
        """
        grads = self._engine.grads
        was_paused, grads.paused = grads.paused, True
        try:
            yield
        finally:
            grads.paused = was_paused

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
        self._engine.update.max_norm.fill_(min(self._max_grad_norm or math.inf, _LARGEST_NORM))

    def wait_for_params(self) -> None:
        """Ends any gather in flight. Only a reference to a weight kept across `step()` needs this."""
        self._engine.params.wait_for_all()

    @torch.no_grad()
    def full_state(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """Collective. Copies of "master", "exp_avg" and "exp_avg_sq" in the parameter's shape, and "step"."""
        self._engine.require_alive()
        return self._state_access.full_state(param)

    def memory_report(self) -> MemoryReport:
        """Bytes held on this rank per kind of buffer, and bytes sent per step."""
        engine = self._engine
        return memory_report(
            engine.held, [engine.hyper.table, *engine.update.tables()], engine.mesh.staging_bytes()
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_built"):
            raise UsageError(
                "The buckets are fixed at construction. Build a new optimizer with all the groups."
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        raise UsageError(
            "DistributedAdam cannot save its state yet. full_state(param) reads one parameter's."
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise UsageError(
            "DistributedAdam cannot load a saved state yet. It adopts weights loaded into the model."
        )

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError(
            "A DistributedAdam cannot be pickled or copied. Copy the model and build another for it."
        )

    def _follow_the_program(self) -> None:
        """Takes in what was done to the parameters and to this object since the last step."""
        engine = self._engine
        engine.catch_up()
        engine.captures.note_step()
        if not isinstance(self.state, NoState):
            NoState().refuse()
        require_same_members(self.param_groups, len(engine.hyper.table), engine.entries)
        engine.hyper.refresh(self.param_groups)

    @property
    def _engine(self) -> Engine:
        self._built.require_alive()
        return self._built
