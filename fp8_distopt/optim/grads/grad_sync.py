"""The state machine that reduce-scatters gradients from their buckets into their shards.

Terms:
    round       One reduce-scatter of each bucket, in the layout's order. Each backward outside `no_sync` runs
                one, and announces it on the control group. Only `replica_sums.py` waits for an answer.
                If backward comes in pieces, a round lasts until a gradient arrives for a closed bucket.
    rendezvous  A blocking exchange on the control group, at the start of every collective call. The ranks
                compare which call they are in, and run further rounds until none has gradients left to send.
                So a rank that ran fewer backwards joins the others' rounds instead of hanging.
                With `same_program`, a step sends no announcement and no rendezvous.
    late        A gradient that arrived after its bucket closed in this round, as for a shared layer under
                reentrant checkpointing. It waits in a tensor of its own for the next round.
    partial     A round of one pipeline stage's buckets. Its announcement is answered before it starts.
    deferred    A bucket that takes part only in the rounds of a rendezvous.

States of a bucket: EMPTY -> LOCAL (a gradient is written) -> REDUCED (launched) -> LOCAL (another backward)
and so on, until `reduce_all` or `discard` makes it EMPTY again.

Invariants:
    Every rank launches the same reduce-scatters in the same order, whatever order gradients arrive in.
    Buckets close at the same moments with and without overlap, so the sums are bit-equal.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import Future

import torch

from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.errors import RankMismatchError, UsageError
from fp8_distopt.fp8.matmul import GradTarget
from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer
from fp8_distopt.optim.grads import collective_calls as calls
from fp8_distopt.optim.grads.bucket_state import BucketState, BucketSync, Round, in_order_of_completion, write
from fp8_distopt.optim.grads.collective_calls import CollectiveCall, GradUse, ReduceTimeout, Reply
from fp8_distopt.optim.grads.factors import GradFactors
from fp8_distopt.optim.grads.replica_sums import ReplicaSums, Vote
from fp8_distopt.optim.grads.store import make_stores, zero_all
from fp8_distopt.optim.options import Context
from fp8_distopt.optim.sharded.gather_sync import GatherSync
from fp8_distopt.optim.weights.fp8_scales import Fp8Scales
from fp8_distopt.runtime.profiler import profile_range

_NO_USE = GradUse()
_FIRST_LAYER_FIRST = GradUse(request=1)


class GradSync:
    def __init__(
        self, buffer: ParamAndGradBuffer, scales: Fp8Scales, context: Context, gathers: GatherSync | None
    ) -> None:
        mesh, options = context.mesh, context.options
        self._buffer, self._scales, self._cuda_graphs = buffer, scales, context.cuda_graphs
        self._mesh, self._step_control, self._join = mesh, context.step_control, context.join
        self._overlap, self._schedule = options.overlap_grad_sync, options.schedule
        self._same_program, self._gathers = options.same_program, gathers
        self._timeout = ReduceTimeout(self._step_control, buffer.table.device)
        stores = make_stores(buffer, context, self._timeout.wait_with_timeout)
        self._buckets = [BucketSync(store, store.bucket.key.bucket_group.deferred) for store in stores]
        self._bucket_of = {index: sync for sync in self._buckets for index in sync.store.bucket.members}
        self._replicas = ReplicaSums(stores, mesh)
        self._communicates = buffer.sharding.communicates or self._replicas.overlaps
        self._reduces_in_backward = self._communicates and not all(b.deferred for b in self._buckets)
        self._round: Round | None = None
        self._rounds = 0  # since the last step
        # The round in which reduced gradients were last cleared, and a hash of all those rounds. The ranks
        # compare the hash, to detect uneven calls of zero_grad().
        self._last_discard = self._discard_hash = 0
        self._timed_out = False  # other ranks have not joined this rank's last round
        self.version = 0  # grows whenever this rank's gradients change
        self.used: set[int] = set()  # the parameters that have a gradient on this rank
        self.fused: set[int] = set()  # those that kernels add to in the bucket, without autograd
        self._main_grads_ready = False
        self.requires_grad_sync = True
        self.is_summed = False  # the shards hold the complete sums, and nothing has changed since
        self.factors = GradFactors(buffer)
        self.grad_use = _NO_USE  # that of all ranks, at the last rendezvous

    @property
    def has_reduced(self) -> bool:
        return self._rounds > 0

    @property
    def in_round(self) -> bool:
        return self._round is not None

    @property
    def has_closed_all(self) -> bool:
        return self._round is not None and not self._round.awaited

    @property
    def holds_sums(self) -> bool:
        return any(sync.was_reduced for sync in self._buckets)

    @property
    def has_unreduced(self) -> bool:
        """Whether summing the gradients would take more communication."""
        is_local = any(sync.state is not BucketState.REDUCED for sync in self._buckets)
        return any(self._replicas.missing()) or (is_local and self._communicates)

    @property
    def backward_reduces(self) -> bool:
        return (self.requires_grad_sync or self._buffer.sharding.shard_grads) and self._reduces_in_backward

    def notify_joined_ranks(self) -> None:
        """Have the ranks that have run out of inputs serve gathers, unless they are in this rank's round."""
        if self._round is None or self._round.launched == len(self._buckets):
            self._join.notify_early()

    def begin_backward(self) -> None:
        """Wait for the others to join the last round. If they do not, this backward's gradients are late."""
        if self._round is None and self.has_reduced:
            self._timed_out = not self._timeout.wait_with_timeout()

    def destination(self, index: int) -> GradTarget:
        """Return where a parameter's next gradient goes, and count it as written."""
        sync = self._bucket_of[index]
        self.used.add(index)
        self.version += 1
        closed = self._round is not None and sync in self._round.closed
        if closed and self._schedule.piecewise_backward and not sync.deferred:
            self.end_round()
            self.begin_backward()
            closed = False
        if (closed or self._timed_out) and not sync.deferred:
            return self._late_destination(sync, index)
        self._make_writable(sync)
        return sync.store.destination(index)

    def write(self, index: int, grad: torch.Tensor) -> None:
        write(self.destination(index), grad)

    def local_view(self, index: int) -> torch.Tensor:
        """Return this rank's own gradient, in a bucket that holds no other rank's."""
        self._make_writable(sync := self._bucket_of[index])
        if not sync.store.holds(index):
            self.destination(index).tensor.zero_()
        return sync.store.view(index)

    def main_grad(self, index: int, fused: bool) -> torch.Tensor:
        """Return a parameter's place in its bucket. With `fused`, kernels will add to it there."""
        if fused and index not in self.fused:
            self.prepare_main_grads([index])
        return self._bucket_of[index].store.view(index)

    def prepare_main_grads(self, indices: Collection[int] = ()) -> None:
        """Make these parameters' `main_grad`s writable, zeroing stale ones. By default, all of `fused`."""
        self.fused.update(indices)
        stale = []
        for index in indices or (() if self._main_grads_ready else self.fused):
            sync = self._bucket_of[index]
            self.used.add(index)
            self._make_writable(sync)
            sync.main_grad_ready = True
            if not sync.store.holds(index):
                stale.append(sync.store.destination(index).tensor)
        zero_all(stale)
        self._main_grads_ready |= not indices

    def is_main_grad_ready(self, index: int) -> bool:
        sync = self._bucket_of[index]
        return sync.main_grad_ready and sync.store.holds(index)

    def mark_ready(self, index: int) -> None:
        """Note a complete gradient, and launch each bucket that is now full along with all before it."""
        sync = self._bucket_of[index]
        if index in self.fused:  # a kernel has written on this stream, and another may launch the bucket
            sync.store.bucket.grad_fence.wait_for_last_stream()
        if not self.backward_reduces or self._timed_out:
            return
        current = self._round or self._begin_round(skips_replicas=not self.requires_grad_sync)
        current.mark_ready(sync, index)
        if self._overlap:
            self._launch_up_to(current, len(current.closed))

    def begin_partial_round(
        self, params: list[int], awaited: set[int], in_that_order: bool, is_last: bool
    ) -> None:
        """Begin a round of the buckets of `params`, which waits only for the gradients in `awaited`."""
        if not self.backward_reduces or self._timed_out:
            return
        own, skips_replicas = {self._bucket_of[i] for i in params}, not (is_last and self.requires_grad_sync)
        wanted = [sync in own and not sync.deferred for sync in self._buckets]
        pending = self._send(wanted, skips_replicas, _FIRST_LAYER_FIRST if in_that_order else _NO_USE)
        order = self._buckets
        if in_that_order or not all(wanted):
            # A rank whose stage got no gradient has missed a round, and now wants another. All run both.
            reply = Reply(pending.result())
            order = [sync for sync, flag in zip(order, reply.wanted, strict=True) if flag]
            if in_that_order and reply.mismatch() is None:
                order = in_order_of_completion(order, params)
        vote = Vote(False if skips_replicas else pending)
        self._round = Round(order, {sync: awaited & sync.store.bucket.members.keys() for sync in order}, vote)
        self._rounds += 1

    def apply_early_factors(self, indices: Collection[int]) -> tuple[int, int]:
        """Multiply these gradients now. Returns what must be equal on all ranks for that to be right."""
        for index in indices:
            self._bucket_of[index].scale(index, self.factors.early.pop(index))
        return len(indices), self._rounds

    def launch_outside_backward(self, complete: set[int] | None) -> None:
        """Collective. Run a round if any bucket is unreduced: of all, or of those that `complete` covers."""
        self.end_round()
        wanted = [
            sync.state is not BucketState.REDUCED
            and not sync.deferred
            and (complete is None or sync.store.bucket.requiring_grad() <= complete)
            for sync in self._buckets
        ]
        if not any(wanted) or not self._communicates or self._timed_out:
            return
        if complete is None:
            self._begin_round(skips_replicas=False)
            self.end_round()
        else:
            self._run_round(wanted, self._announce(wanted, skips_replicas=False))

    def wait(self) -> None:
        for sync in self._buckets:
            sync.store.wait()

    def end_round(self) -> None:
        if self._round is not None:
            self._launch_up_to(self._round, len(self._round.order))
            self._round = None

    def wait_and_zero_unused(self) -> None:
        """Complete the reductions in flight, and zero the parameters that got no gradient."""
        for sync in self._buckets:
            sync.store.wait_and_zero_unused()

    def discard(self, indices: Collection[int]) -> None:
        self.end_round()  # one that a failed backward left open; the other ranks count on its collectives
        for index in indices if self.factors else ():
            self.factors.pop(index)
        for index in indices if self.has_reduced else self.used.intersection(indices):
            sync, self._main_grads_ready = self._bucket_of[index], False
            if sync.was_reduced and sync.store.holds(index):
                self.is_summed = False
                self._join.record("discard", index)
                if self._last_discard != self._rounds:
                    self._last_discard = self._rounds
                    self._discard_hash = hash((self._discard_hash, self._rounds)) % 2**62
            if index in self.used:
                self._scales.discard_input_amaxes(index)
                self.version += 1
            self.used.discard(index)
            sync.store.discard(index)
            sync.late.pop(index, None)
            if sync.store.is_empty() and not sync.late:
                sync.reset()

    def rendezvous(
        self, call: CollectiveCall, use: GradUse = _NO_USE, time_limit: float | None = None
    ) -> None:
        """Collective. Raise on every rank unless all are making the same call."""
        self.grad_use = use
        if self._mesh.control.size == 1:
            return
        self.end_round()
        with calls.warn_if_slow(call):
            mismatch = self._mismatch(self._rendezvous(call, use, time_limit))
        if mismatch not in (None, calls.UNEVEN_DISCARDS):  # that one is for the next step to report
            raise RankMismatchError(mismatch)

    def answer_one_message(self) -> bool:
        """On a joined rank, take part in the others' round, or else return True: they have a request."""
        message = self._message(CollectiveCall.JOIN, [False] * len(self._buckets))
        if any((reply := self._exchange(self._mesh.control, message, None)).wanted):
            self._run_round(reply.wanted, Vote(not reply.skips_replicas))
            return False
        if (mismatch := self._mismatch(reply)) not in (None, calls.UNEVEN_DISCARDS):
            raise RankMismatchError(mismatch)
        return True

    def reduce_all(self, call: CollectiveCall, use: GradUse, time_limit: float | None) -> set[int]:
        """Collective. Leave the sums in the shards, and return the parameters that this rank used.

        After STEP, later gradients overwrite the sums. After any other call, they add to them.
        """
        self.end_round()
        mismatch = self._mismatch(reply := self._rendezvous(call, use, time_limit))
        rounds = self._rounds
        if mismatch not in (None, calls.DIFFERENT_READS):  # after that one, all ranks can keep their sums
            self._drop_sums()
            raise RankMismatchError(mismatch)
        self.wait_and_zero_unused()
        if (inspect := self._schedule.inspect_grads) and not self._communicates:  # no reducer has seen them
            for bucket in self._buffer.buckets:
                inspect(bucket.number, bucket.shard.grad)
        if any(reply.unsummed):
            self.factors.apply()
            self._replicas.finish(reply.unsummed)
        used = self._reset()
        if call is not CollectiveCall.STEP:
            self.keep_sums(used, rounds)
        if mismatch:
            raise RankMismatchError(mismatch)
        return used

    def keep_sums(self, used: set[int], rounds: int = 0) -> None:
        """Count the complete sums in the shards as written, so that later gradients add to them."""
        self.used, self._rounds = set(used), rounds + 1
        self.is_summed = True
        self._replicas.set_all(True)
        for sync in self._buckets:
            sync.store.mark_all_written(self._rounds)
            sync.state, sync.was_reduced = BucketState.REDUCED, True

    def _send(self, wanted: Sequence[bool], skips_replicas: bool, use: GradUse) -> Future[list[int]]:
        message = self._message(CollectiveCall.STEP, wanted, use, skips_replicas)
        return self._step_control.start_all_reduce_max(message)

    def _announce(self, wanted: Sequence[bool], skips_replicas: bool) -> Vote:
        reply = self._send(wanted, skips_replicas, _NO_USE)
        # Only with shard_grads can another rank be in a round under no_sync.
        return Vote(reply if self._buffer.sharding.shard_grads and not skips_replicas else not skips_replicas)

    def _begin_round(self, skips_replicas: bool) -> Round:
        vote = self._announce([not sync.deferred for sync in self._buckets], skips_replicas)
        awaited = {b: set() if b.deferred else b.store.bucket.requiring_grad() for b in self._buckets}
        self._round = Round(self._buckets, awaited, vote)
        self._rounds += 1
        return self._round

    def _drop_sums(self) -> None:
        self.wait_and_zero_unused()
        self._reset()

    def _reset(self) -> set[int]:
        self._timed_out = self._timeout.expired = self._main_grads_ready = self.is_summed = False
        self._replicas.set_all(False)
        self.factors.after_sum()
        used, self.used = self.used, set()
        for sync in self._buckets:
            sync.reset()
        self._rounds = self._last_discard = self._discard_hash = 0
        return used

    def _late_destination(self, sync: BucketSync, index: int) -> GradTarget:
        is_captured = self._cuda_graphs.step_was_captured or self._cuda_graphs.is_capturing
        if is_captured or self._same_program:
            raise UsageError(
                f"A second gradient of '{self._buffer.table[index].name}' arrived after its bucket's "
                f"reduce-scatter had started, which {'a CUDA graph' if is_captured else 'same_program=True'} "
                "cannot follow. Checkpoint shared layers with use_reentrant=False."
            )
        return sync.late_destination(index)

    def _rendezvous(self, call: CollectiveCall, use: GradUse, time_limit: float | None) -> Reply:
        """Run the rounds that any rank still needs, and return the reply after them."""
        asks = call.reduces and self._communicates
        control = self._step_control if call.is_in_every_step else self._mesh.control
        unsent = self._unsent() if asks else [False] * len(self._buckets)
        while True:
            with profile_range("rendezvous"):
                reply = self._exchange(control, self._message(call, unsent, use), time_limit)
            if not any(reply.wanted):
                return reply
            self._run_round(reply.wanted, Vote(not reply.skips_replicas))
            unsent = [asks and sync.has_unsent for sync in self._buckets]

    def _exchange(self, control: ControlGroup, message: list[int], time_limit: float | None) -> Reply:
        if self._gathers is not None:
            self._gathers.before_rendezvous(time_limit)
        return calls.exchange(control, message, time_limit)

    def _unsent(self) -> list[bool]:
        """Flag the buckets that this rank wants reduced, or with `same_program` that any rank may."""
        if not self._same_program:
            return [sync.has_unsent for sync in self._buckets]
        # The ranks' backwards may have reached different buckets, and no message tells which.
        has_local = any(sync.state is not BucketState.REDUCED for sync in self._buckets if not sync.deferred)
        return [not self.is_summed if sync.deferred else has_local for sync in self._buckets]

    def _mismatch(self, reply: Reply) -> str | None:
        if reply.orders_differ:
            raise RankMismatchError(calls.SHARED_GROUP)  # at once: the mismatched collectives may never end
        some, others = reply.calls
        if some is not others and others.reduces:  # those drop their shards of the sum, so the rest must too
            self._drop_sums()
        self.grad_use = reply.use
        return reply.mismatch()

    def _message(
        self,
        call: CollectiveCall,
        wanted: Sequence[bool],
        use: GradUse = _NO_USE,
        skips_replicas: bool = False,
    ) -> list[int]:
        self._join.before_message()
        order = (
            self._mesh.shards if self._buffer.sharding.communicates else self._mesh.replicas
        ).order_digest()
        unsummed = self._replicas.missing()
        if self._same_program and not self._communicates:  # as in `_unsent`, where no round evens them out
            unsummed = [any(unsummed)] * len(unsummed)
        return calls.Message(call, self._discard_hash, order, use, wanted, skips_replicas, unsummed).encode()

    def _run_round(self, wanted: Sequence[int], vote: Vote) -> None:
        self._rounds += 1
        for sync, launch in zip(self._buckets, wanted, strict=True):
            if launch:
                self._launch(sync, vote)

    def _launch_up_to(self, current: Round, end: int) -> None:
        for sync in current.order[current.launched : end]:
            if not sync.deferred:
                late, sync.late = sync.late, {}  # held back, for equal sums with and without overlap
                self._launch(sync, current.vote)
                sync.late = late
            current.launched += 1

    def _launch(self, sync: BucketSync, vote: Vote) -> None:
        if self._gathers is not None:
            self._gathers.before_reduce_scatter()
        self._make_writable(sync)
        is_followed = self._replicas.overlaps and vote.may_pass
        sync.store.reduce_scatter(is_followed)
        if is_followed:
            self._replicas.follow(sync.store, vote)
        sync.state, sync.was_reduced = BucketState.REDUCED, True
        sync.main_grad_ready = self._main_grads_ready = False

    def _make_writable(self, sync: BucketSync) -> None:
        self.factors.apply()
        self.is_summed = False
        self._replicas.before_adding(sync.store)
        sync.make_writable()
