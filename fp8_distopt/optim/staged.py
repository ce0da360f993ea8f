"""A `DistributedAdam` whose program sums, measures and scales the gradients in calls before `step()`."""

from __future__ import annotations

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import OptState

from fp8_distopt.comm.transport import Transport
from fp8_distopt.errors import UsageError
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.engine import Engine, Options
from fp8_distopt.optim.grad_sync import Call
from fp8_distopt.optim.marks import Section
from fp8_distopt.optim.norms import Norms, check_max_norm
from fp8_distopt.optim.regroup import regroup
from fp8_distopt.optim.update import clip_factor


class StagedAdam(DistributedAdam):
    """The base of adapters. Every unfrozen parameter takes every step, and all share one step count.

    A subclass sets these before it calls `__init__`, and gives each parameter a section.
    """

    adam_w_mode = True  # False adds the decay to the gradient
    average_grad_sync = True
    overlap_grad_sync = True
    _job: Transport | None = None  # all ranks of a split model: they share the norm, and skip together
    _no_sync_depth = 0

    def _section_of(self, param: torch.Tensor) -> Section:
        raise NotImplementedError

    @torch._disable_dynamo
    def step(
        self, closure: Callable[[], Any] | None = None, *, grad_scaler: torch.amp.GradScaler | None = None
    ) -> Any:
        """Collective. Updates the weights, unless a gradient is non-finite, and consumes the gradients."""
        engine = self._engine
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._fix_layout()
            self._follow_the_program()
            engine.hooks.consume()
            self._norms.catch_up()
            self._norms.begin_step()
            if grad_scaler is not None and grad_scaler.is_enabled():
                self._follow_scaler(grad_scaler)
            if (unscale := self._unscale()) is not None:
                self._norms.scale(unscale)
            steps, update = engine.held.steps, engine.update
            steps.copy_(steps.max())
            update.decoupled = self.adam_w_mode
            unfrozen = {entry.index for entry in engine.trained if entry.param.requires_grad}
            update.prepare(unfrozen, engine.hyper.table, self._factor(), self._job)
            self._norms.end_step()
            engine.loss_scale.report(update.grad_norm)
            engine.update_and_gather()
            self._begin_iteration()
            if self._optimizer_step_post_hooks:
                engine.params.wait_for_all()
        return loss

    @torch._disable_dynamo
    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = False) -> None:
        """Discards the gradients, and any factor on them. `set_to_none` changes nothing."""
        super().zero_grad()
        self._apply_sections()
        self._norms.forget()
        self._engine.grads.open_for_adding(self._viewed)
        self._begin_iteration()

    @contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Backwards in here only accumulate, always straight into the buckets."""
        self._no_sync_depth += 1
        self._pause_or_resume()
        try:
            yield
        finally:
            self._no_sync_depth -= 1
            self._last_backward_is_next = True
            if hasattr(self._built, "grads"):
                self._pause_or_resume()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._sections_changed = True

    def _make_engine(
        self, model: nn.Module | None, process_group: dist.ProcessGroup | None, options: Options
    ) -> Engine:
        # A parameter that joins later starts in a plain section, until the next `_apply_sections`.
        self._sections = defaultdict(Section, self._wanted_sections())
        self._precedence: dict[int, int] = {}
        self._sections_changed = self._last_backward_is_next = False
        self._viewed: set[int] = set()
        self._complete: set[int] = set()
        options = dataclasses.replace(
            options, broadcast_bystanders=False, gather_one_ahead=self._job is not None
        )
        engine = Engine(self.param_groups, model, process_group, options, self._sections)
        engine.hooks.admit = partial(StagedAdam._admit, weakref.proxy(self))
        engine.grads.paused = not self.overlap_grad_sync
        self._norms = Norms(engine, self._job)
        engine.hooks.on_cleared = self._norms.forget
        return engine

    def _wanted_sections(self) -> dict[int, Section]:
        return {id(p): self._section_of(p) for group in self.param_groups for p in group["params"]}

    def _apply_sections(self) -> None:
        """Collective, if the sections or their order have changed."""
        engine = self._engine
        if self._sections_changed:
            wanted = self._wanted_sections()
            if wanted != self._sections or self._precedence != engine.precedence:
                engine.hooks.meet(Call.REGROUP)
                self._sections.update(wanted)
                engine.precedence = dict(self._precedence)
                regroup(engine, self.param_groups)
                self._present_groups()
            self._sections_changed = False

    def _fix_layout(self) -> None:
        """Comes before every use of the state, which a subclass may take as the end of its choices."""
        self._apply_sections()

    def _entries_of(self, params: Iterable[torch.Tensor] | torch.Tensor) -> list[Entry]:
        entry_of = self._engine.entry_of
        listed = [params] if isinstance(params, torch.Tensor) else list(params)
        if not all(id(param) in entry_of for param in listed):
            raise UsageError(
                f"A tensor was passed that is not managed by this {type(self).__name__}. "
                "Pass only the optimizer's own parameters."
            )
        return [entry_of[id(param)] for param in listed]

    @torch.no_grad()
    def _view_of(self, param: torch.Tensor) -> torch.Tensor:
        """The gradient in its bucket. Additions count, from `zero_grad` until the bucket leaves."""
        engine = self._engine
        self._fix_layout()
        (entry,) = self._entries_of(param)
        if not entry.kind.trainable:
            raise UsageError(f"'{entry.name}' is frozen, so it has no gradient buffer. Leave it out.")
        bucket = engine.held.home_of(entry.index)[0]
        assert bucket.grads is not None
        if entry.index not in self._viewed:
            self._viewed.add(entry.index)
            engine.pinned, engine.grads.capturable = True, self._job is None
            engine.grads.open_for_adding([entry.index])
            self._pause_or_resume()
        return entry.view(bucket.grads[bucket.members[entry.index][1].span])

    @torch.no_grad()
    def _start_sum(self, complete: Iterable[torch.Tensor]) -> None:
        """Collective. Sends the buckets whose gradients have all been called complete."""
        self._fix_layout()
        self._complete.update(entry.index for entry in self._entries_of(complete))
        self._engine.params.launch_all()
        self._engine.hooks.send_within(self._complete)

    @torch.no_grad()
    def _finish_sum(self) -> None:
        self._fix_layout()
        self._norms.sum()

    @torch.no_grad()
    def _norm_of(self, params: Iterable[torch.Tensor] | None, force: bool = False) -> torch.Tensor:
        """Collective, unless it is known. With every factor so far."""
        engine = self._engine
        self._fix_layout()
        self._take_in_unfrozen()
        chosen = None if params is None else frozenset(entry.index for entry in self._entries_of(params))
        norm = self._norms.of(chosen, force) * self._factor() / engine.mesh.world.size
        return norm if engine.loss_scale.inverse is None else norm * engine.loss_scale.inverse

    def _clip(self, max_norm: float, params: Iterable[torch.Tensor] | None) -> torch.Tensor:
        """Scales all gradients by what the norm of `params` asks for, and returns that norm."""
        check_max_norm(max_norm)
        norm = self._norm_of(params)
        self._norms.scale(clip_factor(norm, max_norm))
        return norm

    def _unscale_now(self, inverse: torch.Tensor) -> dict[torch.device, torch.Tensor]:
        """Collective. Returns a GradScaler's flags."""
        norm = self._norm_of(None)
        self._norms.scale(inverse)
        return {norm.device: (~norm.isfinite()).float()}

    def _follow_scaler(self, scaler: torch.amp.GradScaler) -> None:
        """For a scaler that passes itself to `step`. It reads the verdict after the step has written it."""
        record, engine = scaler._per_optimizer_states[id(self)], self._engine
        if record["stage"] is OptState.READY:
            self._norms.scale(inverse_scale(scaler))
        found_inf = torch.zeros((), dtype=torch.float32, device=engine.device)
        record["found_inf_per_device"] = {engine.device: found_inf}
        engine.loss_scale.report_to(found_inf)

    def _factor(self) -> torch.Tensor:
        """On the rank-averaged gradients."""
        return self._norms.factor * (1 if self.average_grad_sync else self._engine.mesh.world.size)

    def _begin_iteration(self) -> None:
        self._last_backward_is_next = False
        self._complete.clear()
        self._pause_or_resume()

    def _pause_or_resume(self) -> None:
        # Nothing tells of a write to a view, so its bucket may leave only in a backward known to be the last.
        unsafe = bool(self._viewed) and not self._last_backward_is_next
        self._built.grads.paused = unsafe or bool(self._no_sync_depth) or not self.overlap_grad_sync

    def _admit(self, entry: Entry) -> None:
        engine = self._built
        if self._norms.is_scaled:
            if engine.grads.used:
                raise UsageError(
                    f"A gradient of '{entry.name}' arrived after the gradients had been clipped or unscaled. "
                    "Do that after the last backward of a step."
                )
            self._norms.forget()  # model.zero_grad() has discarded what the factor was for
        if entry.index in self._viewed and not engine.grads.is_open_for_adding(entry.index):
            raise UsageError(
                f"A gradient of '{entry.name}' arrived while its buffer was not open, so what was added to "
                "main_grad or grad_buffer_view() is lost. Call optimizer.zero_grad() before a step's first "
                "backward, run all but the last under no_sync(), and sum or measure only after the last."
            )
        engine.params.launch_all()  # ahead of any reduction, whichever weights this rank has read


def inverse_scale(scaler: torch.amp.GradScaler) -> torch.Tensor:
    if scaler._scale is None:
        raise UsageError("This GradScaler has scaled no loss yet. Call scaler.scale(loss).backward() first.")
    return scaler._scale.reciprocal()
