"""Reduce-scatter and all-gather from point-to-point sends, several times as fast as gloo's own."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial

import torch

from fp8_distopt.comm.control import Gloo, Tag, message_tag
from fp8_distopt.comm.native import REDUCE_OPS
from fp8_distopt.comm.transport import Reduction, Work, as_bytes
from fp8_distopt.comm.worker import Worker
from fp8_distopt.runtime import host_memory

_FEW_RANKS, _FEW_BYTES = 8, 2**16


@dataclass
class _Messages:
    works: Sequence[Work]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


@dataclass
class _Background:
    future: Future[None]

    def wait(self) -> None:
        self.future.result()

    def ends_within(self, seconds: float) -> bool:
        return not wait([self.future], seconds).not_done


class SendTransport:
    """Gathers land in place. Reductions pass one at a time through one staging buffer, on a thread."""

    def __init__(self, gloo: Gloo) -> None:
        self._gloo = gloo
        self.rank = gloo.rank()
        self.size = gloo.size()
        # Each rank starts with its next neighbour, so that no rank is everybody's first target.
        self._peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        self._reductions = itertools.count()
        self._gathers = itertools.count()
        self._small = itertools.count()
        self._staging = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._worker = Worker("fp8_distopt-reduce")

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        tag = message_tag(Tag.REDUCE, next(self._reductions))
        return _Background(self._worker.submit(partial(self._reduce, buffer.view(self.size, -1), tag)))

    def all_gather(self, buffer: torch.Tensor) -> Work:
        shards = as_bytes(buffer).view(self.size, -1)
        tag = message_tag(Tag.GATHER, next(self._gathers))
        return self._swap(shards[self.rank].expand_as(shards), shards, tag)

    def all_to_all(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> Work:
        tag = message_tag(Tag.REDUCE, next(self._reductions))
        rows = [as_bytes(buffer).view(self.size, -1) for buffer in (outgoing, incoming)]
        return _Background(self._worker.submit(lambda: self._swap(rows[0], rows[1], tag).wait()))

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> None:
        if self.size > _FEW_RANKS or tensor.nbytes > _FEW_BYTES:
            self._gloo.allreduce([tensor], REDUCE_OPS[reduction]).wait()
            return
        # One hop, where gloo's ring takes several. All ranks reduce the same rows, and so get the same bits.
        rows = tensor.reshape(1, -1).repeat(self.size, 1)
        raw, tag = as_bytes(rows).view(self.size, -1), message_tag(Tag.SMALL, next(self._small))
        self._swap(raw[self.rank].expand_as(raw), raw, tag).wait()
        tensor.copy_((rows.sum(0) if reduction == "sum" else rows.amax(0)).view(tensor.shape))

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._gloo.broadcast(as_bytes(tensor), 0).wait()

    def order_digest(self) -> int:
        """The channel is private."""
        return 0

    def staging_bytes(self) -> int:
        return self._staging.numel()

    def close(self) -> None:
        self._worker.close()

    def _swap(self, outgoing: torch.Tensor, incoming: torch.Tensor, tag: int) -> _Messages:
        receives = [self._gloo.recv([incoming[peer]], peer, tag) for peer in self._peers]
        return _Messages(receives + [self._gloo.send([outgoing[peer]], peer, tag) for peer in self._peers])

    def _reduce(self, shards: torch.Tensor, tag: int) -> None:
        own = shards[self.rank]
        needed = len(self._peers) * own.nbytes
        if self._staging.numel() < needed:
            self._staging = host_memory.zeros(needed, dtype=torch.uint8, device=own.device)
        arrivals = self._staging[:needed].view(own.dtype).view(len(self._peers), own.numel())
        receives = [
            self._gloo.recv([arrival], peer, tag)
            for arrival, peer in zip(arrivals, sorted(self._peers), strict=True)
        ]
        sends = _Messages([self._gloo.send([shards[peer]], peer, tag) for peer in self._peers])
        for arrival, receive in zip(arrivals, receives, strict=True):  # a fixed order, so sums repeat
            receive.wait()
            own.add_(arrival)
        sends.wait()
