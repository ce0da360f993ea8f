"""The state machine that carries new weights from their shards to every rank.

A bucket is either current or gathering. While it gathers, only the own shard is valid and the
transposes are stale, so whoever reads a weight first ends the gather.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch.utils._python_dispatch import _disable_current_modes

from fp8_distopt.comm.transport import Transport, Work
from fp8_distopt.errors import UsageError
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.optim.buffers import Bucket
from fp8_distopt.optim.capture import Captures
from fp8_distopt.optim.catalog import Entry


class ParamSync:
    def __init__(
        self, buckets: Sequence[Bucket], transport: Transport, kernels: Kernels, captures: Captures
    ) -> None:
        self._transport, self._kernels, self._captures = transport, kernels, captures
        self._buckets = buckets
        self._bucket_of = {index: bucket for bucket in buckets for index in bucket.members}
        self._gathering: dict[Bucket, list[Work]] = {}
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
        self._gathering[bucket] = [self._transport.all_gather(part) for part in bucket.weights.gathered()]
        if bucket in self._may_overlap:
            self._unread.update(bucket.members)

    def end_step(self) -> None:
        for bucket in [bucket for bucket in self._gathering if bucket not in self._may_overlap]:
            self._finish(bucket)

    def wait_for(self, index: int) -> None:
        self._unread.discard(index)
        if (bucket := self._bucket_of.get(index)) is not None:
            self._make_current(bucket)

    def wait_for_all(self) -> None:
        self._unread.clear()
        for bucket in reversed(self._buckets):
            self._make_current(bucket)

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
        for work in self._gathering.pop(bucket):
            work.wait()
        bucket.weights.refresh_cache(self._kernels)
