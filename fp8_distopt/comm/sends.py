"""A CPU transport built from gloo's point-to-point sends, several times as fast as gloo's collectives."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

import torch

from fp8_distopt.comm.gloo import Gloo, Tag, message_tag
from fp8_distopt.comm.native import REDUCE_OPS
from fp8_distopt.comm.thread import CommThread, ThreadWork
from fp8_distopt.comm.transport import AllOf, Reduction, Transport, Work, as_bytes, split_bytes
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
        self._small = itertools.count()
        self._staging = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._thread = CommThread("fp8_distopt-reduce")

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        return self.reduce_scatter_unequal(buffer, self._equal(buffer))

    def all_gather(self, buffer: torch.Tensor) -> Work:
        return self.all_gather_unequal(buffer, self._equal(buffer))

    def all_to_all(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> Work:
        return self.all_to_all_unequal(outgoing, incoming, self._equal(outgoing))

    def reduce_scatter_unequal(self, buffer: torch.Tensor, sizes: Sequence[int]) -> Work:
        tag, shards = message_tag(Tag.REDUCE, next(self._reductions)), buffer.view(-1).split(list(sizes))
        return ThreadWork(self._thread.submit(partial(self._reduce, shards, tag)))

    def all_gather_unequal(self, buffer: torch.Tensor, sizes: Sequence[int]) -> Work:
        tag, shards = message_tag(Tag.GATHER, next(self._gathers)), split_bytes(buffer, sizes)
        return self._exchange([shards[self.rank]] * self.size, shards, tag)

    def all_to_all_unequal(
        self, outgoing: torch.Tensor, incoming: torch.Tensor, sizes: Sequence[int]
    ) -> Work:
        tag = message_tag(Tag.REDUCE, next(self._reductions))
        rows = split_bytes(outgoing, sizes), split_bytes(incoming, self._equal(incoming))
        return ThreadWork(self._thread.submit(lambda: self._exchange(*rows, tag).wait()))

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> None:
        if self.size > _ONE_HOP_MAX_RANKS or tensor.nbytes > _ONE_HOP_MAX_BYTES:
            self._gloo.allreduce([tensor], REDUCE_OPS[reduction]).wait()
            return
        # One hop instead of gloo's ring. Every rank reduces the same rows, so the results are bit-equal.
        rows = tensor.reshape(1, -1).repeat(self.size, 1)
        raw, tag = split_bytes(rows, self._equal(rows)), message_tag(Tag.SMALL, next(self._small))
        self._exchange([raw[self.rank]] * self.size, raw, tag).wait()
        tensor.copy_((rows.sum(0) if reduction == "sum" else rows.amax(0)).view(tensor.shape))

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._gloo.broadcast(as_bytes(tensor), 0).wait()

    def staging_bytes(self) -> int:
        return self._staging.numel()

    def close(self) -> None:
        self._thread.close()

    def _equal(self, buffer: torch.Tensor) -> list[int]:
        return [buffer.numel() // self.size] * self.size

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
