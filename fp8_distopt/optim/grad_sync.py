"""The state machine that carries gradients from their buckets to their shards.

A round is one reduce-scatter of each bucket, in the layout's order. Every backward outside `no_sync`
is a round, and is announced to the other ranks. Before a step the ranks vote, and run rounds until none
has anything left to send. So ranks that ran fewer backwards join the others' rounds instead of hanging.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from fp8_distopt import devices
from fp8_distopt.comm.host import Host
from fp8_distopt.comm.transport import LocalTransport, Transport, Work
from fp8_distopt.errors import RankMismatchError, UsageError
from fp8_distopt.optim.buffers import Bucket
from fp8_distopt.optim.capture import Captures

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 20.0
_UNEVEN_DISCARDS = (
    "The ranks cleared their gradients after different numbers of backward calls, so this step would mix "
    "kept and cleared gradients. It was dropped. Run a backward that only some ranks make, and whose "
    "gradients you clear, under optimizer.no_sync()."
)
_SHARED_GROUP = (
    "Two optimizers on one process group reduced their buckets in different orders on different ranks. "
    "Use one optimizer with several parameter groups, or run the backwards under each one's no_sync()."
)


class Phase(Enum):
    EMPTY = auto()  # nothing since the last step
    LOCAL = auto()  # holds gradients that have not been sent
    SENT = auto()  # the own shard holds the sum, once `work` ends; the other shards are stale


@dataclass(eq=False)
class _Slot:
    bucket: Bucket
    number: int
    phase: Phase = Phase.EMPTY
    work: Work | None = None
    written: set[int] = field(default_factory=set)  # other parameters' elements are left from earlier steps
    late: dict[int, torch.Tensor] = field(default_factory=dict)  # arrived after the bucket had closed
    shared: bool = False  # has been sent since the last step


@dataclass
class _Round:
    awaited: list[set[int]]  # per bucket, the parameters that have not arrived
    closed: int = 0  # buckets before this take no more gradients
    sent: int = 0


class GradSync:
    def __init__(
        self, buckets: Sequence[Bucket], transport: Transport, host: Host, captures: Captures, overlap: bool
    ) -> None:
        self._slots = [_Slot(bucket, number) for number, bucket in enumerate(buckets)]
        self._slot_of = {index: slot for slot in self._slots for index in slot.bucket.grad_views}
        self._transport, self._host, self._captures = transport, host, captures
        self._communicate, self._overlap = not isinstance(transport, LocalTransport), overlap
        self._round: _Round | None = None
        self._rounds = 0
        self._last_discard = self._discards = 0  # a round count, and a hash of all such since the last step
        self._alone = False  # other ranks have not joined this one's last round
        self.used: set[int] = set()
        self.paused = False

    @property
    def has_sent(self) -> bool:
        return self._rounds > 0

    def begin_backward(self) -> None:
        """Writing to a bucket waits for its last round, and so for ranks that may be waiting for this one.

        If they do not come, gradients are kept aside. Waiting on a stream never blocks the host.
        """
        if self._round is None and self.has_sent and devices.is_host(self._slots[0].bucket.grads.device):
            was_alone = self._alone
            self._alone = not self._host.answered(0 if was_alone else PATIENCE_SECONDS)
            if self._alone and not was_alone:
                logger.warning(
                    "Other ranks have not run the last backward after %g s. Gradients are kept aside until "
                    "they do, or until step(), which takes memory and may change the order of sums.",
                    PATIENCE_SECONDS,
                )

    def target(self, index: int) -> tuple[torch.Tensor, bool]:
        """Where the parameter's next gradient goes, and whether it is added or overwrites."""
        slot = self._slot_of[index]
        self.used.add(index)
        if self._alone or (self._round is not None and slot.number < self._round.closed):
            return self._late_target(slot, index)
        self._open(slot)
        add = index in slot.written
        slot.written.add(index)
        return slot.bucket.grad_views[index], add

    def write(self, index: int, grad: torch.Tensor) -> None:
        _store(*self.target(index), grad)

    def arrived(self, index: int) -> None:
        """Sends every bucket that is now complete, along with all before it."""
        if self.paused or self._alone or not self._communicate:
            return
        if self._round is None:
            self._host.announce(self._ballot([True] * len(self._slots)))
            self._round = _Round([set(slot.bucket.grad_views) for slot in self._slots])
            self._rounds += 1
        current = self._round
        current.awaited[self._slot_of[index].number].discard(index)
        # Buckets close at the same moment without overlap, which keeps the order of sums the same.
        while current.closed < len(self._slots) and not current.awaited[current.closed]:
            current.closed += 1
        if self._overlap:
            self._send_up_to(current, current.closed)

    def end_round(self) -> None:
        if self._round is not None:
            self._send_up_to(self._round, len(self._slots))
            self._round = None

    def end_backward(self) -> None:
        self.end_round()
        if self._captures.has_step:  # a replay may come next, and finds the buckets as they are
            self.settle()
        for slot in self._slots:
            # On a stream, waiting costs the host nothing, and no capture could wait for earlier work.
            if devices.supports_graphs(slot.bucket.grads.device):
                self._wait(slot)

    def discard(self, indices: Iterable[int]) -> None:
        self.end_round()  # one that a failed backward left open; the other ranks count on its collectives
        for index in indices:
            slot = self._slot_of[index]
            if slot.shared and index in slot.written and self._last_discard != self._rounds:
                self._last_discard = self._rounds
                self._discards = hash((self._discards, self._rounds)) % 2**62
            self.used.discard(index)
            slot.written.discard(index)
            slot.late.pop(index, None)
            if not slot.written and not slot.late:
                slot.phase, slot.shared = Phase.EMPTY, False

    def finish(self) -> set[int]:
        """Collective. Leaves the sums in the shards, starts afresh, and returns what this rank used."""
        self.end_round()
        disagreement = self._run_remaining_rounds() if self._communicate else None
        self._alone = False
        self.settle()
        used, self.used = self.used, set()
        for slot in self._slots:
            slot.phase, slot.shared = Phase.EMPTY, False
            slot.written.clear()
        self._rounds = self._last_discard = self._discards = 0
        if disagreement:
            raise RankMismatchError(disagreement)
        return used

    def settle(self) -> None:
        """Waits for what was sent, and zeroes the parameters that got no gradient."""
        for slot in self._slots:
            self._wait(slot)
            self._zero_unwritten(slot)

    def _late_target(self, slot: _Slot, index: int) -> tuple[torch.Tensor, bool]:
        if self._captures.has_step or self._captures.active:
            name = next(entry.name for entry, _ in slot.bucket.weights.members if entry.index == index)
            raise UsageError(
                f"A second gradient of '{name}' arrived after its bucket had left, which a CUDA graph cannot "
                "follow. Checkpoint shared layers with use_reentrant=False."
            )
        slot.bucket.grad_fence.enter()
        add = index in slot.late
        if not add:
            slot.late[index] = torch.empty_like(slot.bucket.grad_views[index])
        devices.keep_for_current_stream(slot.late[index])
        return slot.late[index], add

    def _run_remaining_rounds(self) -> str | None:
        """Returns what the ranks did differently, if that spoils the sums."""
        while True:
            ballot = self._ballot([slot.phase is Phase.LOCAL or bool(slot.late) for slot in self._slots])
            discards, negated_discards, order, negated_order, *wanted = self._host.maximum(ballot)
            if not any(wanted):
                break
            for slot, send in zip(self._slots, wanted, strict=True):
                if send:
                    self._send(slot)
        if order != -negated_order:
            raise RankMismatchError(_SHARED_GROUP)  # at once: the mismatched collectives may never end
        return _UNEVEN_DISCARDS if discards != -negated_discards else None

    def _ballot(self, wanted: Sequence[bool]) -> list[int]:
        order = self._transport.order_digest()
        return [self._discards, -self._discards, order, -order, *wanted]

    def _send_up_to(self, current: _Round, end: int) -> None:
        for slot in self._slots[current.sent : end]:
            late, slot.late = slot.late, {}  # with overlap, they would have missed this round
            self._send(slot)
            slot.late = late
            current.sent += 1

    def _send(self, slot: _Slot) -> None:
        self._open(slot)
        self._zero_unwritten(slot)
        slot.written.update(slot.bucket.grad_views)
        slot.work = self._transport.reduce_scatter(slot.bucket.grads)
        slot.phase, slot.shared = Phase.SENT, True

    def _open(self, slot: _Slot) -> None:
        """Makes the bucket hold exactly what this rank has yet to contribute."""
        self._wait(slot)
        if slot.phase is Phase.SENT:
            slot.bucket.zero_foreign_grads()
        slot.phase = Phase.LOCAL
        while slot.late:
            index, grad = slot.late.popitem()
            devices.keep_for_current_stream(grad)
            _store(slot.bucket.grad_views[index], index in slot.written, grad)
            slot.written.add(index)

    def _zero_unwritten(self, slot: _Slot) -> None:
        views = slot.bucket.grad_views
        if not slot.written:
            slot.bucket.grads.zero_()
        elif len(slot.written) < len(views):
            torch._foreach_zero_([view for index, view in views.items() if index not in slot.written])

    def _wait(self, slot: _Slot) -> None:
        """Comes before every use of the bucket."""
        slot.bucket.grad_fence.enter()
        if slot.work is not None:
            slot.work.wait()
            slot.work = None


def _store(target: torch.Tensor, add: bool, grad: torch.Tensor) -> None:
    if add:
        target.add_(grad)
    else:
        target.copy_(grad)
