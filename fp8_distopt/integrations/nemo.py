"""In place of NeMo 1.x's `nemo.core.optim.distributed_adam`. It needs neither NeMo nor Apex."""

from __future__ import annotations

import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import ParamsT

from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.integrations.apex import DistributedFusedAdam, options
from fp8_distopt.integrations.transformer_engine.wgrad_fusion import lost_gradient_reason
from fp8_distopt.optim.buffers.attributes import BucketGroup
from fp8_distopt.optim.engine import Engine
from fp8_distopt.optim.options import Options
from fp8_distopt.optim.state.records import OWN_KEY
from fp8_distopt.precision import Precision
from fp8_distopt.runtime import devices

_DTYPE_NAMES = {
    torch.float32: ("32", "32-true", "fp32", "float", "float32"),
    torch.float16: ("16", "16-mixed", "16-true", "fp16", "half", "float16"),
    torch.bfloat16: ("bf16", "bf16-mixed", "bf16-true", "bfloat16"),
    torch.float64: ("64", "fp64", "double", "float64"),
    torch.uint8: ("uint8", "byte"),
    torch.int8: ("int8", "char"),
    torch.int16: ("int16", "short"),
    torch.int32: ("int32", "int"),
    torch.int64: ("int64", "long"),
}


class MegatronDistributedFusedAdam(DistributedFusedAdam):
    """`DistributedFusedAdam` for a model that is split over ranks. Norms and skipped steps span the job.

    Args:
        disable_distributed_parameters: Every rank holds all the state.
        distribute_within_nodes: Each node holds all the state.
        lock_timeout: Changes nothing, since no lock is taken.
        kwargs: Apex's. Dtypes may be given by name, as in a NeMo config.
    """

    def __init__(
        self,
        params: ParamsT,
        disable_distributed_parameters: bool = False,
        distribute_within_nodes: bool = False,
        lock_timeout: float | None = None,
        **kwargs: Any,
    ) -> None:
        # If it was never imported, it has no groups.
        parallel_state = sys.modules.get("megatron.core.parallel_state")
        if (
            "process_group" not in kwargs
            and parallel_state
            and parallel_state.model_parallel_is_initialized()
        ):
            kwargs["process_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
        for name in ("dtype", "grad_sync_dtype", "param_sync_dtype"):
            if kwargs.get(name) is not None:
                kwargs[name] = _dtype(name, kwargs[name])
        if "betas" in kwargs and isinstance(kwargs["betas"], Iterable):  # may be OmegaConf's list
            kwargs["betas"] = tuple(kwargs["betas"])
        self._unsharded, self._within_nodes = disable_distributed_parameters, distribute_within_nodes
        super().__init__(params, **kwargs)

    def parameters(self, with_fp32_optim_params: bool = False) -> Iterator[torch.Tensor]:
        """Return all parameters. Early NeMo versions kept some in a second optimizer."""
        return super().parameters()

    def zero_grad(self, set_to_none: bool = False) -> None:
        for info in self._engine.params.stateful:
            if _deferral(info.param) != (info.key.bucket_group.deferred, info.key.bucket_group.in_param_grad):
                if self._viewed:
                    raise UsageError(
                        f"The _disable_* attributes of '{info.name}' changed after its main_grad was set. "
                        "Set them before the first zero_grad()."
                    )
                self._requests_changed = True
        super().zero_grad(set_to_none)
        for info in self._engine.params.stateful if self.contiguous_grad_buffer else ():
            if reason := lost_gradient_reason(info.param):
                raise UsageError(f"'{info.name}' {reason}")
            if info.index not in self._viewed or "main_grad" not in vars(info.param):
                vars(info.param)["main_grad"] = self.grad_buffer_view(info.param)

    @torch.no_grad()
    def try_grad_sync(self, params: Iterable[torch.Tensor]) -> None:
        """Collective. Launch the reduction of buckets whose parameters have all been passed in this step."""
        self._finalize_buckets()
        own = self._engine.params.by_id
        self._complete.update(own[id(param)].index for param in params if id(param) in own)
        self._engine.start_grad_sync(self._complete)

    def _finish_bucket_grad_sync(self) -> None:
        self._engine.wait_for_grads()

    def _try_start_bucket_param_sync(self, params: Iterable[torch.Tensor] | None = None) -> None:
        """With any `params`, launch all queued all-gathers. Without, do nothing: the next is in flight."""
        if params is not None:
            self._engine.start_param_sync(launch_all=True)

    def _finish_bucket_param_sync(self) -> None:
        self._engine.wait_for_params(launch=False)

    def sharded_state_dict(
        self, model_sharded_state_dict: Any, optimizer_state_dict: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Collective. The state dict for `megatron.core.dist_checkpointing`, under NeMo's keys."""
        from megatron.core.dist_checkpointing import mapping
        from megatron.core.dist_checkpointing.optimizer import make_sharded_optimizer_tensor

        from fp8_distopt.integrations.megatron.templates import templates_by_parameter

        saved = self.state_dict() if optimizer_state_dict is None else optimizer_state_dict
        templates = templates_by_parameter(model_sharded_state_dict)
        state: dict[Any, Any] = {"step": saved["state"]["step"]}
        for info in self._engine.params:
            if (template := templates.get(id(info.param))) is None:
                raise ConfigError(
                    f"'{info.name}' is not in the model's sharded state dict. Pass that of the whole model, "
                    "made from its parameters themselves."
                )
            # NeMo renames the master, except that of a gated MLP, whose template is a factory.
            renamed = {"param": "fp32_param"} if isinstance(template, mapping.ShardedTensor) else {}
            state[info.index] = {
                name: make_sharded_optimizer_tensor(
                    template, values, f"optimizer.state.{renamed.get(name, name)}"
                )
                for name, values in saved["state"][info.index].items()
            }
        # Each rank numbers its own parameters. Before megatron-core 0.8, the class had a misspelled name.
        local = getattr(mapping, "LocalNonpersistentObject", None) or mapping.LocalNonpersitentObject
        groups = [group | {"params": local(group["params"])} for group in saved["param_groups"]]
        rest = {key: value for key, value in saved.items() if key != OWN_KEY}
        return rest | {"state": state, "param_groups": groups}

    def _sharding(self, *groups: dist.ProcessGroup | None) -> dict[str, Any]:
        if self._unsharded:
            return {"shard_size": 1}
        if self._within_nodes and dist.is_initialized():
            per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or devices.device_count("cuda")
            ranks = dist.get_process_group_ranks(groups[0] or dist.group.WORLD)
            counts = set(Counter(rank // per_node for rank in ranks).values()) if per_node else set()
            if len(counts) == 1:
                return {"shard_size": counts.pop()}
            warnings.warn(
                "distribute_within_nodes is off: the nodes do not hold equal numbers of data-parallel ranks, "
                "or LOCAL_WORLD_SIZE does not tell.",
                stacklevel=4,
            )
        return options.sharding(*groups)

    def _make_engine(
        self, model: nn.Module | None, process_group: dist.ProcessGroup | None, settings: Options
    ) -> Engine:
        # With a contiguous buffer, fused layers add to the main_grad that `zero_grad` sets.
        settings = replace(settings, provide_te_main_grad=not self.contiguous_grad_buffer)
        if dist.is_initialized() and (world := dist.group.WORLD) is not None:
            self._norms_span_job, waits = True, not self.contiguous_grad_buffer
            settings = replace(
                settings,
                norm_group=NativeTransport(world),
                prefetch_one_bucket=True,
                wait_after_backward=waits,
            )
        return super()._make_engine(model, process_group, settings)

    def _bucket_group(self, param: torch.Tensor) -> BucketGroup:
        if not getattr(param, "allreduce", True):
            raise ConfigError(
                "A parameter is marked allreduce=False, for expert parallelism, which this class does not "
                "support. Use fp8_distopt.integrations.megatron."
            )
        group = super()._bucket_group(param)
        precision = group.precision or Precision()
        name, (deferred, in_param_grad) = group.name, _deferral(param)
        if getattr(param, "_with_fp32_optimizer", False):
            precision = replace(precision, grad="fp32", wire="fp32")
        if deferred:
            # NeMo sums these with copies on other ranks. Stochastic rounding would pull the copies apart, and
            # so would other shard boundaries. So a tied embedding stays out of the norm layers' bucket.
            name = "tied" if param.dim() > 1 else ""
            precision = Precision(master="fp32" if precision.master == "fp32" else "remainder")
        return BucketGroup(name, deferred, in_param_grad, precision, group.storage)


def _deferral(param: torch.Tensor) -> tuple[bool, bool]:
    """Return the `deferred` and `in_param_grad` that NeMo's attributes ask for."""
    in_param_grad = bool(getattr(param, "_disable_greedy_grad_copy", False))
    return in_param_grad or bool(getattr(param, "_disable_overlap_grad_sync", False)), in_param_grad


def _dtype(option: str, value: object) -> torch.dtype:
    if isinstance(value, torch.dtype):
        return value
    for dtype, names in _DTYPE_NAMES.items():
        if str(value).strip().lower().removeprefix("torch.") in names:
            return dtype
    raise ConfigError(f"{option}={value!r} names no dtype. Pass one such as 'fp32', 'bf16' or 'fp16'.")
