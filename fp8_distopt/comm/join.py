"""What ranks that still have inputs tell those that have run out, under `torch.distributed.algorithms.Join`.

A rank that has run out is *joined*, and the others are *active*. A joined rank waits in `Join`'s own
all-reduce, so the active ranks *notify* it, with that all-reduce, before each message on the control group.
It then answers that one message. Before a collective call, the lowest active rank, the *leader*, sends it a
*request* that names the call, so that it can make the same one.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from fp8_distopt.comm.control import ControlGroup

Request = dict[str, Any]


class Notifier(Protocol):
    @property
    def is_open(self) -> bool: ...

    def notify(self) -> None: ...

    def answer(self) -> None: ...


class JoinState:
    """One engine's part in a `Join`. Outside one, every method does nothing."""

    def __init__(self, control: ControlGroup, ranks: int, is_allowed: bool) -> None:
        self._control, self._ranks, self.is_allowed = control, ranks, is_allowed
        self.notifier: Notifier | None = None
        self.divide_by_initial_world_size = True
        self.leader, self.active_ranks = 0, ranks  # as of the last request
        self._was_active = True  # in the last exchange
        self._edits: list[tuple[Any, ...]] = []
        self._notified = self._in_call = False

    @property
    def is_open(self) -> bool:
        return self.notifier is not None and self.notifier.is_open

    @property
    def has_joined_ranks(self) -> bool:
        return self.active_ranks < self._ranks

    @property
    def has_unsent_edits(self) -> bool:
        return bool(self._edits)

    @property
    def divisor(self) -> int:
        """What the sum of the ranks' gradients is divided by."""
        return self._ranks if self.divide_by_initial_world_size else self.active_ranks

    def record(self, *edit: Any) -> None:
        """Keep an edit of the gradients that needed no communication, for the next request to carry."""
        if self.is_open and not self._in_call:
            self._edits.append(edit)

    def notify_early(self) -> None:
        """Notify for the next message now. With `throw_on_early_termination`, this is what raises."""
        if self.notifier is not None and self.is_open and not self._in_call and not self._notified:
            self.notifier.notify()
            self._notified = True

    def before_message(self) -> None:
        self.notify_early()
        self._notified = False

    def before_leaving(self) -> None:
        """On running out of inputs, answer the message that a read of a sharded weight has notified for."""
        if self.notifier is not None and self._notified:
            self._notified = False
            self.notifier.answer()

    @contextmanager
    def call(self, rendezvous: Callable[[], None], request: Callable[[], Request]) -> Iterator[None]:
        """Collective. On an active rank, have the joined ranks make the call that the block makes."""
        if not self.is_open or self._in_call:
            yield
            return
        rendezvous()
        self.exchange(request)
        with self.without_notifying():
            yield

    @contextmanager
    def without_notifying(self) -> Iterator[None]:
        earlier, self._in_call = self._in_call, True
        try:
            yield
        finally:
            self._in_call = earlier

    def exchange(self, request: Callable[[], Request] | None) -> Request:
        """Collective. Active ranks pass a request, and joined ones get the leader's, with its "edits"."""
        control, (edits, self._edits) = self._control, (self._edits, [])
        is_active = request is not None
        if control.all_reduce_max([is_active != self._was_active])[0]:  # only then are the ranks counted
            self._count_active(is_active)
        if not self.has_joined_ranks or not self.active_ranks:
            return {}
        own = request() | {"edits": edits} if request is not None and control.rank == self.leader else None
        received = json.loads(control.broadcast_text(self.leader, json.dumps(own, default=_number)))
        del received["edits"][: len(edits)]  # this rank made those itself, before it ran out
        return received

    def close(self) -> None:
        self.leader, self.active_ranks, self._was_active = 0, self._ranks, True

    def _count_active(self, is_active: bool) -> None:
        control, self._was_active = self._control, is_active
        active = [rank for rank, flag in enumerate(control.gather_text("1" * is_active)) if flag]
        summary = json.dumps([min(active, default=0), len(active)])
        self.leader, count = json.loads(control.broadcast_text(0, summary))
        self.active_ranks = self._ranks - control.size + count


def _number(value: Any) -> Any:
    if isinstance(value, torch.Tensor) or hasattr(value, "__float__"):
        return float(value)
    return list(value)  # Hydra has a list class of its own
