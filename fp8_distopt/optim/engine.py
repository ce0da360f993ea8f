"""The engine under every front end. A step is five phases:

    finish_grad_sync()  ->  grad_norm()  ->  scale_grads(factor)  ->  update()  ->  start_param_sync()

Front ends (`optimizer.py`, `chain.py`, the adapters) differ in when they call a phase, never in how it works.
The engine's other methods steer the gradients and gathers between steps, and give access to the state.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt import comm, ownership
from fp8_distopt.comm.join import JoinState
from fp8_distopt.errors import UsageError
from fp8_distopt.kernels import select_kernels
from fp8_distopt.optim.buffers.attributes import ParamAttributes
from fp8_distopt.optim.buffers.param_checks import check_params
from fp8_distopt.optim.buffers.param_table import Groups, ParamInfo, ParamTable
from fp8_distopt.optim.components import Components
from fp8_distopt.optim.grads.collective_calls import CollectiveCall
from fp8_distopt.optim.grads.hooks import GradHooks
from fp8_distopt.optim.grads.norm import check_max_norm, clip_factor
from fp8_distopt.optim.grads.step_state import Factor, NormResult, Stage, StepState
from fp8_distopt.optim.memory import MemoryReport
from fp8_distopt.optim.options import Context, Options
from fp8_distopt.optim.rules.rule import UpdateRule
from fp8_distopt.optim.state import consistency
from fp8_distopt.optim.state.carryover import Carryover
from fp8_distopt.optim.state.model_buffers import ModelBuffers
from fp8_distopt.optim.state.sharded_state import ShardedState
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.graphs import CudaGraphState

__all__ = ["CollectiveCall", "Engine", "Stage", "check_max_norm", "clip_factor"]

AttributesById = Mapping[int, ParamAttributes]


class Engine:
    """Trains the parameters that one data-parallel group shares. Building it is collective.

    It holds no reference to its front end, so dropping that object can release the parameters.
    """

    @torch.no_grad()
    def __init__(
        self,
        groups: Groups,
        rule_of: Callable[[Mapping[str, Any]], UpdateRule],
        model: nn.Module | None,
        process_group: dist.ProcessGroup | None,
        options: Options,
        attributes: AttributesById | None = None,
    ) -> None:
        self.device = next(param for group in groups for param in group["params"]).device
        devices.require_supported_mode(self.device)
        self._rule_of, self._attributes, self._options = rule_of, attributes, options
        self._model = weakref.ref(model) if model is not None else lambda: None
        self._mesh = mesh = comm.connect(process_group, self.device, options.transport)
        try:
            mesh.split(options.shard_size, options.shard_group, options.replica_group)
            table, kernels = self._checked_table(groups), select_kernels(options.kernels, self.device)
            mesh.use_nodes(options.node_size, self.device)
            self._step, self.cuda_graphs = StepState(self.device), CudaGraphState(self.device)
            join = JoinState(mesh.control, self.ranks, is_allowed=not options.same_program)
            self._context = Context(options, mesh, kernels, self.cuda_graphs, join)
            self._model_buffers = ModelBuffers(model, self.device, self._context)
        except Exception:
            mesh.close()
            raise
        self._built: Components | None = None
        self._released_because: str | None = None
        self._has_grad_views = False
        self._build(table, groups)
        consistency.broadcast_unmanaged(consistency.unmanaged_tensors(model, table, options), mesh.world)
        self._params_to_check = list(model.named_parameters()) if model is not None and self.ranks > 1 else []

    # The five phases.

    def finish_grad_sync(self, for_step: bool = True) -> None:
        """Collective. Leave the gradients' sum over the ranks in the shards.

        With `for_step`, a further gradient before the update is an error. Otherwise it adds to the sums.
        """
        components, step = self._components, self._step
        if step.stage is Stage.SUMMED:
            return
        if step.stage is Stage.CONSUMED:
            step.reset()
        components.param_sync.launch_all()  # every rank launches its gathers before its reductions
        if for_step:
            if self._options.schedule.sums_before_step:
                self.cuda_graphs.record_sum(has_gradients=step.stage is Stage.ACCUMULATING)
            components.hooks.finish_for_step()
            step.stage, step.norm_result = Stage.SUMMED, None
        else:
            components.hooks.finish(CollectiveCall.EARLY_SYNC)

    def grad_norm(self, indices: frozenset[int] | None = None, raw: bool = False) -> torch.Tensor:
        """Collective. Return the 2-norm of the averaged and scaled gradients, or with `raw`, of their sums.

        It finishes the reduce-scatters if necessary. Between `update` and the next backward, it returns the
        norm of the gradients that were applied. `indices` selects parameters.
        """
        components, step = self._components, self._step
        if step.stage is Stage.CONSUMED:
            self.rendezvous(CollectiveCall.LAST_NORM)
        else:
            self.finish_grad_sync(for_step=False)
        if step.stage is not Stage.SUMMED or indices is not None:
            components.hooks.access.compute_squares()
            total = components.norm.total(indices)
            return total if raw else self._context.averaged(total) * step.factor
        used = components.hooks.with_grad
        if self._options.update_unused:
            used = {info.index for info in components.table.stateful if info.param.requires_grad}
        (total, used_anywhere), factor = components.hooks.access.step_norm(used), step.factor
        step.norm_result = NormResult(total, factor, self._context.averaged(total) * factor, used_anywhere)
        return total if raw else step.norm_result.norm

    def scale_grads(self, factor: Factor) -> None:
        """Multiply the gradients by `factor`. It costs nothing: `update` applies it as it reads them."""
        self._step.scale(factor)

    def update(self, global_norm: torch.Tensor | None = None, factors: torch.Tensor | None = None) -> None:
        """Collective. Update the masters and this rank's shard of the weights, and consume the gradients.

        If the norm is not finite, it changes nothing and counts a skipped step. Each bucket's all-gather is
        scheduled as soon as the bucket is updated. A `ChainedOptimizer` passes `global_norm`. Parameters
        without a gradient are then updated too, since a copy on another stage may have had one. It may also
        pass further `factors`, one for each parameter of the table.
        """
        components, step, steps = self._components, self._step, self._components.buffer.steps
        self.finish_grad_sync()
        if global_norm is not None:
            every_param = torch.ones_like(steps, dtype=torch.bool)
            step.norm_result = NormResult(global_norm, 1, global_norm, every_param)
        elif step.norm_result is None:
            self.grad_norm()
        norm_result = cast(NormResult, step.norm_result)
        if self._options.update_unused:
            steps.copy_(steps.max())
        grad_scale = components.hooks.access.consume(self._context.averaged(step.factor), factors)
        step.consume(norm_result)
        self._model_buffers.broadcast()
        components.updater.run(
            norm_result.norm, norm_result.used, grad_scale, on_updated=components.param_sync.schedule_gather
        )
        # Makes autograd refuse a graph from before this step, as it does after any optimizer's.
        torch.autograd.graph.increment_version(components.trainable_params)

    def start_param_sync(self, launch_all: bool = False) -> None:
        """Collective. Wait for the all-gathers that cannot overlap the next forward. The rest run on.

        `update` has launched them all, except with `prefetch_one_bucket`. Then this starts the first.
        """
        if launch_all:
            self._components.param_sync.launch_all()
        self._components.param_sync.finish_blocking_gathers()
        devices.mark_step(self.device)

    # What a chain needs besides.

    def local_squared_norms(self, subsets: Iterable[frozenset[int] | None]) -> torch.Tensor:
        """Return this rank's terms of a chain's squared norms. Call `finish_grad_sync` first."""
        self._components.hooks.access.compute_squares()
        sums = torch.stack([self._components.norm.local_sum(indices) for indices in subsets])
        return sums.float() * self._context.averaged(self._step.factor) ** 2

    def local_zero_count(self) -> torch.Tensor:
        return self._components.norm.local_zeros()

    def resume_after_replay(self, factor: torch.Tensor) -> None:
        """Take up what a replayed iteration has left: gathered weights, and gradients that are summed."""
        self._components.param_sync.drop_replayed_gathers()
        self._step.set_summed(factor)

    # Between steps.

    def prepare_step(self, groups: Groups) -> None:
        """Before `update`, pick up the user's changes to the weights and the hyperparameters."""
        devices.require_supported_mode(self.device, stepping=True)
        self.state.sync_user_writes()
        named, self._params_to_check = self._params_to_check, []  # by now any other optimizer has been built
        consistency.warn_of_unowned(named)
        self.cuda_graphs.record_step()
        self._components.updater.hyperparameters.refresh(groups)

    def assign_hyperparameters(self, number: int, group: Mapping[str, Any]) -> None:
        """Write a group's new settings to the device at once, for a captured step to find."""
        if self._built is not None:
            self._built.updater.hyperparameters.assign(number, group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients and the pending factor."""
        components = self._components
        if self._step.stage is Stage.SUMMED or self._options.schedule.replays_backward:
            components.scales.discard_all_input_amaxes()
        components.param_sync.before_iteration()
        self._step.forget_unscale()
        if set_to_none:
            components.hooks.discard_all()
            for info in components.table.stateless:
                info.param.grad = None
        else:
            components.hooks.zero_all()
        self._step.reset()

    def set_requires_grad_sync(self, required: bool) -> bool:
        """Choose whether backward launches reductions, or only accumulates. Returns the earlier choice."""
        if (components := self._built) is None:
            return required
        earlier, components.grad_sync.requires_grad_sync = components.grad_sync.requires_grad_sync, required
        return earlier

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Only accumulate in backward, and let `.grad` show this rank's own gradient."""
        self.require_alive()
        earlier, was_inside = self.set_requires_grad_sync(False), self._step.in_no_sync
        self._step.in_no_sync = True
        try:
            yield
        finally:
            self._step.in_no_sync = was_inside
            self.set_requires_grad_sync(earlier)

    def start_grad_sync(self, complete: set[int] | None = None) -> None:
        """Collective. Launch the reduce-scatter of every bucket that is not deferred.

        With `complete`, a set of parameter indices, launch only buckets whose parameters are all in it.
        """
        components = self._components
        if self._step.stage is not Stage.SUMMED:
            components.param_sync.launch_all()
            components.hooks.apply_grad_edits()
            components.grad_sync.launch_outside_backward(complete)
            components.hooks.set_placeholders_if_reduced()

    def wait_for_grads(self) -> None:
        """Complete the reductions in flight, and launch none."""
        self._components.grad_sync.wait()

    def grad_view(self, info: ParamInfo, fused: bool) -> torch.Tensor:
        """Return a parameter's gradient in its bucket. With `fused`, the caller will add to it in place."""
        self._has_grad_views = True
        return self._components.grad_sync.main_grad(info.index, fused)

    def prepare_main_grads(self) -> None:
        """Zero or reopen the `main_grad`s that fused kernels will add to in the next backward."""
        if self._step.stage is not Stage.SUMMED:
            self._components.grad_sync.prepare_main_grads()

    def wait_for_params(self, launch: bool = True) -> None:
        """Complete the gathers. Without `launch`, only those that are in flight."""
        if (components := self._built) is not None:
            components.param_sync.wait_for_all() if launch else components.param_sync.wait_for_launched()

    def set_param_sync_overlap(self, enabled: bool) -> None:
        self._components.param_sync.blocking = not enabled

    def rendezvous(self, call: CollectiveCall, time_limit: float | None = None) -> None:
        """Collective. Begin a collective call: raise on every rank unless all are making the same one."""
        self._components.grad_sync.rendezvous(call, time_limit=time_limit)
        self._components.hooks.set_placeholders_if_reduced()

    def grad_version(self) -> object:
        """Apply the user's assignments to `.grad`, and return a token that changes with the gradients."""
        self._components.hooks.collect_param_grads()
        return self._step.resets, self._components.grad_sync.version

    @property
    def grad_hooks(self) -> GradHooks:
        """For `join.py` and `chunk.py`. Do not keep it across `rebuild_buckets`, which replaces it."""
        return self._components.hooks

    @property
    def step_state(self) -> StepState:
        """The step's stage, the pending factor on the gradients, and the inverse loss scale."""
        return self._step

    # Parameters and state.

    @property
    def params(self) -> ParamTable:
        return self._components.table

    @property
    def state(self) -> ShardedState:
        """Do not keep it across `rebuild_buckets`, which replaces it."""
        return self._components.state

    @property
    def ranks(self) -> int:
        return self._mesh.world.size

    def memory_report(self) -> MemoryReport:
        return self._components.memory_report(self._mesh.staging_bytes())

    def bucket_bytes(self) -> list[int]:
        return [b.plan.numel * b.formats.grad.dtype.itemsize for b in self._components.buffer.buckets]

    def take_over_replaced(self, groups: Groups) -> bool:
        """Train what the model has put in a parameter's place, or raise. Collective if it returns True."""
        if (changes := self._components.model_changes(self._model())) is not None:
            self.rendezvous(CollectiveCall.REBUILD)
            changes.apply(groups)
            self.rebuild_buckets(groups, self.newly_unfrozen())
        return changes is not None

    def add_unfrozen(self, groups: Groups) -> None:
        """Give state to parameters that have been unfrozen. Collective if there are any."""
        if unfrozen := self.newly_unfrozen():
            self.rendezvous(CollectiveCall.REBUILD)
            self.rebuild_buckets(groups, unfrozen)

    def newly_unfrozen(self) -> list[ParamInfo]:
        return [i for i in self.params.stateless if i.param.requires_grad or i.param.grad is not None]

    @torch.no_grad()
    def rebuild_buckets(
        self,
        groups: Groups,
        newly_trainable: Collection[ParamInfo] = (),
        attributes: AttributesById | None = None,
    ) -> None:
        """Collective. Rebuild the buckets, keeping state and gradients. Give `newly_trainable` state too."""
        self.cuda_graphs.require_movable()
        if self._has_grad_views:
            raise UsageError(
                "The optimizer has new parameters to train, which moves the buffers that main_grad and "
                "grad_buffer_view() show. Build a new optimizer, and load this one's state_dict() into it."
            )
        self._attributes = attributes or self._attributes
        table = self._checked_table(groups, {id(i.param) for i in (*self.params.stateful, *newly_trainable)})
        self._components.hooks.access.apply_factors()
        carryover = Carryover(self.state, self._components.hooks)
        version, required = self._components.grad_sync.version, self.set_requires_grad_sync(True)
        with self.release_on_error():
            self._close()  # first, so that the device never holds two copies of the state
            self._build(table, groups)
            self._components.grad_sync.version = version + 1
            self.set_requires_grad_sync(required)
            carryover.restore(self.state, self._components.hooks)

    @contextmanager
    def release_on_error(self) -> Iterator[None]:
        """Release the engine if the block fails, since a mix of old and new state must not train on."""
        try:
            yield
        except BaseException:
            self.release("its state was only partly written when an error came")
            raise

    def release(self, reason: str, collective: bool = True) -> None:
        """Let go of the parameters for good. Unless all ranks are doing so, it launches no queued gather."""
        if self._released_because is None:
            self._released_because = reason
            self._close(collective or not self._options.prefetch_one_bucket)
            self._mesh.close()
            del self._mesh, self._context, self._model_buffers

    @property
    def is_alive(self) -> bool:
        return self._released_because is None

    def require_alive(self) -> None:
        if (reason := self._released_because) is not None:
            raise UsageError(f"This optimizer can no longer be used: {reason}. Use a new one.")

    @property
    def _components(self) -> Components:
        self.require_alive()
        return cast(Components, self._built)

    def _checked_table(self, groups: Groups, stateful: Collection[int] = ()) -> ParamTable:
        """Collective. The ranks compare first, so that all of them pass or fail the later checks together."""
        options, model = self._options, self._model()
        table = ParamTable(groups, list(map(self._rule_of, groups)), model, self._attributes, stateful)
        consistency.require_same_setup(self._mesh, options, groups, table, model)
        check_params(table, model)
        return table

    def _build(self, table: ParamTable, groups: Groups) -> None:
        params = [info.param for info in table]
        ownership.release_owners(params, "a newer optimizer took over its parameters")
        self._built = Components(self._context, self._step, table, groups, self._model())
        ownership.register(params, self)

    def _close(self, launch_gathers: bool = True) -> None:
        if (components := self._built) is not None:
            self._built = None
            components.close(launch_gathers)
            ownership.unregister((info.param for info in components.table), self)
