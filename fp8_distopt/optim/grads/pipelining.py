"""Fits the rounds of reduce-scatters to the schedules of `torch.distributed.pipelining`.

A schedule holds back only DDP's and FSDP's reductions, and tells nobody else what it is doing. So a
gradient's hook finds the stage's call on the stack.

Terms:
    pass         One stage's backward of one micro-batch, from its first gradient to its last.
    weight pass  The second half of a split backward. The stage calls `torch.autograd.grad` for each layer,
                 first layer first, and adds the results to `.grad` itself.

Without `shard_grads`, one round spans the last passes of all this optimizer's stages. With it, each pass has
a round of its stage's buckets, in the order in which it fills them.
"""

import warnings
import weakref
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from fp8_distopt.errors import ConfigError
from fp8_distopt.fp8.matmul import GradTarget
from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer
from fp8_distopt.optim.grads.grad_sync import GradSync
from fp8_distopt.runtime import torch_private
from fp8_distopt.runtime.torch_private import StageBackward


@dataclass
class _Pass:
    key: object
    is_last: bool  # of its stage, in this call of `schedule.step`
    is_by_hand: bool  # the stage adds the gradients to `.grad`
    params: list[int]  # the stage's, in its order
    awaited: set[int]  # those whose gradients may still come
    shared: set[int]  # those of other stages, whose last passes are still to come
    dummies: dict[int, torch.Tensor] = field(default_factory=dict)


class PipelinePasses:
    """Follows the passes of the stages that hold this optimizer's parameters."""

    def __init__(self, buffer: ParamAndGradBuffer, sync: GradSync, data_parallel: Iterable[int]) -> None:
        self._buffer, self._sync, self._data_parallel = buffer, sync, set(data_parallel)
        self._params_of: weakref.WeakKeyDictionary[nn.Module, list[int]] = weakref.WeakKeyDictionary()
        self._finished: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # have had their last pass
        self._pass: _Pass | None = None
        self._has_remote_stages = self._lacks_local_stages = False

    @property
    def in_pass(self) -> bool:
        return self._pass is not None

    @property
    def is_by_hand(self) -> bool:
        return self._pass is not None and self._pass.is_by_hand

    def running_call(self) -> StageBackward | None:
        """Return the backward call that is running, if its stage has any of this optimizer's parameters."""
        call = torch_private.running_stage_backward()
        return call if call is not None and self._params(call.module) else None

    def continues(self, call: StageBackward | None) -> bool:
        return call is not None and self._pass is not None and self._pass.key == call.key

    def prepare(self, call: StageBackward | None) -> set[int]:
        """End what must not reach into a new backward. Returns the parameters that it cannot add to."""
        self.end_pass()
        if self._finished and (call is None or call.module in self._finished):  # that `schedule.step` is over
            self._finished.clear()
            self._sync.end_round()
        return set() if call is None else self._of_others(call).difference(self._params(call.module))

    def begin_pass(self, call: StageBackward) -> None:
        if len(shared := self._data_parallel.intersection(call.pipeline_ranks)) > 1:
            raise ConfigError(
                f"Ranks {sorted(shared)} run different pipeline stages, but the optimizer takes them for "
                "data-parallel ranks, and would average their gradients. Pass it pipeline_group=, and as "
                "process_group= only the replicas of this stage."
            )
        table, params = self._buffer.table, self._params(call.module)
        is_by_hand = call.weight_groups is not None or torch_private.current_backward_id() == -1
        awaited = {index for index in params if table[index].model_param.requires_grad}
        if call.weight_groups is not None:
            reached = (table.by_id.get(id(p)) for p in torch_private.weights_in(call.weight_groups))
            awaited &= {info.index for info in reached if info is not None}
        if not self._finished and call.is_last:  # once in a `schedule.step`
            others = (module for module in call.local_modules if not self._params(module))
            self._lacks_local_stages = any(p.requires_grad for module in others for p in module.parameters())
            self._has_remote_stages = len(call.pipeline_ranks) > 1
        shared = self._of_others(call, but=self._finished)
        self._pass = _Pass(call.key, call.is_last, is_by_hand, params, awaited, shared)
        if call.is_last:
            self._finished.add(call.module)
        if self._buffer.sharding.shard_grads:
            self._sync.begin_partial_round(params, awaited, is_by_hand, call.is_last)

    def mark_ready(self, index: int) -> None:
        """As `GradSync.mark_ready`, unless a later pass may add to the gradient before it is reduced."""
        if (current := self._pass) is None:
            return self._sync.mark_ready(index)
        current.awaited.discard(index)
        if self._buffer.sharding.shard_grads or (current.is_last and index not in current.shared):
            self._sync.mark_ready(index)

    @property
    def has_all_gradients(self) -> bool:
        return self._pass is not None and not self._pass.awaited

    def end_pass(self) -> None:
        if (ended := self._pass) is None:
            return
        self._pass = None
        if ended.is_last and not self._buffer.sharding.shard_grads:
            for index in set(ended.params) - ended.shared:  # some may have had no gradient
                self._sync.mark_ready(index)
        if self._buffer.sharding.shard_grads or self._sync.has_closed_all:
            self._sync.end_round()

    def drop_pass(self) -> None:
        """Forget a pass that has failed, or whose last gradient never came."""
        self._pass = None

    def with_dummy(self, index: int, target: GradTarget) -> GradTarget:
        """`torch.autograd.grad` demands a result, so a matmul that writes to the bucket returns zeros."""
        assert self._pass is not None
        dtype, shape, device = self._buffer.table[index].signature
        dummy = self._pass.dummies[index] = torch.zeros((), dtype=dtype, device=device).expand(shape)
        return target._replace(dummy=dummy)

    def is_dummy(self, index: int, grad: torch.Tensor | None) -> bool:
        return self._pass is not None and self._pass.dummies.get(index) is grad

    def warn_of_partial_norm(self, has_pipeline_group: bool) -> None:
        """Call it before clipping by the step's norm."""
        if self._lacks_local_stages:
            warnings.warn(
                "max_grad_norm clips by a norm that leaves out this rank's other pipeline stages. Give one "
                "optimizer all of them, with model=nn.ModuleList(modules).",
                stacklevel=1,
            )
        elif self._has_remote_stages and not has_pipeline_group:
            warnings.warn(
                "max_grad_norm clips by a norm that leaves out the other ranks' pipeline stages. Pass "
                "pipeline_group= to the optimizer.",
                stacklevel=1,
            )

    def warn_of_stock_clipping(self) -> None:
        if self._has_remote_stages and torch_private.is_in_clip_grad_norm():
            warnings.warn(
                "clip_grad_norm_ sees only this rank's pipeline stages, so each rank clips by another norm. "
                "Pass max_grad_norm= and pipeline_group= to the optimizer instead.",
                stacklevel=1,
            )

    def _params(self, module: nn.Module) -> list[int]:
        if module not in self._params_of:
            infos = (self._buffer.table.by_id.get(id(p)) for p in module.parameters())
            indices = (info.index for info in infos if info is not None and info.has_state)
            self._params_of[module] = list(dict.fromkeys(indices))
        return self._params_of[module]

    def _of_others(self, call: StageBackward, but: Container[nn.Module] = ()) -> set[int]:
        others = (module for module in call.local_modules if module is not call.module and module not in but)
        return {index for module in others for index in self._params(module)}
