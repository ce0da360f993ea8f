"""Sums each bucket's gradient shard across the replicas, under `shard_size`.

The sum follows the bucket's reduce-scatter in the background, so it overlaps backward. It is left out of the
rounds that `shard_grads` runs under `no_sync`. Ranks may disagree on which those are, so a round's
announcement is also a vote. A rendezvous sums whatever is left. A CPU awaits the vote in the background. On a
GPU the host does, at the first bucket, because all ranks must queue their collectives in one order.

Summing a bucket twice changes no bit, since all but one replica zero each part of an earlier sum.
"""

from collections.abc import Sequence
from concurrent.futures import Future

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.optim.grads.collective_calls import Reply
from fp8_distopt.optim.grads.store import GradStore


class Vote:
    """Whether a round sums across the replicas: known at once, or from the reply to its announcement."""

    def __init__(self, outcome: bool | Future[list[int]]) -> None:
        self._outcome = outcome
        self.may_pass = outcome is not False

    def passed(self) -> bool:
        """Block until all ranks have voted."""
        if not isinstance(outcome := self._outcome, bool):  # parsed once, since every bucket asks
            outcome = self._outcome = not Reply(outcome.result()).skips_replicas
        return outcome

    def has_failed(self) -> bool:
        outcome = self._outcome  # the background thread may replace it meanwhile
        return (isinstance(outcome, bool) or outcome.done()) and not self.passed()


class ReplicaSums:
    def __init__(self, stores: Sequence[GradStore], mesh: Mesh) -> None:
        self._stores = stores if mesh.replicas.size > 1 else ()
        self.overlaps = bool(self._stores) and mesh.has_background
        self._summed: dict[GradStore, Vote] = {}  # all replicas have their sum, if the vote passes

    def follow(self, store: GradStore, vote: Vote) -> None:
        """Launch the sum of a bucket whose reduce-scatter has just been launched."""
        store.sum_over_replicas(vote.passed)
        self._summed[store] = vote

    def before_adding(self, store: GradStore) -> None:
        if (vote := self._summed.pop(store, None)) is not None and vote.passed():
            store.keep_sum_on_one_replica()

    def missing(self) -> list[bool]:
        """Flag the buckets that lack the sum. If a vote is still open and fails, its objector flags them."""
        return [store not in self._summed or self._summed[store].has_failed() for store in self._stores]

    def finish(self, flags: Sequence[int]) -> None:
        """Collective. Sum the flagged buckets, whose reduce-scatters must be complete."""
        stores = [store for store, flag in zip(self._stores, flags, strict=True) if flag]
        for store in stores:
            self.before_adding(store)
            store.sum_over_replicas(lambda: True)
        for store in stores:
            store.wait()

    def set_all(self, summed: bool) -> None:
        self._summed = dict.fromkeys(self._stores if summed else (), Vote(True))
