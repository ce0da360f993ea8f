"""The engine under every front end. A step is five phases:

    finish_grad_sync()  ->  grad_norm()  ->  scale_grads(factor)  ->  update()  ->  start_param_sync()

Front ends (`optimizer.py`, `chain.py`, the adapters) differ in when they call a phase, never in how it works.
The engine's other methods steer the gradients and gathers between steps, and give access to the state.
"""

import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt import comm, ownership
from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.kernels import select_kernels
from fp8_distopt.optim.buffers.attributes import ParamAttributes
from fp8_distopt.optim.buffers.param_checks import check_params
from fp8_distopt.optim.buffers.param_table import Groups, ParamInfo, ParamTable
from fp8_distopt.optim.components import Components
from fp8_distopt.optim.grads.rendezvous import Call
from fp8_distopt.optim.grads.step_state import Factor, Measurement, Stage, StepState
from fp8_distopt.optim.memory import MemoryReport, memory_report
from fp8_distopt.optim.options import Context, Options
from fp8_distopt.optim.rules.rule import UpdateRule
from fp8_distopt.optim.state import replicas
from fp8_distopt.optim.state.regroup import Carryover
from fp8_distopt.optim.state.sharded_state import ShardedState
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.graphs import GraphState

__all__ = ["Call", "Engine", "Stage", "check_max_norm", "clip_factor"]

Attributes = Mapping[int, ParamAttributes]  # by the id of a parameter


def check_max_norm(max_norm: float) -> None:
    if isinstance(max_norm, bool) or not max_norm > 0:
        raise ConfigError(f"max_norm={max_norm!r} is impossible. Pass a number above 0.")


def clip_factor(norm: torch.Tensor, max_norm: float | torch.Tensor) -> torch.Tensor:
    """Return the factor that `torch.nn.utils.clip_grad_norm_` would apply."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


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
        attributes: Attributes | None = None,
    ) -> None:
        self.device = next(param for group in groups for param in group["params"]).device
        devices.require_supported_mode(self.device)
        self._rule_of, self._attributes, self._options = rule_of, attributes, options
        self._model = weakref.ref(model) if model is not None else lambda: None
        self._mesh = mesh = comm.connect(process_group, self.device, options.transport)
        try:
            table = self._checked_table(groups)
            kernels = select_kernels(options.kernels, self.device)
            mesh.split(options.shard_size)
        except Exception:
            mesh.close()
            raise
        self._step, self._graphs = StepState(self.device), GraphState(self.device)
        self._context = Context(options, mesh, kernels, self._graphs)
        self._components: Components | None = None
        self._released_because: str | None = None
        self._has_grad_views = False
        self._build(table, groups)
        replicas.broadcast_unmanaged(self._unmanaged(table), mesh.world)
        self._maybe_unowned = list(model.named_parameters()) if model is not None and self.ranks > 1 else []

    # The five phases.

    def finish_grad_sync(self, last: bool = True) -> None:
        """Collective. Leave the gradients' sum over the ranks in the shards.

        With `last`, the sums are for the coming update, and a further gradient is an error. Otherwise
        further backwards add to them.
        """
        parts, step = self._parts, self._step
        if step.stage is Stage.SUMMED:
            return
        if step.stage is Stage.CONSUMED:
            step.reset()
        parts.param_sync.launch_all()  # every rank launches its gathers before its reductions
        if last:
            parts.hooks.finish_for_step()
            step.stage, step.measured = Stage.SUMMED, None
        else:
            parts.hooks.finish(Call.SUM)

    def grad_norm(self, indices: frozenset[int] | None = None, raw: bool = False) -> torch.Tensor:
        """Collective. Return the 2-norm of the averaged and scaled gradients, or with `raw`, of their sums.

        It sums them first if need be. From an update until the next gradient, it gives that update's norms.
        """
        parts, step = self._parts, self._step
        if step.stage is Stage.CONSUMED:
            self.rendezvous(Call.LAST_NORM)
        else:
            self.finish_grad_sync(last=False)
            parts.norm.measure()
        if step.stage is not Stage.SUMMED or indices is not None:
            total = parts.norm.total(indices)
            return total if raw else self._averaged(total) * step.factor
        used = parts.hooks.stepped
        if self._options.update_unused:
            used = {info.index for info in parts.table.trainable if info.param.requires_grad}
        (total, used_anywhere), factor = parts.norm.total_and_used(used), step.factor
        step.measured = Measurement(total, factor, self._averaged(total) * factor, used_anywhere)
        return total if raw else step.measured.norm

    def scale_grads(self, factor: Factor) -> None:
        """Multiply the gradients by `factor`. It costs nothing: `update` applies it as it reads them."""
        self._step.scale(factor)

    def update(self, job_norm: torch.Tensor | None = None) -> None:
        """Collective. Update the masters and this rank's shard of the weights, and consume the gradients.

        If the norm is not finite, it changes nothing and counts a skipped step. A chain passes `job_norm`.
        Every parameter is then updated, so that copies on ranks that use them differently stay equal.
        A bucket's gather is queued as soon as it is updated, and can overlap the next bucket's update.
        """
        parts, step, steps = self._parts, self._step, self._parts.buffer.steps
        self.finish_grad_sync()
        if job_norm is not None:
            step.measured = Measurement(job_norm, 1, job_norm, torch.ones_like(steps, dtype=torch.bool))
        elif step.measured is None:
            self.grad_norm()
        measured = cast(Measurement, step.measured)
        if self._options.update_unused:
            steps.copy_(steps.max())
        grad_scale = self._averaged(step.factor)
        step.consume(measured)
        parts.updater.run(measured.norm, measured.used, grad_scale, on_updated=parts.param_sync.enqueue)
        # Makes autograd refuse a graph from before this step, as it does after any optimizer's.
        torch.autograd.graph.increment_version(parts.trainable_params)

    def start_param_sync(self, launch_all: bool = False) -> None:
        """Collective. Start the all-gathers, and complete those that cannot overlap the next forward."""
        if launch_all:
            self._parts.param_sync.launch_all()
        self._parts.param_sync.start()
        devices.mark_step(self.device)

    # Other views of the norm.

    def param_grad_norms(self) -> torch.Tensor:
        """Collective. As `grad_norm`, for each parameter by itself."""
        self.finish_grad_sync(last=False)
        self._parts.norm.measure()
        return self._averaged(self._parts.norm.per_param()) * self._step.factor

    def local_squared_norm(self) -> torch.Tensor:
        """Return this rank's term of a chain's squared norm. Call `finish_grad_sync` first."""
        self._parts.norm.measure()
        return self._parts.norm.local_sum().float() * self._averaged(self._step.factor) ** 2

    def local_zero_count(self) -> torch.Tensor:
        return self._parts.norm.local_zeros()

    # Between steps.

    def prepare_step(self, groups: Groups) -> None:
        """Before `update`, take in what the program has done to the weights and the hyperparameters."""
        devices.require_supported_mode(self.device, stepping=True)
        self.state.adopt_writes()
        named, self._maybe_unowned = self._maybe_unowned, []  # by now any other optimizer has been built
        if unowned := [name for name, p in named if p.requires_grad and ownership.owner_of(p) is None]:
            warnings.warn(
                f"No DistributedAdam holds '{unowned[0]}' ({len(unowned)} such parameters), so nothing "
                "averages its gradient over the ranks. Pass it in, freeze it, or all-reduce it yourself.",
                stacklevel=1,
            )
        self._graphs.record_step()
        self._parts.updater.hyperparameters.refresh(groups)

    def assign_hyperparameters(self, number: int, group: Mapping[str, Any]) -> None:
        """Write a group's new settings to the device at once, for a captured step to find."""
        if self._components is not None:
            self._components.updater.hyperparameters.assign(number, group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients and the pending factor."""
        parts = self._parts
        for info in parts.table if self._step.stage is Stage.SUMMED else ():
            parts.scales.discard_input_amaxes(info.index)
        self._step.forget_unscale()
        if set_to_none:
            parts.hooks.discard_all()
            for info in parts.table.stateless:
                info.param.grad = None
        else:
            for grad in (info.param.grad for info in parts.table if info.param.grad is not None):
                grad.detach().zero_()
        self._step.reset()

    def set_requires_grad_sync(self, required: bool) -> bool:
        """Choose whether backward launches reductions, or only accumulates. Returns the earlier choice."""
        if (parts := self._components) is None:
            return required
        earlier, parts.grad_sync.paused = not parts.grad_sync.paused, not required
        return earlier

    def start_grad_sync(self, complete: set[int] | None = None) -> None:
        """Collective. Launch the buckets that are not deferred, or those that `complete` covers."""
        parts = self._parts
        if self._step.stage is not Stage.SUMMED:
            parts.param_sync.launch_all()
            parts.hooks.reconcile()
            parts.grad_sync.launch_all() if complete is None else parts.grad_sync.launch_within(complete)
            parts.hooks.mark_all_once_reduced()

    def wait_for_grads(self) -> None:
        """Complete the reductions in flight, and launch none."""
        self._parts.grad_sync.wait()

    def grad_view(self, info: ParamInfo, fused: bool) -> torch.Tensor:
        """Return a parameter's gradient in its bucket. With `fused`, the caller will add to it in place."""
        parts, self._has_grad_views = self._parts, True
        bucket = parts.buffer.locate(info.index)[0]
        assert bucket.grads is not None
        if fused and info.index not in parts.grad_sync.fused:
            parts.grad_sync.open_for_fused([info.index])
        return info.view(bucket.grads[bucket.members[info.index][1].span])

    def open_grad_views(self) -> None:
        """Make the fused views ready for the next backward to add to."""
        if self._step.stage is not Stage.SUMMED:
            self._parts.grad_sync.open_for_fused()

    def wait_for_params(self, launch: bool = True) -> None:
        """Complete the gathers. Without `launch`, only those that are in flight."""
        if (parts := self._components) is not None:
            parts.param_sync.wait_for_all() if launch else parts.param_sync.wait_for_launched()

    def set_param_sync_overlap(self, enabled: bool) -> None:
        self._parts.param_sync.blocking = not enabled

    def rendezvous(self, call: Call) -> None:
        """Collective. Begin a collective call: raise on every rank unless all are making the same one."""
        self._parts.grad_sync.rendezvous(call)
        self._parts.hooks.mark_all_once_reduced()

    def grad_version(self) -> object:
        """Take in what the program has done to `.grad`. The result changes whenever the gradients do."""
        self._parts.hooks.collect()
        return self._step.resets, self._parts.grad_sync.version

    def has_grads(self) -> bool:
        """Whether this rank has got gradients, or has joined a reduction, since the last step."""
        self._parts.hooks.collect()
        return bool(self._parts.grad_sync.used or self._parts.grad_sync.has_reduced)

    @property
    def step_state(self) -> StepState:
        """For reading: the stage of the step, the pending factor, and a GradScaler's part in it."""
        return self._step

    # Parameters and state.

    @property
    def params(self) -> ParamTable:
        return self._parts.table

    @property
    def state(self) -> ShardedState:
        """Do not keep it across `regroup`, which replaces it."""
        return self._parts.state

    @property
    def ranks(self) -> int:
        return self._mesh.world.size

    def memory_report(self) -> MemoryReport:
        parts = self._parts
        tables = [*parts.updater.tensors(), *parts.norm.tensors()]
        return memory_report(parts.buffer, parts.scales, tables, self._mesh.staging_bytes())

    def bucket_bytes(self) -> list[int]:
        return [b.plan.numel * b.formats.grad.dtype.itemsize for b in self._parts.buffer.buckets]

    def add_unfrozen(self, groups: Groups) -> None:
        """Give state to parameters that have been unfrozen. Collective if there are any."""
        if unfrozen := self.unfrozen():
            self.rendezvous(Call.REGROUP)
            self.regroup(groups, unfrozen)

    def unfrozen(self) -> list[ParamInfo]:
        return [i for i in self.params.stateless if i.param.requires_grad or i.param.grad is not None]

    @torch.no_grad()
    def regroup(
        self, groups: Groups, new_state: Collection[ParamInfo] = (), attributes: Attributes | None = None
    ) -> None:
        """Collective. Lay the buckets out anew, keeping state and gradients. `new_state` get state too."""
        if self._graphs.has_step or self._graphs.active:
            raise UsageError(
                "The optimizer has new parameters to train, which moves the buffers that a CUDA graph holds. "
                "Add or unfreeze parameters, and take one step, before the capture."
            )
        if self._has_grad_views:
            raise UsageError(
                "The optimizer has new parameters to train, which moves the buffers that main_grad and "
                "grad_buffer_view() show. Build a new optimizer, and load this one's state_dict() into it."
            )
        self._attributes = attributes or self._attributes
        table = self._checked_table(groups, {id(i.param) for i in (*self.params.trainable, *new_state)})
        carryover, paused = Carryover(self.state, self._parts.hooks), self._parts.grad_sync.paused
        version = self._parts.grad_sync.version
        with self.overwriting():
            self._close()  # first, so that the device never holds two copies of the state
            self._build(table, groups)
            self._parts.grad_sync.paused, self._parts.grad_sync.version = paused, version + 1
            carryover.restore(self.state, self._parts.hooks)

    @contextmanager
    def overwriting(self) -> Iterator[None]:
        """Release the engine if the block fails, since a mix of old and new state must not train on."""
        try:
            yield
        except BaseException:
            self.release("its state was only partly written when an error came")
            raise

    def release(self, reason: str, launch_gathers: bool = True) -> None:
        """Let go of the parameters for good. A finalizer must not launch gathers that others may not join."""
        if self._released_because is None:
            self._released_because = reason
            self._close(launch_gathers)
            self._mesh.close()
            del self._mesh, self._context

    def require_alive(self) -> None:
        if (reason := self._released_because) is not None:
            raise UsageError(f"This optimizer can no longer be used: {reason}. Use a new one.")

    @property
    def _parts(self) -> Components:
        self.require_alive()
        return cast(Components, self._components)

    def _averaged(self, summed: Any) -> Any:
        factor = self._options.grad_factor
        return summed / self.ranks if factor is None else summed * factor

    def _unmanaged(self, table: ParamTable) -> dict[str, torch.Tensor]:
        return replicas.unmanaged_tensors(self._model() if self._options.broadcast_unmanaged else None, table)

    def _checked_table(self, groups: Groups, stateful: Collection[int] = ()) -> ParamTable:
        """Collective. The ranks compare first, so that all of them pass or fail the later checks together."""
        options, model = self._options, self._model()
        table = ParamTable(groups, list(map(self._rule_of, groups)), model, self._attributes, stateful)
        shards = options.shard_size or self.ranks
        names = ("bucket_cap_mb", "shard_grads", "check_replicas_every")
        settings = {"shard_size": shards} | {name: getattr(options, name) for name in names}
        replicas.require_same_setup(self._mesh.control, settings, groups, table, self._unmanaged(table))
        check_params(table, model, shards)
        return table

    def _build(self, table: ParamTable, groups: Groups) -> None:
        params = [info.param for info in table]
        ownership.release_owners(params, "a newer optimizer took over its parameters")
        self._components = Components(self._context, self._step, table, groups, self._model())
        ownership.register(params, self)

    def _close(self, launch_gathers: bool = True) -> None:
        if (parts := self._components) is not None:
            self._components = None
            parts.close(launch_gathers)
            ownership.unregister((info.param for info in parts.table), self)
