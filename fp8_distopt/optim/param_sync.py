"""The state machine that carries new weights from their shards to every rank.

A bucket is either current or gathering. While it gathers, only the own shard is valid and the
transposes are stale, so whoever reads a weight first ends the gather.

With `one_ahead`, a gather that may overlap is queued, and is launched when the one before it is needed.
Gathers are still launched in one order, but reading a weight is then collective.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from torch.utils._python_dispatch import _disable_current_modes

from fp8_distopt.comm.transport import Transport, Work
from fp8_distopt.errors import UsageError
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.optim.buffers import Bucket
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.narrowed import NarrowedWeights
from fp8_distopt.runtime.graphs import GraphState
from fp8_distopt.runtime.profiler import phase


class ParamSync:
    def __init__(
        self,
        buckets: Sequence[Bucket],
        transport: Transport,
        kernels: Kernels,
        captures: GraphState,
        one_ahead: bool = False,
    ) -> None:
        self._transport, self._kernels, self._captures = transport, kernels, captures
        self._buckets = buckets
        self._bucket_of = {index: bucket for bucket in buckets for index in bucket.members}
        self._gathering: dict[Bucket, list[Work]] = {}  # with no work yet, while it is queued
        self._queue: deque[Bucket] = deque()
        self._one_ahead = one_ahead
        self.blocking = False  # turns the overlap off for a while
        self._unread: set[int] = set()
        self._may_overlap: set[Bucket] = set()

    def overlap(self, guarded: set[int]) -> None:
        """Lets the gathers of buckets outlast `step()`, if all their parameters' readers wait."""
        self._may_overlap = {b for b in self._buckets if guarded.issuperset(b.members)}

    def stop_overlapping(self) -> None:
        self._may_overlap.clear()
        with _disable_current_modes():  # the caller may be in the middle of tracing
            self.wait_for_all()

    def start(self, bucket: Bucket) -> None:
        if isinstance(bucket.weights, NarrowedWeights):
            bucket.weights.publish()
        self._gathering[bucket] = []
        self._queue.append(bucket)
        if self._overlaps(bucket):
            self._unread.update(bucket.members)
        if not (self._one_ahead and self._overlaps(bucket)):
            self.launch_all()

    def end_step(self) -> None:
        for bucket in [bucket for bucket in self._gathering if not self._overlaps(bucket)]:
            self._finish(bucket)
        self._launch_ahead()

    def launch_all(self) -> None:
        while self._queue:
            self._launch_next()

    def wait_for(self, index: int) -> None:
        self._unread.discard(index)
        if (bucket := self._bucket_of.get(index)) is not None:
            self._make_current(bucket)

    def wait_for_all(self) -> None:
        self._unread.clear()
        self.launch_all()
        for bucket in reversed(self._buckets):
            self._make_current(bucket)

    def finish_launched(self) -> bool:
        """Asks nothing new of the other ranks. Returns whether every weight is then current."""
        for bucket in [bucket for bucket, works in self._gathering.items() if works]:
            self._complete(bucket)
        return not self._queue

    def require_waited(self, entry: Entry) -> None:
        """A gradient for a weight that nobody waited for proves that forward read it too early."""
        if entry.index in self._unread:
            raise UsageError(
                f"'{entry.name}' was used through a reference kept from before step(), while its new values "
                "were still arriving. Read it from its module each time, call optimizer.wait_for_params() "
                "before using it, or pass overlap_param_sync=False."
            )

    def _make_current(self, bucket: Bucket) -> None:
        if self._may_overlap and self._captures.active:
            if self._gathering:
                raise UsageError(
                    "A CUDA graph capture began while weights were still being gathered. "
                    "Call optimizer.wait_for_params() before the capture."
                )
            self._may_overlap.clear()  # a replay cannot wait
        # Another stream may have ended the gather, or may still be reading the weights that a step rewrites.
        bucket.weight_fence.enter()
        if bucket in self._gathering:
            self._finish(bucket)

    def _finish(self, bucket: Bucket) -> None:
        while not self._gathering[bucket]:
            self._launch_next()
        self._complete(bucket)
        self._launch_ahead()

    def _complete(self, bucket: Bucket) -> None:
        with phase("wait for weights", bucket.number):
            for work in self._gathering.pop(bucket):
                work.wait()
        with phase("transpose", bucket.number):
            bucket.weights.refresh_cache(self._kernels)

    def _overlaps(self, bucket: Bucket) -> bool:
        return bucket in self._may_overlap and not self.blocking

    def _launch_ahead(self) -> None:
        if self._queue and len(self._queue) == len(self._gathering):  # none is in flight
            self._launch_next()

    def _launch_next(self) -> None:
        bucket = self._queue.popleft()
        with phase("all-gather", bucket.number):
            self._gathering[bucket] = [self._transport.all_gather(part) for part in bucket.weights.gathered()]
