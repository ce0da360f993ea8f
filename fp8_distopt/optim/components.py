"""Builds an engine's components around one layout of the buckets, and takes them apart again."""

import contextlib

import torch
from torch import nn

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.transport import LocalTransport
from fp8_distopt.comm.two_level import ranks_per_node
from fp8_distopt.comm.user_buffers import ORDINARY, Allocator, registered_pools
from fp8_distopt.layout import MIB, BucketPlan
from fp8_distopt.optim.buffers.external_fp8 import external_fp8_plugin
from fp8_distopt.optim.buffers.joiner import Joiner
from fp8_distopt.optim.buffers.param_and_grad_buffer import (
    ParamAndGradBuffer,
    Sharding,
    bucket_cap_bytes,
    plan_buckets,
)
from fp8_distopt.optim.buffers.param_table import Groups, ParamTable
from fp8_distopt.optim.buffers.pool import SharedPools
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.optim.grads.grad_sync import GradSync
from fp8_distopt.optim.grads.hooks import GradHooks
from fp8_distopt.optim.grads.norm import GradNorm
from fp8_distopt.optim.grads.step_state import StepState
from fp8_distopt.optim.memory import MemoryReport, memory_report
from fp8_distopt.optim.options import Context
from fp8_distopt.optim.rules.updater import Updater
from fp8_distopt.optim.sharded.build import gather_sync_for, kept_by, sharded_storage
from fp8_distopt.optim.sharded.selection import Kept, frozen_outside
from fp8_distopt.optim.sharded.storage import unshard
from fp8_distopt.optim.state.replaced import Changes, ModelWatch
from fp8_distopt.optim.state.sharded_state import ShardedState
from fp8_distopt.optim.weights.fp8_bucket_storage import Fp8BucketStorage
from fp8_distopt.optim.weights.fp8_scales import Fp8Scales
from fp8_distopt.optim.weights.module_hooks import ModuleHooks
from fp8_distopt.optim.weights.param_sync import ParamSync
from fp8_distopt.optim.weights.waiting_params import WaitingParams
from fp8_distopt.optim.weights.weight_owner import attach_owners, release_owners
from fp8_distopt.owners import OwnerLoads
from fp8_distopt.runtime import devices


def allocate(
    table: ParamTable,
    sharding: Sharding,
    cap_mb: float | None,
    device: torch.device,
    pools: SharedPools,
    mesh: Mesh | None = None,
    sent: Allocator = ORDINARY,
    loads: OwnerLoads | None = None,
    kept: Kept = Kept(),  # noqa: B008
) -> tuple[ParamAndGradBuffer, Fp8Scales]:
    """Allocate all large tensors but the pools.

    `plan` passes meta parameters, the device to plan for, and no mesh.
    """
    grad_bytes = pools.grad_bytes or table.grad_bytes()
    if mesh is not None and pools.grad_bytes:  # the group's ranks may have different other chunks or experts
        (grad_bytes,) = mesh.control.all_reduce_max([grad_bytes])
    cap = bucket_cap_bytes(table, sharding, cap_mb, grad_bytes, device)
    loads = loads or OwnerLoads()
    plans = plan_buckets(table, sharding, cap, cap_mb is None, loads)
    scales = Fp8Scales(table, plans)

    def make_storage(plan: BucketPlan) -> WeightStorage:
        first = table[plan.placements[0].index]
        if sharding.shard_params and (sharded := sharded_storage(plan, table, sharding.rank, scales, kept)):
            return sharded
        for placement in plan.placements:  # an earlier optimizer may have sharded them
            unshard(table[placement.index])
        key, (rank, memory) = first.key, (sharding.rank, sent) if first.has_state else (0, ORDINARY)
        if key.is_external and (plugin := external_fp8_plugin()):
            return plugin.bucket_storage(plan, table, rank, memory, scales)
        if key.fp8_format is not None:
            return Fp8BucketStorage(plan, table, rank, memory, scales)
        custom = key.bucket_group.storage if first.has_state else None
        return (custom or WeightStorage)(plan, table, rank, memory)

    return ParamAndGradBuffer(table, sharding, plans, cap, make_storage, mesh, sent, pools, loads), scales


def allocate_frozen_outside(
    model: nn.Module | None,
    buffer: ParamAndGradBuffer,
    device: torch.device,
    mesh: Mesh | None = None,
    kept: Kept = Kept(),  # noqa: B008
) -> list[tuple[ParamAndGradBuffer, Fp8Scales]]:
    """Under `shard_params`, shard the model's frozen weights that are not in `buffer`, if there are any."""
    if not buffer.sharding.shard_params or not (params := frozen_outside(model, buffer.table, kept)):
        return []
    table = ParamTable([{"params": params, "precision": "full"}], buffer.table.rules[:1], model)
    return [allocate(table, buffer.sharding, buffer.cap_bytes / MIB, device, SharedPools(), mesh, kept=kept)]


class Components:
    """Building them is collective. It moves the parameters into buckets, and hooks them and the model."""

    def __init__(
        self, context: Context, step: StepState, table: ParamTable, groups: Groups, model: nn.Module | None
    ) -> None:
        options, mesh = context.options, context.mesh
        device, communicates = table.device, not isinstance(mesh.shards, LocalTransport)
        sharding = Sharding(
            mesh.shards.rank,
            mesh.shards.size,
            mesh.replicas.size,
            communicates,
            options.shard_grads and communicates,
            ranks_per_node(mesh.shards),
            ranks_per_node(mesh.replicas),
            options.shard_params and communicates,
        )
        self.table, kept = table, kept_by(context, table, model)
        self._pools = pools = options.pools or SharedPools()
        self._sent = ORDINARY
        if options.nccl_ub:
            symmetric = not options.disable_symmetric_registration
            self._sent, pools.allocator = registered_pools(mesh, device, symmetric, pools.allocator)
        buffer, scales = allocate(
            table, sharding, options.bucket_cap_mb, device, pools, mesh, self._sent, options.owner_loads, kept
        )
        if options.pools is None:
            pools.allocate()
        self.buffer, self.scales = buffer, scales
        self._outside = allocate_frozen_outside(model, buffer, device, mesh, kept)
        self.storages = [*buffer.storages, *(s for other, _ in self._outside for s in other.storages)]
        self.param_sync = ParamSync(buffer.buckets, context, device)
        self.gather_sync = gather_sync_for(self.storages, buffer.cap_bytes, context, model)
        self.grad_sync = GradSync(buffer, scales, context, self.gather_sync)
        if self.gather_sync is not None:
            self.gather_sync.before_read = self.grad_sync.notify_joined_ranks
        self._joiner = joiner = Joiner(buffer, context.kernels)
        self.norm = GradNorm(buffer, context, joiner)
        self.updater = Updater(buffer, scales, groups, context, joiner)
        self.state = ShardedState(buffer, scales, self.param_sync, self.updater, mesh, self.gather_sync)
        self.trainable_params = [info.model_param for info in table.stateful]

        self.hooks = hooks = GradHooks(buffer, self.grad_sync, self.norm, self.param_sync, step, context)
        self._overlaps = options.overlap_param_sync and communicates and not devices.is_xla(device)
        self._options = options
        self._module_hooks = self._hook_modules(model)
        self._watch = ModelWatch(model, table)
        destination = hooks.direct_destination if options.provide_te_main_grad else None
        plugin = external_fp8_plugin()
        self._detach_plugin = plugin.attach(table, model, destination) if plugin else lambda: None
        after_write = hooks.single_use.after_write
        attach_owners(buffer, self.param_sync, hooks.direct_destination, after_write, self._overlaps, context)
        devices.mark_step(device)

    def memory_report(self, staging_bytes: int) -> MemoryReport:
        tables = [*self.updater.tensors(), *self.norm.tensors(), *self._joiner.tensors()]
        changes = gather.count_bytes() if (gather := self.param_sync.changes) else None
        return memory_report(
            self.buffer, self.scales, tables, staging_bytes, outside=self._outside, changes=changes
        )

    def model_changes(self, model: nn.Module | None) -> Changes | None:
        """Return what needs a rebuild, if anything. Parameters that have only moved are hooked anew."""
        if self._watch.is_unchanged():
            return None
        if (changes := self._watch.changes()).successors or changes.problem:
            return changes
        self._watch = ModelWatch(model, self.table)
        if model is not None and self._overlaps:
            self._module_hooks.remove()
            self._module_hooks = self._hook_modules(model)
        return None

    def _hook_modules(self, model: nn.Module | None) -> ModuleHooks | WaitingParams:
        table, sync, options = self.table, self.param_sync, self._options
        if self._overlaps and model is None and options.overlap_without_model:
            return WaitingParams(table, sync)
        return ModuleHooks(model if self._overlaps else None, table, sync, options.forward_pre_hooks)

    def close(self, launch_gathers: bool = True) -> None:
        """Remove every hook. Without `launch_gathers`, queued gathers wait until a weight is read."""
        current = True
        # Peers may still need this rank's shard. If they have died, that is not the error to report.
        with contextlib.suppress(RuntimeError):
            if self.gather_sync is not None:
                self.gather_sync.close()
            if launch_gathers:
                self.param_sync.wait_for_all()
            else:
                current = self.param_sync.wait_for_launched()
        self.hooks.remove()
        self._detach_plugin()
        if current:
            self._module_hooks.remove()
        release_owners(self.buffer, still_gathering=not current)
        for bucket in self.buffer.buckets:
            bucket.weights.release()
        self.buffer.grad_pool.close()
        self.buffer.wire_pool.close()
        self._sent.close()
        self._pools.close_if_unused()
