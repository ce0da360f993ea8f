"""`Join([optimizer])`: a rank that has run out of inputs adds zero gradients, and keeps updating its shard.

`comm/join.py` describes the messages. `Join` calls `main_hook` once for each of them, not once per iteration.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, JoinHook

from fp8_distopt.comm.join import Request
from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.engine import Engine
from fp8_distopt.runtime import devices, torch_private


class Follower(Protocol):
    """What the hook needs of its optimizer."""

    @property
    def join_process_group(self) -> Any: ...

    def _join_settings(self) -> Request: ...

    def _adopt_settings(self, request: Request) -> None: ...

    def _run_phases(self, *factors: float | torch.Tensor) -> None: ...


_being_set_up: list[weakref.ref[OptimizerJoinHook]] = []


class OptimizerJoinHook(JoinHook):
    def __init__(self, optimizer: Follower, engine: Engine, divide_by_initial_world_size: bool) -> None:
        self.optimizer, self.engine = optimizer, engine
        self._divide_by_initial_world_size = divide_by_initial_world_size
        self._members: Sequence[OptimizerJoinHook] = ()  # the other hooks of this Join, if it is the first
        self._notifier: _Notifier | None = None
        self._is_first = self._has_joined = self._has_followed = False
        _being_set_up.append(weakref.ref(self))

    def main_hook(self) -> None:
        if not self._is_first:
            return
        number = torch.zeros(1, dtype=torch.int64, device=self.engine.device)
        if self._members:
            dist.all_reduce(number, dist.ReduceOp.MAX, self.optimizer.join_process_group)
        (self, *self._members)[int(number) if self._members else 0]._answer()

    @torch.no_grad()
    def post_hook(self, is_last_joiner: bool) -> None:
        """Give all ranks the settings, and the pending edits, of one that ran out last."""
        hooks, optimizer = self.engine.grad_hooks, self.optimizer
        is_last_joiner = is_last_joiner and not self._has_followed  # `Join` does not see `before_leaving`
        hooks.apply_grad_edits()
        agreement = hooks.access.agreement
        own: Request = agreement.describe() | optimizer._join_settings() | {"call": []}
        with hooks.join.without_notifying():
            request = hooks.join.exchange((lambda: own) if is_last_joiner else None)
            if not is_last_joiner:
                hooks.access.follow(request)
                optimizer._adopt_settings(request)
                if hooks.sync.holds_sums:  # the others' last backward, which no step has followed
                    hooks.set_placeholders_if_reduced()
                elif not request["consumed"] and not hooks.sync.used:
                    self.engine.zero_grad()
        hooks.join.close()
        self._has_joined = self._has_followed = False
        if self._notifier is not None:
            self._notifier.has_ended = True

    @torch.no_grad()
    def _answer(self) -> None:
        hooks = self.engine.grad_hooks
        if not self._has_joined:
            self._has_joined = True
            hooks.apply_grad_edits()
            if hooks.only_accumulated and hooks.sync.used and not hooks.sync.holds_sums:
                self.engine.zero_grad()  # DDP never sends what a rank accumulated before it ran out
        with hooks.join.without_notifying():
            hooks.before_reduction()
            has_request = hooks.sync.answer_one_message()
            if has_request and not (request := hooks.join.exchange(None)):
                return  # every rank has run out
            self._has_followed = True
            if not has_request:
                return
            hooks.access.follow(request)
            if request["call"] == ["step"]:
                self.optimizer._adopt_settings(request)
                if request["overflowed"]:
                    hooks.step.overflowed = torch.ones((), dtype=torch.bool, device=self.engine.device)
                self.optimizer._run_phases(request["factor"], *request["factors"])


class _Notifier:
    """It holds the hook and the optimizer weakly, since the engine holds it."""

    def __init__(self, hook: OptimizerJoinHook, first: Follower, number: int | None) -> None:
        self._hook, self._first, self._number = weakref.ref(hook), weakref.ref(first), number
        self.has_ended = False

    @property
    def is_open(self) -> bool:
        """A `Join` that is kept may be entered again. One left by an error does not tell its hooks."""
        return self._first() is not None and not (self.has_ended and self._hook() is None)

    def notify(self) -> None:
        first: Any = self._first()
        with torch_private.no_dispatch_modes():
            Join.notify_join_context(first)
            if self._number is not None:
                number = torch.full((1,), self._number, dtype=torch.int64, device=first.join_device)
                dist.all_reduce(number, dist.ReduceOp.MAX, first.join_process_group, async_op=True)

    def answer(self) -> None:
        if (hook := self._hook()) is not None:
            hook._answer()


def finish_setup() -> None:
    """Connect the hooks of a new `Join`. It has configured its joinables before it asks for their group."""
    hooks = [hook for reference in _being_set_up if (hook := reference()) is not None]
    _being_set_up.clear()
    if not hooks:
        return
    first, config = hooks[0], torch_private.join_config(hooks[0].optimizer)
    others = [j for j in torch_private.joinables_being_set_up() if all(j is not h.optimizer for h in hooks)]
    if config.enable and others:  # their hooks expect one call per iteration, and would get one per message
        raise ConfigError(
            f"Join cannot combine this optimizer with another kind of joinable, here "
            f"{type(others[0]).__name__}. Use Join([optimizer]) without a DDP wrapper, and make any other "
            "collective call after the block."
        )
    if config.enable and not all(hook.engine.grad_hooks.join.is_allowed for hook in hooks):
        raise ConfigError(
            "Join is for ranks that run different numbers of steps, which same_program=True rules out. "
            "Remove one of the two."
        )
    if config.enable and len(hooks) > 1 and not devices.is_host(first.engine.device):
        raise ConfigError(
            "On an accelerator, Join takes one optimizer, since a rank that has run out cannot follow "
            "the order of two optimizers' collectives. Use one optimizer with several parameter groups."
        )
    first._is_first, first._members = True, hooks[1:]
    for number, hook in enumerate(hooks):
        state = hook.engine.grad_hooks.join
        state.close()
        state.divide_by_initial_world_size = hook._divide_by_initial_world_size
        is_open = config.enable and hook.engine.ranks > 1
        hook._notifier = _Notifier(hook, first.optimizer, number if hooks[1:] else None) if is_open else None
        state.notifier = hook._notifier
