"""Where a bucket's gradients lie between a backward and the step: in the bucket, or in a borrowed buffer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import torch

from fp8_distopt.comm.transport import Work
from fp8_distopt.fp8.matmul import Destination
from fp8_distopt.kernels.formats import salt
from fp8_distopt.kernels.interface import RoundingSeed
from fp8_distopt.optim.buffers import Bucket
from fp8_distopt.optim.pool import Loan, Pool
from fp8_distopt.optim.reducer import Reducer
from fp8_distopt.runtime.profiler import phase
from fp8_distopt.runtime.tensors import in_memory_order


class _Rounding(IntEnum):
    """Each gets noise of its own."""

    ADD = 0
    SUM = 1
    REPLICAS = 2


@dataclass(frozen=True)
class Tools:
    """What all stores share. `rank` counts all ranks, so that each rounds with its own noise."""

    reducer: Reducer
    pool: Pool
    steps: torch.Tensor
    rank: int


class _Views:
    """A whole bucket's gradients, and each parameter's."""

    def __init__(self, bucket: Bucket, flat: torch.Tensor) -> None:
        self.flat = flat
        self.of = {index: entry.view(flat[at.span]) for index, (entry, at) in bucket.members.items()}
        self.padding = [flat[gap] for gap in bucket.plan.gaps() if gap.start < gap.stop]


class GradStore:
    """The bucket holds them all. After a round its own shard holds the sum, and the others are stale."""

    def __init__(self, bucket: Bucket, tools: Tools) -> None:
        self.bucket, self._tools = bucket, tools
        self._views = None if bucket.grads is None else _Views(bucket, bucket.grads)
        self._writes: Counter[int] = Counter()  # other parameters' elements are left from earlier steps
        self._rounds = 0
        self._work: Work | None = None

    def holds(self, index: int) -> bool:
        return index in self._writes

    def is_empty(self) -> bool:
        return not self._writes

    def wait(self) -> None:
        """Comes before every use of the bucket."""
        self.bucket.grad_fence.enter()
        if self._work is not None:
            work, self._work = self._work, None
            work.wait()

    def open(self, was_sent: bool) -> None:
        """Makes the whole bucket hold exactly what this rank has yet to contribute."""
        self.wait()
        if was_sent:
            own = self.bucket.plan.shard(self.bucket.rank)
            _zero([self._whole.flat[: own.start], self._whole.flat[own.stop :]])

    def destination(self, index: int) -> Destination:
        target, earlier = self._whole.of[index], self._writes[index]
        self._writes[index] += 1
        if not earlier:
            return Destination(target, None)
        if target.dtype != torch.bfloat16:
            return Destination(target, target.add_)
        noise = salt(_Rounding.ADD, earlier, self._rounds, self._tools.rank)
        return Destination(target, partial(self._add_stochastically, index, target, noise))

    def send(self) -> None:
        self._zero_unwritten()
        self._start(add=False)
        self._writes = Counter(self.bucket.members.keys())

    def settle(self) -> None:
        """Leaves the sum in the shard, with zeros for the parameters that got no gradient."""
        self.wait()
        self._zero_unwritten()

    def keep_sum(self, rounds: int) -> None:
        """Undoes a `reset` after `settle`, so that later gradients add to the sum."""
        self._writes, self._rounds = Counter(self.bucket.members.keys()), rounds

    def discard(self, index: int) -> None:
        self._writes.pop(index, None)

    def reset(self) -> None:
        self._writes.clear()
        self._rounds = 0

    @property
    def _whole(self) -> _Views:
        assert self._views is not None
        return self._views

    def _start(self, add: bool, loan: Loan | None = None) -> None:
        shard, tools = self.bucket.shard, self._tools
        seed = RoundingSeed(shard.owners, shard.places, tools.steps, salt(_Rounding.SUM, self._rounds))
        with phase("reduce-scatter", self.bucket.number):
            self._work = tools.reducer.start(self.bucket, self._whole.flat, shard.grad, add, seed, loan)
        self._rounds += 1

    def _zero_unwritten(self) -> None:
        if not self._writes:
            self._whole.flat.zero_()
            return
        # A pool's buffer has held other buckets, and the FP8 wire spreads a NaN over its whole chunk.
        spoiled = self.bucket.grads is None or self.bucket.formats.wire.dtype == torch.uint8
        stale = list(self._whole.padding) if spoiled else []
        if len(self._writes) < len(self._whole.of):
            stale += [view for index, view in self._whole.of.items() if index not in self._writes]
        _zero(stale)

    def _add_stochastically(self, index: int, target: torch.Tensor, noise: int, grad: torch.Tensor) -> None:
        if grad.stride() != target.stride():
            grad = torch.empty_like(target, dtype=grad.dtype).copy_(grad)
        flat_target, flat_grad = in_memory_order(target), in_memory_order(grad)
        self._tools.reducer.kernels.accumulate(flat_target, flat_grad, self._tools.steps, index, noise)


class ShardedGradStore(GradStore):
    """Only the shard is kept. Each round fills a buffer from the pool, and adds its sum to the shard."""

    def __init__(self, bucket: Bucket, tools: Tools) -> None:
        super().__init__(bucket, tools)
        self._loan: Loan | None = None
        self._views_in: dict[Loan, _Views] = {}
        self._summed: set[int] = set()  # other parameters' elements in the shard are left from earlier steps

    def holds(self, index: int) -> bool:
        return index in self._writes or index in self._summed

    def is_empty(self) -> bool:
        return not self._writes and not self._summed

    def open(self, was_sent: bool) -> None:
        self.wait()
        if self._loan is not None:
            return
        dtype = self.bucket.formats.grad.dtype
        nbytes = self.bucket.plan.numel * dtype.itemsize
        self._loan = loan = self._tools.pool.take(nbytes, self._tools.reducer.may_wait)
        self._views = self._views_in.get(loan) or _Views(self.bucket, loan.buffer(nbytes, dtype))
        if loan.memory is not None:
            self._views_in[loan] = self._views

    def send(self) -> None:
        self._zero_unwritten()
        if self._summed:
            self._zero_unsummed()
        self._start(add=bool(self._summed), loan=self._loan)
        self._summed, self._loan, self._views = set(self.bucket.members), None, None
        self._writes.clear()

    def settle(self) -> None:
        self.wait()
        self._zero_unsummed()

    def keep_sum(self, rounds: int) -> None:
        self._summed, self._rounds = set(self.bucket.members), rounds

    def discard(self, index: int) -> None:
        super().discard(index)
        self._summed.discard(index)

    def reset(self) -> None:
        super().reset()
        self._summed.clear()
        if self._loan is not None:
            self.bucket.grad_fence.enter()
            self._loan.give_back()
            self._loan = self._views = None

    def _zero_unsummed(self) -> None:
        bucket, shard = self.bucket, self.bucket.shard.grad
        if not self._summed:
            shard.zero_()
        elif len(self._summed) < len(bucket.members):
            stale = (at for index, (_, at) in bucket.members.items() if index not in self._summed)
            _zero(shard[bucket.plan.fragment(at, bucket.rank).chunks] for at in stale)


def sum_over_replicas(buckets: Iterable[Bucket], reducer: Reducer, steps: torch.Tensor) -> None:
    """Collective. Each replica sums a part of the shard and hands it to the rest: all get the same bits."""
    transport, reductions = reducer.transport, []
    for bucket in buckets:
        shard = bucket.shard
        out, owners, places = (
            tensor.chunk(transport.size)[transport.rank]
            for tensor in (shard.grad, shard.owners, shard.places)
        )
        seed = RoundingSeed(owners, places, steps, salt(_Rounding.REPLICAS))
        reductions.append((reducer.start(bucket, shard.grad.view(-1), out, False, seed), shard.grad))
    gathers = []
    for reduction, grad in reductions:
        reduction.wait()
        gathers.append(transport.all_gather(grad.view(-1)))
    for gather in gathers:
        gather.wait()


def _zero(tensors: Iterable[torch.Tensor]) -> None:
    if filled := [tensor for tensor in tensors if tensor.numel()]:
        torch._foreach_zero_(filled)
