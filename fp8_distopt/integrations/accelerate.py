"""An `Accelerator` that trains with `DistributedAdam` where the stock one would use DDP and AdamW."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt import ownership
from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.integrations.common import saving, versions
from fp8_distopt.integrations.common.broadcast import broadcast_model
from fp8_distopt.integrations.common.clipped_adam import ClippedAdam
from fp8_distopt.integrations.common.takeover import checked_options, take_over
from fp8_distopt.optim.state.model_state import narrow_storages
from fp8_distopt.runtime.torch_private import parameter_dict, state_dict_hooks

versions.require("accelerate", (1, 16), extra="accelerate")

import accelerate  # noqa: E402
from accelerate.optimizer import AcceleratedOptimizer  # noqa: E402

__all__ = ["Accelerator", "convert_to_fp8"]


class PreparedAdam(AcceleratedOptimizer):
    """What `prepare()` returns. The `DistributedAdam` is its `optimizer`."""

    optimizer: ClippedAdam
    model: nn.Module | None  # which holds it weakly, though it may be a list of several made just for it
    gathered: dict[str, Any] | None = None  # the whole state, while it is being saved

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict() if self.gathered is None else self.gathered

    def step(self, closure: Any = None) -> None:
        super().step(closure)
        # Accelerate takes any call of step() for an update, but this optimizer skips by itself.
        if self.scaler is not None and self.gradient_state.sync_gradients:
            self._is_overflow = not self.optimizer.grad_norm.isfinite()


class Accelerator(accelerate.Accelerator):
    """`prepare()` leaves the model unwrapped, and turns a `torch.optim.AdamW` into a `DistributedAdam`.

    Args:
        optimizer_options: Keywords for `DistributedAdam`, such as `precision` and `shard_grads`.
        save_timeout: Seconds that rank 0 waits for the others to call `save_state()` too.
    """

    def __init__(
        self,
        *args: Any,
        optimizer_options: Mapping[str, Any] | None = None,
        save_timeout: float = saving.SAVE_TIMEOUT,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._configure(optimizer_options, save_timeout)

    @classmethod
    def adopt(
        cls, stock: accelerate.Accelerator, optimizer_options: Mapping[str, Any] | None, save_timeout: float
    ) -> None:
        """For an accelerator that another library has just built."""
        stock.__class__ = cls
        stock._configure(optimizer_options, save_timeout)

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        placements = [None] * len(args) if device_placement is None else device_placement
        if len(args) < 2 or len(placements) != len(args):
            return super().prepare(*args, device_placement=device_placement)
        # Models go first: the optimizer lays its buckets out on the device that they end up on.
        order = sorted(range(len(args)), key=lambda i: not isinstance(args[i], nn.Module))
        results = super().prepare(*(args[i] for i in order), device_placement=[placements[i] for i in order])
        return tuple(results[order.index(i)] for i in range(len(args)))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)  # which skips DDP
        if not evaluation_mode:
            keeps_own_buffers = self.ddp_handler is not None and not self.ddp_handler.broadcast_buffers
            broadcast_model(model, self.device, keeps_own_buffers)
            # Accelerate saves one of the tensors that share a storage, whichever optimizer packs them.
            for module in model.modules():
                if parameter_dict(module) and narrow_storages not in state_dict_hooks(module):
                    module.register_state_dict_post_hook(narrow_storages)
            self._unchecked = True
        return prepared

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: Any = None
    ) -> PreparedAdam:
        if not isinstance(optimizer, PreparedAdam):
            adam = take_over(optimizer, model := self._model_of(optimizer), self._optimizer_options)
            # Placing it would save and load a shard that is on the device already.
            optimizer = PreparedAdam(adam, device_placement=False, scaler=self.scaler)
            optimizer.model = model
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Pauses every optimizer. That cannot change a result, since `step()` sends whatever is left."""
        with ExitStack() as pauses:
            for prepared in self._optimizers:
                pauses.enter_context(prepared.optimizer.no_sync())
            yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        super().backward(loss, **kwargs)
        if self._unchecked and self.num_processes > 1:
            self._require_averaged_gradients()

    def clip_grad_norm_(
        self, parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        """Collective. Returns the norm of the rank-averaged gradients. The next `step()` does the scaling."""
        if norm_type != 2:
            raise ConfigError(f"DistributedAdam cannot clip with norm_type={norm_type!r}. Use the 2-norm.")
        optimizer = self._optimizer_of([parameters] if isinstance(parameters, torch.Tensor) else parameters)
        # No unscale_(): the script may have called it, and otherwise the step unscales.
        norm = optimizer.gradient_norms(self.scaler).norm()
        optimizer.clip_next_step(max_norm)
        return norm

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> NoReturn:
        raise ConfigError("DistributedAdam cannot clip by value. Use accelerator.clip_grad_norm_().")

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> NoReturn:
        raise ConfigError(
            "join_uneven_inputs() needs DDP: every rank must call DistributedAdam's step(). "
            "Remove it, and keep even_batches=True."
        )

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Collective. Writes Accelerate's usual files."""
        everywhere = self.project_configuration.save_on_each_node
        writes = self.is_local_main_process if everywhere else self.is_main_process
        with self.whole_states("save_state()", writes):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Collective."""
        kwargs.setdefault("map_location", "cpu")  # the whole state may not fit on a device
        super().load_state(*args, **kwargs)

    @contextmanager
    def whole_states(self, call: str, writes: bool) -> Iterator[None]:
        """Collective. In here a prepared optimizer's `state_dict()` is whole, on the ranks that write."""
        if self._optimizers:
            saving.await_other_ranks(call, self._save_timeout)
        try:
            for prepared in self._optimizers:
                prepared.gathered = prepared.optimizer.full_state_dict(keep=writes)
            yield
        finally:
            for prepared in self._optimizers:
                prepared.gathered = None

    def _configure(self, optimizer_options: Mapping[str, Any] | None, save_timeout: float) -> None:
        self._optimizer_options = checked_options(optimizer_options)
        self._save_timeout = saving.checked_timeout(save_timeout)
        self._unchecked = False  # a model has been prepared since the gradients were last found averaged
        kind = self.distributed_type.value
        if kind != "NO" and not kind.startswith("MULTI_"):
            raise ConfigError(
                f"Accelerate is set up for {kind}, which would reduce the gradients too. Turn it off in the "
                "arguments and in `accelerate config`: DistributedAdam shards its state by itself."
            )
        if self.parallelism_config is not None:
            raise ConfigError("DistributedAdam takes all ranks as data-parallel. Remove parallelism_config.")
        if self.fp8_enabled:
            raise ConfigError(
                "mixed_precision='fp8' would replace the model's layers. "
                "Use mixed_precision='bf16', and call convert_to_fp8(model)."
            )
        if self.ddp_handler is not None and self.ddp_handler.comm_hook.value != "no":
            raise ConfigError(
                "A DDP comm_hook would never run. Remove it. To send fewer bits, pass "
                "optimizer_options={'precision': 'balanced'}."
            )
        if dist.is_initialized() and dist.get_world_size() != self.num_processes:
            raise ConfigError(
                f"The job has {dist.get_world_size()} ranks, but Accelerate sees {self.num_processes} and "
                "would not split the data. Launch with torchrun, and on CPUs pass cpu=True or use_cpu=True."
            )

    def _model_of(self, optimizer: torch.optim.Optimizer) -> nn.Module | None:
        held = {id(param) for group in optimizer.param_groups for param in group["params"]}
        models = [model for model in self._models if any(id(param) in held for param in model.parameters())]
        return nn.ModuleList(models) if len(models) > 1 else next(iter(models), None)

    def _optimizer_of(self, parameters: Iterable[torch.Tensor]) -> ClippedAdam:
        listed = {id(param): param for param in parameters if param.requires_grad}
        for prepared in self._optimizers:
            held = {id(p) for group in prepared.param_groups for p in group["params"] if p.requires_grad}
            if (
                held
                and held <= listed.keys()
                and all(listed[key].grad is None for key in listed.keys() - held)
            ):
                return prepared.optimizer
        raise ConfigError(
            "clip_grad_norm_() takes all of one optimizer's parameters, and no others that have gradients. "
            "Clip each prepared optimizer's in a call of its own, and freeze parameters that none trains."
        )

    def _require_averaged_gradients(self) -> None:
        """With DDP an optimizer works even if it was never prepared. Here the ranks would drift apart."""
        idle = False
        for model in self._models:
            trainable = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
            if not trainable or any(ownership.owner_of(param) is not None for _, param in trainable):
                continue
            idle = True
            for name, param in trainable:
                if param.grad is not None:
                    raise UsageError(
                        f"'{name}' of {type(model).__name__} has a gradient that nothing averages over the "
                        "ranks. Pass its optimizer to accelerator.prepare(), or freeze that model."
                    )
        self._unchecked = idle
