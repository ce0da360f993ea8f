"""The state machine that all-gathers sharded buckets when they are read.

States of a bucket:
    absent      This rank has only its shard.
    in flight   Its gather into a buffer is launched.
    resident    It can be read, until a step or until another bucket takes the buffer.

Terms:
    exchange    A small all-reduce on the shard group's own control channel. One precedes every all-gather and
                every reduce-scatter. It tells all ranks which bucket any of them needs now (the *demand*),
                which is expected next (the *prefetch*), and which were read since the last exchange.
    serve       To take part in a gather that only other ranks need. A rank does so while it waits for its own
                bucket, for a reduce-scatter or for a rendezvous. So ranks may take different paths.

Invariants:
    Only an exchange launches a gather, on all ranks alike. A reduce-scatter is launched once every rank waits
    for it. So the collectives have one order, and the gradients are summed exactly as under `shard_grads`.
    Evictions follow from the exchanges alone, so ranks on one path make the same number of exchanges.
    A shard changes only once all ranks have come to that step or that edit, so no gather mixes old and new.
    A rank's buffers change only in its own exchanges, so an operator can use a bucket that it has fetched.
"""

import math
import os
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from fp8_distopt.comm import unequal
from fp8_distopt.comm.transport import AllOf, Work
from fp8_distopt.errors import RankMismatchError, UsageError
from fp8_distopt.optim.options import Context
from fp8_distopt.optim.sharded.exchange import Exchange, Message, Waiting
from fp8_distopt.optim.sharded.pool import Buffer, WeightPool
from fp8_distopt.optim.sharded.read_order import LOOKAHEAD, ReadOrder
from fp8_distopt.optim.sharded.storage import ShardedStorage
from fp8_distopt.runtime import devices, forks, torch_private
from fp8_distopt.runtime.profiler import profile_range
from fp8_distopt.runtime.tensors import writing_like


@dataclass(eq=False)
class _Bucket:
    number: int
    storage: ShardedStorage
    buffer: Buffer | None = None  # None while it is absent
    work: Work | None = None  # while it is in flight
    is_unread: bool = False  # it was prefetched, and its first read is to prefetch the next
    has_transposes: bool = False


class GatherSync:
    """Building it is collective. The weights keep it alive, so they outlast the optimizer."""

    instances: ClassVar[weakref.WeakSet["GatherSync"]] = weakref.WeakSet()
    read_timeout = math.inf  # in seconds; the process group's timeout applies too

    def __init__(self, storages: Sequence[ShardedStorage], cap_bytes: int, context: Context) -> None:
        mesh, self._device = context.mesh, storages[0].own_weights.device
        self.storages, self._transport, self._kernels = storages, mesh.shards, context.kernels
        self._buckets = [_Bucket(number, storage) for number, storage in enumerate(storages)]
        self._bucket_of = {bucket.storage: bucket for bucket in self._buckets}
        pooled = (storage.gathered_bytes for storage in storages if not storage.is_kept_for_backward)
        self._pool, self._order = WeightPool(pooled, cap_bytes, self._device), ReadOrder()
        self._exchange = Exchange(mesh.open_row_control(self._device), len(storages))
        self._pinned = Counter[ShardedStorage]()
        self._read: set[int] = set()  # since the last exchange
        self._prefetched: deque[int] = deque(maxlen=LOOKAHEAD)
        self._clock, self._backward_id, self._pid = 0, -1, os.getpid()
        self._prefetches = context.options.overlap_param_sync
        self._keeps_for_backward = any(storage.is_kept_for_backward for storage in storages)
        self.before_read: Callable[[], None] | None = None  # called ahead of an exchange for a read
        for storage in storages:
            storage.gathers = self
        weakref.finalize(self, mesh.retain())
        self.instances.add(self)

    @torch_private.disable_dynamo
    def fetch(self, storage: ShardedStorage, transposed: bool = False) -> None:
        """Collective, unless the bucket is resident. Make it so, and with `transposed` its transposes too."""
        if devices.is_capturing(self._device):
            raise UsageError(_NO_CAPTURE)
        bucket = self._bucket_of[storage]
        needs_exchange = bucket.buffer is None or bucket.is_unread
        self._order.record(bucket.number, needs_exchange)
        self._read.add(bucket.number)
        if self._keeps_for_backward:
            self._evict_kept_after_backward()
        if needs_exchange or bucket.work is not None or (transposed and not bucket.has_transposes):
            with _unobserved():
                self._make_resident(bucket, transposed)
        assert bucket.buffer is not None
        bucket.buffer.fence.wait_for_last_stream()

    def before_reduce_scatter(self) -> None:
        """Collective. Serve the other ranks until all of them wait for this reduce-scatter."""
        with _unobserved():
            reply = self._take_turn(Waiting.REDUCE_SCATTER, prefetch=self._choose_prefetch())
            while reply.waiting != {Waiting.REDUCE_SCATTER}:
                reply = self._take_turn(Waiting.REDUCE_SCATTER)

    def before_rendezvous(self, time_limit: float | None = None) -> None:
        """Collective. Serve the other ranks until none of them is reading."""
        seconds, using_weights = time_limit or math.inf, {Waiting.READ, Waiting.WRITE}
        with _unobserved():
            while self._take_turn(Waiting.RENDEZVOUS, seconds=seconds).waiting & using_weights:
                pass

    def before_write(self, name: str) -> None:
        """Collective. Wait until no rank still reads the earlier values, which would get this one's shard."""
        if self.before_read is not None:
            self.before_read()
        with _unobserved():
            while Waiting.READ in (waiting := self._take_turn(Waiting.WRITE).waiting):
                pass
        if waiting != {Waiting.WRITE}:
            raise RankMismatchError(
                f"This rank was about to edit '{name}', but other ranks have gone on without that edit. "
                "Under shard_params, make it on every rank, or on rank 0 inside optimizer.gathered_params()."
            )
        self._evict_kept()  # a rank that has freed one would gather it from shards that are already edited

    def after_step(self) -> None:
        """Collective. Launch the first gather of the next forward pass."""
        for storage in +self._pinned:  # the step has evicted them, and a rank may go on to read alone
            self.fetch(storage)
        self._order.begin_pass()
        self._evict_kept()
        if self._prefetches:
            with _unobserved():
                self._take_turn(Waiting.RENDEZVOUS, prefetch=self._choose_prefetch())

    @contextmanager
    def pinned(self, storages: Collection[ShardedStorage]) -> Iterator[None]:
        """Collective. Keep these buckets resident, in memory of their own."""
        for storage in storages:
            if not self._pinned[storage]:  # also a kept one, which other ranks may have freed
                self.evict(storage)
        self._pinned.update(storages)
        try:
            for storage in storages:
                self.fetch(storage)
            yield
        finally:
            self._pinned.subtract(storages)
            for storage in storages:
                if not self._pinned[storage]:
                    self.evict(storage)

    def evict(self, storage: ShardedStorage) -> None:
        bucket = self._bucket_of[storage]
        if bucket.buffer is not None:
            self._wait(bucket)
            bucket.buffer.fence.wait_for_last_stream()
            storage.take_back()
            bucket.buffer.bucket, bucket.buffer, bucket.is_unread = None, None, False

    def wait_for_launched(self) -> None:
        for bucket in self._buckets:
            self._wait(bucket)

    def close(self) -> None:
        """The optimizer has let go. From now on no gather outlasts its read, since nothing would end it."""
        self._prefetches, self.before_read = False, None
        self.wait_for_launched()

    def _make_resident(self, bucket: _Bucket, transposed: bool) -> None:
        if bucket.buffer is None or bucket.is_unread:
            if self.before_read is not None:
                self.before_read()
            demand = bucket if bucket.buffer is None else None
            self._take_turn(Waiting.READ, demand, self._choose_prefetch(demand), reader=bucket)
        while bucket.buffer is None:  # another rank's demand came first
            self._take_turn(Waiting.READ, bucket, reader=bucket)
        self._wait(bucket)
        if transposed and not bucket.has_transposes:
            assert bucket.buffer is not None
            bucket.buffer.fence.wait_for_last_stream()
            with profile_range("transpose", bucket.number):
                bucket.storage.after_gather(self._kernels)
            bucket.has_transposes = True

    def _take_turn(
        self,
        waiting: Waiting,
        demand: _Bucket | None = None,
        prefetch: _Bucket | None = None,
        reader: _Bucket | None = None,
        seconds: float = math.inf,
    ) -> Message:
        """Make one exchange, and launch the gathers that it asks for."""
        if devices.is_capturing(self._device):
            raise UsageError(_NO_CAPTURE)
        if self._transport.size > 1:
            forks.require_process(self._pid)
        what = f"the weights around '{reader.storage.members[0][0].name}'" if reader else waiting.value
        seconds = seconds if reader is None else self.read_timeout
        if (late := self._exchange.late_reply(what, seconds)) is not None:
            self._follow(late)
        read, self._read = self._read, set()
        needed, expected = (-1 if bucket is None else bucket.number for bucket in (demand, prefetch))
        own = Message({waiting}, needed, expected, read)
        self._follow(reply := self._exchange.run(own, what, seconds))
        return reply

    def _follow(self, reply: Message) -> None:
        self._clock += 2  # an exchange's launches are later than its reads, which are evicted first
        for bucket in (self._buckets[number] for number in reply.read):
            if bucket.buffer is not None:
                bucket.buffer.last_used, bucket.is_unread = self._clock - 1, False
        needed = {*reply.read, *self._unread(), reply.demand}
        if reply.demand >= 0:
            self._launch(self._buckets[reply.demand], needed)
        if reply.prefetch >= 0 and reply.prefetch != reply.demand:
            self._launch(bucket := self._buckets[reply.prefetch], needed)
            bucket.is_unread = True
            self._prefetched.append(bucket.number)

    def _unread(self) -> list[int]:
        """Return the latest prefetches that are still to be read. Earlier ones were mistaken."""
        return [number for number in self._prefetched if self._buckets[number].is_unread]

    def _choose_prefetch(self, demand: _Bucket | None = None) -> _Bucket | None:
        """Return the next bucket that is absent, if it would evict none that is needed sooner."""
        upcoming = list(self._order.upcoming()) if self._prefetches else []
        bucket = next(
            (b for n in upcoming if (b := self._buckets[n]).buffer is None and b is not demand), None
        )
        if bucket is None or not self._is_pooled(bucket):
            return bucket
        needed, taken = {*self._read, *self._unread()}, None
        if demand is not None and self._is_pooled(demand):
            taken = self._pool.choose(demand.storage.gathered_bytes, needed)
        buffer = self._pool.choose(bucket.storage.gathered_bytes, needed, taken)
        return None if buffer is None or buffer.bucket in (*needed, *upcoming) else bucket

    def _launch(self, bucket: _Bucket, needed: Collection[int]) -> None:
        # A kept bucket still has its buffer if only the other ranks have freed theirs.
        storage, buffer = bucket.storage, bucket.buffer
        if buffer is None and self._is_pooled(bucket):
            buffer = self._pool.choose(storage.gathered_bytes, needed)
        buffer = buffer or Buffer.allocate(storage.gathered_bytes, self._device)
        if buffer.bucket is not None:
            self.evict(self._buckets[buffer.bucket].storage)
        buffer.fence.wait_for_last_stream()
        buffer.bucket, buffer.last_used = bucket.number, self._clock
        bucket.buffer, bucket.has_transposes = buffer, False
        storage.lend(buffer.memory)
        with profile_range("all-gather", bucket.number):
            flats, sizes_in = storage.buffers_to_gather(), storage.plan.sizes_in
            work = AllOf([unequal.all_gather(self._transport, flat, sizes_in(len(flat))) for flat in flats])
        needs_peers = self._transport.size > 1 and devices.is_host(self._device)
        bucket.work = forks.ForkSafeWork(work) if needs_peers else work

    def _wait(self, bucket: _Bucket) -> None:
        if (work := bucket.work) is not None:
            bucket.work = None
            with profile_range("wait for weights", bucket.number):
                work.wait()

    def _is_pooled(self, bucket: _Bucket) -> bool:
        return not bucket.storage.is_kept_for_backward and not self._pinned[bucket.storage]

    def _evict_kept_after_backward(self) -> None:
        if (backward := torch_private.current_backward_id()) not in (-1, self._backward_id):
            self._backward_id = backward
            torch_private.call_after_backward(self._after_backward)

    def _after_backward(self) -> None:
        if torch_private.current_autograd_node() is None:  # or only a reentrant checkpoint's has ended
            self._evict_kept()

    def _evict_kept(self) -> None:
        for storage in self.storages:
            if storage.is_kept_for_backward and not self._pinned[storage]:
                self.evict(storage)


_NO_CAPTURE = (
    "A CUDA graph cannot hold shard_params, which decides on the host what to gather. Use shard_grads=True "
    "in its place, or pass keep_until_step=True."
)


@contextmanager
def _unobserved() -> Iterator[None]:
    """A read may come under `torch.func`, or under selective checkpointing, which counts operators."""
    with torch_private.no_func_transforms(), torch_private.no_dispatch_modes(), writing_like(None):
        yield
