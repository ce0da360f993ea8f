"""The state machine that carries gradients from their buckets to their shards.

A round is one reduce-scatter of each bucket, in the layout's order. Every backward outside `no_sync`
is a round, and is announced to the other ranks. Before a step the ranks vote, and run rounds until none
has anything left to send. So ranks that ran fewer backwards join the others' rounds instead of hanging.
A bucket that is held back leaves only in those last rounds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.errors import RankMismatchError, UsageError
from fp8_distopt.fp8.matmul import Destination
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.optim.grad_store import GradStore, ShardedGradStore, Tools, sum_over_replicas
from fp8_distopt.optim.holdings import Holdings
from fp8_distopt.optim.patience import Patience, reminding
from fp8_distopt.optim.reducer import Reducer
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.graphs import GraphState
from fp8_distopt.runtime.profiler import phase

_UNEVEN_DISCARDS = (
    "The ranks cleared their gradients after different numbers of backward calls, so this step would mix "
    "kept and cleared gradients. It was dropped. Run a backward that only some ranks make, and whose "
    "gradients you clear, under optimizer.no_sync() and without shard_grads."
)
_SHARED_GROUP = (
    "Two optimizers on one process group reduced their buckets in different orders on different ranks. "
    "Use one optimizer with several parameter groups, or run the backwards under each one's no_sync()."
)


class Call(Enum):
    """What a rank has come to a vote for."""

    STEP = "step()"
    SUM = "grad_sync(), grad_norm() or clip_grad_norm()"
    LAST_NORM = "grad_norm() with no backward since the last step"
    REGROUP = "add_param_group(), or the step() after unfreezing a parameter"
    FULL_STATE = "full_state()"
    FULL_STATE_DICT = "full_state_dict()"
    LOAD_STATE_DICT = "load_state_dict()"
    CHECK_REPLICAS = "check_replicas()"
    SAVE = "save_checkpoint()"
    LOAD = "load_checkpoint()"


_CALLS = list(Call)
_SUMMING = (Call.STEP, Call.SUM)


class Phase(Enum):
    EMPTY = auto()  # nothing since the last step
    LOCAL = auto()  # holds gradients that have not been sent
    SENT = auto()  # the own shard holds the sum, once the store has waited


@dataclass(eq=False)
class _Slot:
    store: GradStore
    number: int
    phase: Phase = Phase.EMPTY
    late: dict[int, torch.Tensor] = field(default_factory=dict)  # arrived after the bucket had closed
    shared: bool = False  # has been sent since the last step
    for_adding: bool = False  # was opened for others to add to, and has not left since

    @property
    def held_back(self) -> bool:
        return self.store.bucket.weights.kind.section.held_back

    def reset(self) -> None:
        self.phase, self.shared, self.for_adding = Phase.EMPTY, False, False
        self.store.reset()


@dataclass
class _Round:
    awaited: list[set[int]]  # per bucket, the parameters that have not arrived
    closed: int = 0  # buckets before this take no more gradients
    sent: int = 0


class GradSync:
    def __init__(
        self, held: Holdings, mesh: Mesh, kernels: Kernels, captures: GraphState, overlap: bool
    ) -> None:
        self._held, self._device = held, held.steps.device
        self._patience = Patience(mesh.control, self._device)
        tools = Tools(
            Reducer(mesh.shards, kernels, held.wires, self._patience), held.pool, held.steps, mesh.world.rank
        )
        self._replicas = Reducer(mesh.replicas, kernels, held.wires, self._patience)
        self._slots = [
            _Slot((ShardedGradStore if bucket.grads is None else GradStore)(bucket, tools), number)
            for number, bucket in enumerate(held.buckets)
        ]
        self._slot_of = {index: slot for slot in self._slots for index in slot.store.bucket.members}
        self._transport, self._control, self._captures = mesh.shards, mesh.control, captures
        self._communicate, self._overlap = held.sharing.scatters, overlap
        self._sends_early = self._communicate and not all(slot.held_back for slot in self._slots)
        self._round: _Round | None = None
        self._rounds = self._last_rounds = 0
        self._last_discard = self._discards = 0  # a round count, and a hash of all such since the last step
        self._alone = False  # other ranks have not joined this one's last round
        self._summed_early = False  # since the last step, on every rank
        self._replicas_alike = False  # each holds that whole sum, of which only one may count again
        self.version = 0  # grows when this rank's gradients change
        self.used: set[int] = set()
        self.paused = False
        self.capturable = True  # a backward ends with its stream waiting for what it sent

    @property
    def has_sent(self) -> bool:
        return self._rounds > 0

    def begin_backward(self) -> None:
        """Writing to a bucket waits for its last round. If others do not come, gradients are kept aside."""
        if self._round is None and self.has_sent:
            self._alone = not self._patience()

    def target(self, index: int) -> Destination:
        """Where the parameter's next gradient goes."""
        slot = self._slot_of[index]
        self.used.add(index)
        self.version += 1
        closed = self._alone or (self._round is not None and slot.number < self._round.closed)
        if closed and not slot.held_back:
            return self._late_target(slot, index)
        self._open(slot)
        return slot.store.destination(index)

    def write(self, index: int, grad: torch.Tensor) -> None:
        _store(self.target(index), grad)

    def open_for_adding(self, indices: Iterable[int]) -> None:
        """Until their buckets leave, others may add to these gradients in place."""
        for index in indices:
            slot = self._slot_of[index]
            self.used.add(index)
            self._open(slot)
            slot.for_adding = True
            if not slot.store.holds(index):
                slot.store.destination(index).tensor.zero_()

    def is_open_for_adding(self, index: int) -> bool:
        slot = self._slot_of[index]
        return slot.for_adding and slot.store.holds(index)

    def arrived(self, index: int) -> None:
        """Sends every bucket that is now complete, along with all before it."""
        if (self.paused and not self._held.sharing.shard_grads) or self._alone or not self._sends_early:
            return
        current = self._round or self._begin_round()
        current.awaited[self._slot_of[index].number].discard(index)
        # Buckets close at the same moment without overlap, which keeps the order of sums the same.
        while current.closed < len(self._slots) and not current.awaited[current.closed]:
            current.closed += 1
        if self._overlap:
            self._send_up_to(current, current.closed)

    def send_now(self) -> None:
        """A round outside a backward, unless the last one has left nothing to send."""
        self.end_round()
        unsent = any(slot.phase is not Phase.SENT and not slot.held_back for slot in self._slots)
        if unsent and self._sends_early and not self._alone:
            self._begin_round()
            self.end_round()

    def send_within(self, indices: set[int]) -> None:
        """Collective. A round of only the unsent buckets whose parameters are all among these."""
        self.end_round()
        wanted = [
            slot.phase is not Phase.SENT and not slot.held_back and slot.store.bucket.unfrozen() <= indices
            for slot in self._slots
        ]
        if any(wanted) and self._communicate and not self._alone:
            self._control.start_all_reduce_max(self._ballot(Call.STEP, wanted))
            self._run_round(wanted)

    def wait(self) -> None:
        for slot in self._slots:
            slot.store.wait()

    def end_round(self) -> None:
        if self._round is not None:
            self._send_up_to(self._round, len(self._slots))
            self._round = None

    def end_backward(self) -> None:
        self.end_round()
        if self._captures.has_step:  # a replay may come next, and finds the buckets as they are
            self.settle()
        # On a stream, waiting costs the host nothing, and no capture could wait for earlier work.
        if self.capturable and devices.supports_graphs(self._device):
            self.wait()

    def discard(self, indices: Iterable[int]) -> None:
        self.end_round()  # one that a failed backward left open; the other ranks count on its collectives
        for index in indices if self.has_sent else self.used.intersection(indices):
            slot = self._slot_of[index]
            if slot.shared and slot.store.holds(index) and self._last_discard != self._rounds:
                self._last_discard = self._rounds
                self._discards = hash((self._discards, self._rounds)) % 2**62
            if index in self.used:
                self._held.scales.forget_inputs(index)
                self.version += 1
            self.used.discard(index)
            slot.store.discard(index)
            slot.late.pop(index, None)
            if slot.store.is_empty() and not slot.late:
                slot.reset()

    def meet(self, call: Call) -> None:
        """Collective. Raises on every rank, unless all have come for the same call."""
        if self._control.size == 1:
            return
        self.end_round()
        with reminding(call.value):
            disagreement = self._run_remaining_rounds(call)
        if disagreement not in (None, _UNEVEN_DISCARDS):  # that one is for the next step to report
            raise RankMismatchError(disagreement)

    def finish(self, call: Call = Call.STEP) -> set[int]:
        """Collective. Leaves the sums in the shards, starts afresh, and returns what this rank used."""
        self.end_round()
        disagreement = self._run_remaining_rounds(call)
        summed_early, self._summed_early = self._summed_early, False
        used = self._start_afresh()
        if disagreement:
            raise RankMismatchError(disagreement)
        if self._replicas.transport.size > 1:
            if not summed_early or self._control.all_reduce_max([not self._replicas_alike])[0]:
                self._leave_sum_to_first_replica()
                with phase("sum over replicas"):
                    sum_over_replicas(self._held.buckets, self._replicas, self._held.steps)
            self._replicas_alike = False
        return used

    def sum_so_far(self) -> None:
        """Collective. Leaves the sums in the shards, where later gradients add to them."""
        self.used = self.finish(Call.SUM)
        rounds = self._last_rounds + 1
        for slot in self._slots:
            slot.store.keep_sum(rounds)
            slot.phase, slot.shared = Phase.SENT, True
        self._rounds, self._summed_early = rounds, True
        self._replicas_alike = self._replicas.transport.size > 1

    def settle(self) -> None:
        """Waits for what was sent, and zeroes the parameters that got no gradient."""
        for slot in self._slots:
            slot.store.settle()

    def _begin_round(self) -> _Round:
        self._control.start_all_reduce_max(
            self._ballot(Call.STEP, [not slot.held_back for slot in self._slots])
        )
        self._round = _Round([set() if s.held_back else s.store.bucket.unfrozen() for s in self._slots])
        self._rounds += 1
        return self._round

    def _start_afresh(self) -> set[int]:
        self._alone = self._patience.lost = False
        self.settle()
        used, self.used = self.used, set()
        for slot in self._slots:
            slot.reset()
        self._last_rounds = self._rounds
        self._rounds = self._last_discard = self._discards = 0
        return used

    def _late_target(self, slot: _Slot, index: int) -> Destination:
        bucket = slot.store.bucket
        entry, placement = bucket.members[index]
        if self._captures.has_step or self._captures.active:
            raise UsageError(
                f"A second gradient of '{entry.name}' arrived after its bucket had left, which a CUDA graph "
                "cannot follow. Checkpoint shared layers with use_reentrant=False."
            )
        bucket.grad_fence.enter()
        add = index in slot.late
        if not add:
            slot.late[index] = entry.view(
                bucket.shard.grad.new_empty(placement.numel, dtype=bucket.formats.arithmetic)
            )
        devices.keep_for_current_stream(slot.late[index])
        return Destination(slot.late[index], slot.late[index].add_ if add else None)

    def _run_remaining_rounds(self, call: Call) -> str | None:
        """Returns what the ranks did differently. Only a step or a sum asks for rounds; others join them."""
        asks = call in _SUMMING and self._communicate
        while True:
            unsent = [asks and (slot.phase is Phase.LOCAL or bool(slot.late)) for slot in self._slots]
            with phase("vote"):
                result = self._control.all_reduce_max(self._ballot(call, unsent))
            discards, negated_discards, order, negated_order, last, negated_first, *wanted = result
            if not any(wanted):
                break
            self._run_round(wanted)
        if order != -negated_order:
            raise RankMismatchError(_SHARED_GROUP)  # at once: the mismatched collectives may never end
        if last != -negated_first:
            some, others = _CALLS[last], _CALLS[-negated_first]
            if others in _SUMMING:  # those ranks drop their shards of the sum, so the rest must too
                self._start_afresh()
            return (
                f"Some ranks called {some.value}, while others called {others.value}. "
                "Both are collective: make the same calls on every rank."
            )
        return _UNEVEN_DISCARDS if discards != -negated_discards else None

    def _run_round(self, wanted: Sequence[int]) -> None:
        self._rounds += 1
        for slot, send in zip(self._slots, wanted, strict=True):
            if send:
                self._send(slot)

    def _leave_sum_to_first_replica(self) -> None:
        if self._replicas_alike and self._replicas.transport.rank:
            for bucket in self._held.buckets:
                bucket.grad_fence.enter()
                bucket.shard.grad.zero_()
        self._replicas_alike = False

    def _ballot(self, call: Call, wanted: Sequence[bool]) -> list[int]:
        order, number = self._transport.order_digest(), _CALLS.index(call)
        return [self._discards, -self._discards, order, -order, number, -number, *wanted]

    def _send_up_to(self, current: _Round, end: int) -> None:
        for slot in self._slots[current.sent : end]:
            if not slot.held_back:
                late, slot.late = slot.late, {}  # with overlap, they would have missed this round
                self._send(slot)
                slot.late = late
            current.sent += 1

    def _send(self, slot: _Slot) -> None:
        self._open(slot)
        slot.store.send()
        slot.phase, slot.shared, slot.for_adding = Phase.SENT, True, False

    def _open(self, slot: _Slot) -> None:
        self._leave_sum_to_first_replica()
        slot.store.open(was_sent=slot.phase is Phase.SENT)
        slot.phase = Phase.LOCAL
        while slot.late:
            index, grad = slot.late.popitem()
            devices.keep_for_current_stream(grad)
            _store(slot.store.destination(index), grad)


def _store(destination: Destination, grad: torch.Tensor) -> None:
    (destination.add or destination.tensor.copy_)(grad)
