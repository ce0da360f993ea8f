"""A CPU transport built from gloo's point-to-point sends, several times as fast as gloo's collectives.

A shard that is most of its buffer is *relayed*: it is cut into a piece for each rank, which sums that piece
for the owner, or passes it on from the owner. Otherwise the owner's link would carry it once for each peer.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch

from fp8_distopt.comm.gloo import Gloo, Tag, message_tag
from fp8_distopt.comm.native import REDUCE_OPS
from fp8_distopt.comm.thread import CommThread, ThreadWork
from fp8_distopt.comm.transport import AllOf, Reduction, Transport, Work, as_bytes
from fp8_distopt.layout import ShardSizes
from fp8_distopt.runtime import allocation

_ONE_HOP_MAX_RANKS, _ONE_HOP_MAX_BYTES = 8, 2**16

Shards = Sequence[torch.Tensor]


class SendTransport(Transport):
    """All-gathers receive in place. Reductions run one at a time on a thread, through a staging buffer."""

    def __init__(self, gloo: Gloo) -> None:
        self._gloo = gloo
        self.rank = gloo.rank()
        self.size = gloo.size()
        # Start with the next rank, so that the ranks do not all send to the same peer first.
        self._peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        self._reductions = itertools.count()
        self._gathers = itertools.count()
        self._deliveries = itertools.count()
        self._small = itertools.count()
        self._staging = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._thread = CommThread("fp8_distopt-reduce")
        self._gather_thread: CommThread | None = None

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        return self._reduction(partial(self._reduce, self._rows(buffer)))

    def all_gather(self, buffer: torch.Tensor) -> Work:
        shards = self._rows(as_bytes(buffer))
        return self._exchange([shards[self.rank]] * self.size, shards, self._gather_tag())

    def all_to_all(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> Work:
        rows = self._rows(as_bytes(outgoing)), self._rows(as_bytes(incoming))
        return self._reduction(lambda tag: self._exchange(*rows, tag).wait())

    def reduce_scatter_unequal(self, buffer: torch.Tensor, sizes: ShardSizes) -> Work:
        reduce = self._reduce_by_relay if sizes.is_concentrated() else self._reduce_in_rounds
        return self._reduction(partial(reduce, buffer.view(-1), sizes))

    def all_gather_unequal(self, buffer: torch.Tensor, sizes: ShardSizes) -> Work:
        tag, shards = self._gather_tag(), _shard_bytes(buffer, sizes)
        if not sizes.is_concentrated():
            return self._exchange([shards[self.rank]] * self.size, shards, tag)
        # Not the thread of the reductions, since ranks may launch the two kinds in different orders.
        self._gather_thread = self._gather_thread or CommThread("fp8_distopt-gather")
        return ThreadWork(self._gather_thread.submit(partial(self._gather_by_relay, shards, sizes, tag)))

    def all_to_all_unequal(self, outgoing: torch.Tensor, incoming: torch.Tensor, sizes: ShardSizes) -> Work:
        rows = _shard_bytes(outgoing, sizes), self._rows(as_bytes(incoming))
        return self._reduction(lambda tag: self._exchange(*rows, tag).wait())

    def deliver(self, outgoing: torch.Tensor, incoming: torch.Tensor, sizes: ShardSizes) -> Work:
        tag = message_tag(Tag.DELIVER, next(self._deliveries))
        return self._exchange(_shard_bytes(outgoing, sizes), self._rows(as_bytes(incoming)), tag)

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> None:
        if self.size > _ONE_HOP_MAX_RANKS or tensor.nbytes > _ONE_HOP_MAX_BYTES:
            self._gloo.allreduce([tensor], REDUCE_OPS[reduction]).wait()
            return
        # One hop instead of gloo's ring. Every rank reduces the same rows, so the results are bit-equal.
        rows = tensor.reshape(1, -1).repeat(self.size, 1)
        raw, tag = self._rows(as_bytes(rows)), message_tag(Tag.SMALL, next(self._small))
        self._exchange([raw[self.rank]] * self.size, raw, tag).wait()
        tensor.copy_((rows.sum(0) if reduction == "sum" else rows.amax(0)).view(tensor.shape))

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._gloo.broadcast(as_bytes(tensor), 0).wait()

    def staging_bytes(self) -> int:
        return self._staging.numel()

    def close(self) -> None:
        self._thread.close()
        if self._gather_thread is not None:
            self._gather_thread.close()

    def _rows(self, buffer: torch.Tensor) -> Shards:
        return buffer.view(self.size, buffer.numel() // self.size).unbind()

    def _gather_tag(self) -> int:
        return message_tag(Tag.GATHER, next(self._gathers))

    def _reduction(self, job: Callable[[int], object]) -> Work:
        """Run `job` with its tag. Messages of one tag from one rank to another arrive in order."""
        return ThreadWork(self._thread.submit(partial(job, message_tag(Tag.REDUCE, next(self._reductions)))))

    def _exchange(self, outgoing: Shards, incoming: Shards, tag: int) -> Work:
        receives = [
            self._gloo.recv([incoming[peer]], peer, tag) for peer in self._peers if len(incoming[peer])
        ]
        return AllOf([*receives, self._send(outgoing, tag)])

    def _send(self, outgoing: Shards, tag: int) -> Work:
        return AllOf(
            [self._gloo.send([outgoing[peer]], peer, tag) for peer in self._peers if len(outgoing[peer])]
        )

    def _reduce(self, shards: Shards, tag: int) -> None:
        own = shards[self.rank]
        if not len(own):
            self._send(shards, tag).wait()
            return
        needed = len(self._peers) * own.nbytes
        if self._staging.numel() < needed:
            self._staging = allocation.zeros(needed, dtype=torch.uint8, device=own.device)
        received = self._staging[:needed].view(own.dtype).view(len(self._peers), own.numel())
        receives = [
            self._gloo.recv([shard], peer, tag)
            for shard, peer in zip(received, sorted(self._peers), strict=True)
        ]
        sends = self._send(shards, tag)
        for shard, receive in zip(received, receives, strict=True):  # in rank order, for determinism
            receive.wait()
            own.add_(shard)
        sends.wait()

    def _reduce_in_rounds(self, buffer: torch.Tensor, sizes: ShardSizes, tag: int) -> None:
        """Each round takes a part of every shard, so that staging is no larger than for equal shards."""
        rounds = -(-sizes.largest * self.size // max(sizes.total, 1))
        for number in range(rounds):
            self._reduce([shard.tensor_split(rounds)[number] for shard in buffer.split(sizes.dense)], tag)

    def _reduce_by_relay(self, buffer: torch.Tensor, sizes: ShardSizes, tag: int) -> None:
        for owner, span in sizes.spans.items():
            self._reduce(pieces := buffer[span].tensor_split(self.size), tag)
            self._exchange(*self._to_owner(pieces, owner), tag).wait()

    def _gather_by_relay(self, shards: Shards, sizes: ShardSizes, tag: int) -> None:
        for owner in sizes.spans:
            pieces = shards[owner].tensor_split(self.size)
            own, nothing = pieces[self.rank], shards[owner][:0]
            incoming, outgoing = self._to_owner(pieces, owner)  # the other way round
            self._exchange(outgoing, incoming, tag).wait()
            outgoing = [nothing if peer == owner else own for peer in range(self.size)]
            self._exchange(outgoing, [nothing] * self.size if self.rank == owner else pieces, tag).wait()

    def _to_owner(self, pieces: Shards, owner: int) -> tuple[Shards, Shards]:
        """Return what to send and to receive, so that `owner` gets each rank's own piece."""
        nothing = [pieces[0][:0]] * self.size
        if self.rank == owner:
            return nothing, pieces
        return [*nothing[:owner], pieces[self.rank], *nothing[owner + 1 :]], nothing


def _shard_bytes(buffer: torch.Tensor, sizes: ShardSizes) -> Shards:
    return as_bytes(buffer).split([size * buffer.itemsize for size in sizes.dense])
