"""The data-parallel wrapper that Megatron's schedules and `finalize_model_grads` drive."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.distributed.distributed_data_parallel import DistributedDataParallel as MegatronDDP
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import nn

from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.integrations.megatron import options
from fp8_distopt.integrations.megatron.attributes import is_embedding, is_expert
from fp8_distopt.integrations.megatron.delayed_wgrad import DelayedWgrads
from fp8_distopt.integrations.megatron.linear import follow_fp8_settings
from fp8_distopt.integrations.megatron.schedule import Graphs, graphs_of
from fp8_distopt.optim.chunk import ModelChunkOptimizer
from fp8_distopt.optim.state.consistency import broadcast_in_place
from fp8_distopt.runtime import devices


class DistributedDataParallel(MegatronDDP):
    """Takes the arguments of Megatron's class. `get_megatron_optimizer` gives it its buckets.

    It inherits for `isinstance`, and for the forward pre-hooks. `disable_bucketing` and `full_param_layout`
    describe Megatron's own buffers, and have no effect.
    """

    def __init__(
        self,
        config: Any,
        ddp_config: Any,
        module: nn.Module,
        disable_bucketing: bool = False,
        pg_collection: ProcessGroupCollection | None = None,
        full_param_layout: object = None,
    ) -> None:
        options.check_ddp_config(ddp_config)
        options.check_model_config(config)
        if isinstance(module, _BaseDataParallel):
            raise ConfigError("This chunk has a data-parallel wrapper already. Wrap its .module instead.")
        if devices.device_count("cuda"):  # Megatron's wrapper also takes a model from the CPU
            module.to(torch.device("cuda", torch.cuda.current_device()))
        follow_fp8_settings(module, config)
        if config.defer_embedding_wgrad_compute:
            _defer_only_in_output_layer(module)
        _BaseDataParallel.__init__(self, config=config, module=module)
        self.ddp_config, self.given_groups = ddp_config, pg_collection
        groups = ProcessGroupCollection.setup_process_groups_for_ddp(pg_collection, config, ddp_config)
        for name, group in groups.items():
            setattr(self, name, group)
        # Megatron's training loops walk its own buffers, of which there are none.
        self.buffers, self.expert_parallel_buffers = [], []  # type: ignore[var-annotated]
        self.bucket_groups, self.expert_parallel_bucket_groups = [], []  # type: ignore[var-annotated]
        self.force_all_reduce = False
        self.disable_bucketing = disable_bucketing  # Megatron's checkpoint files follow its buckets
        self.use_forward_hook = ddp_config.overlap_param_gather
        self.remove_forward_pre_hook_handles: dict[Any, Any] = {}
        self.param_to_bucket_group: dict[Any, Any] = {}
        self._graphs = graphs_of(config)
        self._optimizers: Sequence[ModelChunkOptimizer] | None = None
        self._delayed_wgrads: DelayedWgrads | None = None
        self._needs_finalize = False
        self._no_sync_depth = 0
        self.enable_forward_pre_hook()

    def attach(self, optimizers: Sequence[ModelChunkOptimizer], needs_finalize: bool) -> None:
        self._optimizers, self._needs_finalize = optimizers, needs_finalize
        self._delayed_wgrads = DelayedWgrads(self.module, optimizers)
        for param in self._params() if self._graphs.per_layer and self.config.mtp_num_layers else ():
            if is_embedding(param):  # a lookup's gradient is added to the output layer's dummy
                vars(param)["zero_out_wgrad"] = True
        self._reduce_during_backward(False)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self._can_wait_by_layer():
            self.start_param_sync(force_sync=True)
        for optimizer in self._optimizers or () if torch.is_grad_enabled() else ():
            optimizer.engine.prepare_main_grads()
        return self.module(*inputs, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Buckets are reduced during the backward that follows this block, if `overlap_grad_reduce` is set.

        If it is never entered, the last backward is unknown, so all buckets wait for `finish_grad_sync`.
        """
        self._no_sync_depth += 1
        self._reduce_during_backward(False)
        try:
            yield
        finally:
            self._no_sync_depth -= 1
            self._reduce_during_backward(self.ddp_config.overlap_grad_reduce and not self._no_sync_depth)

    def start_grad_sync(self, *unused: object) -> None:
        for optimizer in self._attached():
            optimizer.start_grad_sync()

    def finish_grad_sync(self, force_all_reduce: bool | None = False) -> None:
        """Afterwards this rank's shard of each `main_grad` holds the sum. The step divides it."""
        if force_all_reduce or self.force_all_reduce:
            raise UsageError(
                "force_all_reduce is not supported: each rank gets only its shard of the summed gradients. "
                "Leave --save-wgrads-interval out."
            )
        self._require_wgrads()  # before any bucket is sent, so that a late backward_dw() still counts
        self.start_grad_sync()
        for optimizer in self._attached():
            optimizer.finish_grad_sync()
        self._reduce_during_backward(False)

    def scale_gradients(self, scaling_factor: float | torch.Tensor) -> None:
        for optimizer in self._attached():
            optimizer.scale_grads(scaling_factor)

    def zero_grad_buffer(self) -> None:
        for optimizer in self._optimizers or ():
            optimizer.zero_grad_buffer()
        # Megatron's replays set this flag each time, and a later eager pass has real gradients. TE's do not.
        for param in self._params() if self._graphs is Graphs.LOCAL_LAYERS else ():
            vars(param)["grad_added_to_main_grad"] = False
        self._reduce_during_backward(False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.zero_grad_buffer()

    def require_finalized(self) -> None:
        self._require_wgrads()
        for optimizer in self._optimizers or ():
            optimizer.follow_replay(in_step=True)
        if self._needs_finalize and not all(optimizer.is_summed for optimizer in self._attached()):
            raise UsageError(
                "This model's gradients are complete only after finalize_model_grads, which has not run "
                "since the last backward or step. Set config.finalize_model_grads_func to it."
            )

    def start_param_sync(
        self, *unused: object, force_sync: bool = False, force_dispatch: bool = False
    ) -> None:
        for optimizer in self._optimizers or ():
            if force_sync:
                optimizer.engine.wait_for_params()
            else:
                optimizer.engine.start_param_sync(launch_all=True)

    def enable_forward_pre_hook(self) -> None:
        """Let gathers outlast the step, and add Megatron's own hooks.

        Fused layers and graph replays call those, and accept no others. Each lists its module's parameters,
        which waits for their gathers.
        """
        if self.use_forward_hook and not self.remove_forward_pre_hook_handles:
            super().enable_forward_pre_hook()
        for optimizer in self._optimizers or ():
            optimizer.engine.set_param_sync_overlap(True)

    def disable_forward_pre_hook(self, param_sync: bool = True) -> None:
        """From now on gathers end inside the step. A weight is current whenever it is read, either way."""
        while self.remove_forward_pre_hook_handles:
            self.remove_forward_pre_hook_handles.popitem()[1].remove()
        for optimizer in self._optimizers or ():
            optimizer.engine.set_param_sync_overlap(False)
        self.start_param_sync(force_sync=True)

    def broadcast_params(self) -> None:
        with torch.no_grad():
            for param in self.module.parameters():
                group = self.expt_dp_group if is_expert(param) else self.dp_cp_group
                broadcast_in_place(param, NativeTransport(group))

    def offload_grad_buffers(self, *args: Any, **kwargs: Any) -> None:
        raise UsageError("offload_grad_buffers is not supported: buckets never move. Try shard_grads=True.")

    restore_grad_buffers = offload_grad_buffers

    def _params(self) -> Iterator[torch.Tensor]:
        """Never store these here. Each module's hook refers to this wrapper, and would wait for them all."""
        return (info.param for optimizer in self._optimizers or () for info in optimizer.engine.params)

    def _can_wait_by_layer(self) -> bool:
        """Whether each layer of this forward pass will wait for its own weights."""
        if self._graphs in (Graphs.NONE, Graphs.TE_LAYERS):
            return True
        # A captured evaluation has no finish_grad_sync, which would join the gathers that nothing has read.
        if not (self.module.training and torch.is_grad_enabled() and self.remove_forward_pre_hook_handles):
            return False
        # Megatron calls the hooks only before a local replay with autograd, so not inside a checkpoint.
        recomputed = self.config.recompute_granularity
        checkpoints_a_graph = recomputed == "full" or (recomputed and self.config.num_moe_experts)
        return self._graphs is Graphs.ITERATION or not checkpoints_a_graph

    def _require_wgrads(self) -> None:
        if self._delayed_wgrads is not None:
            self._delayed_wgrads.require_computed()

    def _reduce_during_backward(self, allowed: bool) -> None:
        for optimizer in self._optimizers or ():
            optimizer.engine.set_requires_grad_sync(allowed)

    def _attached(self) -> Sequence[ModelChunkOptimizer]:
        if self._optimizers is None:
            raise UsageError(
                "This chunk has no buckets yet. Pass it to fp8_distopt's get_megatron_optimizer before the "
                "first backward."
            )
        return self._optimizers


def _defer_only_in_output_layer(module: nn.Module) -> None:
    """Each of Megatron's column-parallel linears would try to defer, and fail for want of a buffer."""
    for layer in module.modules():
        if isinstance(layer, ColumnParallelLinear) and layer.embedding_activation_buffer is None:
            layer.config = copy.copy(layer.config)
            layer.config.defer_embedding_wgrad_compute = False
