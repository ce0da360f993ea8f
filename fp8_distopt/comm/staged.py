"""Collectives for a device that has none: its buffers are copied to the host, and travel over gloo."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.comm.transport import Reduction, TimedWork, Work

HOST_BUFFERS = 4
PATIENCE_SECONDS = 20.0


class _Transfer:
    """May be waited for twice: by its caller, and by a later collective that needs its host memory."""

    def __init__(self, memory: torch.Tensor, work: Work, copy_back: Callable[[], object]) -> None:
        self.memory = memory
        self._pending: tuple[Work, Callable[[], object]] | None = (work, copy_back)

    @property
    def ended(self) -> bool:
        return self._pending is None

    def ends_within(self, seconds: float) -> bool:
        """A gather has no timer and needs none: every rank starts it at the same point of a step."""
        work = None if self._pending is None else self._pending[0]
        return not isinstance(work, TimedWork) or work.ends_within(seconds)

    def wait(self) -> None:
        if self._pending is not None:
            work, copy_back = self._pending
            work.wait()
            copy_back()
            self._pending = None


class StagedTransport:
    """Only the caller's thread touches the device, and only bytes that travel are copied.

    A few host buffers are used in turn. When all are taken, the oldest collective is ended first.
    The device's tensors keep their dtype: on XLA a view in another one is a copy.
    """

    def __init__(self, inner: SendTransport) -> None:
        self._inner, self.rank, self.size = inner, inner.rank, inner.size
        self._transfers: list[_Transfer] = []  # the last user of each host buffer, oldest first
        self._peers_lag = False

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        memory, shards = self._take(buffer.nbytes), buffer.view(self.size, -1)
        staged = _shaped_like(memory, shards)
        own, summed = shards.select(0, self.rank), staged.select(0, self.rank)
        if self.size > 2:  # the own shard goes along, so that the order of sums is the host's
            staged.copy_(shards)
            return self._track(memory, self._inner.reduce_scatter(staged), lambda: own.copy_(summed))
        self._copy_peers_rows(staged, shards)
        summed.fill_(-0.0)  # adding this changes no bit
        work = self._inner.reduce_scatter(staged)
        return self._track(memory, work, lambda: own.add_(summed.to(own.device)))

    def all_gather(self, buffer: torch.Tensor) -> Work:
        memory, shards = self._take(buffer.nbytes), buffer.view(self.size, -1)
        staged = _shaped_like(memory, shards)
        staged.select(0, self.rank).copy_(shards.select(0, self.rank))
        work = self._inner.all_gather(staged)
        return self._track(memory, work, partial(self._copy_peers_rows, shards, staged))

    def all_to_all(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> Work:
        outgoing, incoming = outgoing.view(self.size, -1), incoming.view(self.size, -1)
        memory = self._take(outgoing.nbytes + incoming.nbytes)
        leaving, arriving = _shaped_like(memory, outgoing), _shaped_like(memory, incoming, outgoing.nbytes)
        self._copy_peers_rows(leaving, outgoing)
        work = self._inner.all_to_all(leaving, arriving)
        return self._track(memory, work, partial(self._copy_peers_rows, incoming, arriving))

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> None:
        staged = tensor.to("cpu", copy=True)
        self._inner.all_reduce(staged, reduction)
        tensor.copy_(staged)

    def broadcast(self, tensor: torch.Tensor) -> None:
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if self.rank == 0:
            staged.copy_(tensor)
        self._inner.broadcast(staged)
        if self.rank != 0:
            tensor.copy_(staged)

    def order_digest(self) -> int:
        return self._inner.order_digest()

    def staging_bytes(self) -> int:
        return self._inner.staging_bytes() + sum(transfer.memory.nbytes for transfer in self._transfers)

    def close(self) -> None:
        self._inner.close()
        self._transfers.clear()

    def _take(self, nbytes: int) -> torch.Tensor:
        transfers = self._transfers
        if sum(not transfer.ended for transfer in transfers) >= HOST_BUFFERS:
            self._end_oldest()
        free = sorted((transfer for transfer in transfers if transfer.ended), key=lambda t: t.memory.nbytes)
        while free and len(transfers) > HOST_BUFFERS:  # made while the peers lagged
            transfers.remove(free.pop(0))
        if free:
            chosen = next((transfer for transfer in free if transfer.memory.nbytes >= nbytes), free[0])
            transfers.remove(chosen)
            if chosen.memory.nbytes >= nbytes:
                return chosen.memory
        with torch.inference_mode(False):  # a gather may start in an evaluation
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def _end_oldest(self) -> None:
        """Gives up in time: a peer that ran no backward may be waiting for this rank somewhere else."""
        for transfer in [transfer for transfer in self._transfers if not transfer.ended][: 1 - HOST_BUFFERS]:
            self._peers_lag = not transfer.ends_within(0 if self._peers_lag else PATIENCE_SECONDS)
            if self._peers_lag:
                return
            transfer.wait()

    def _track(self, memory: torch.Tensor, work: Work, copy_back: Callable[[], object]) -> Work:
        self._transfers.append(_Transfer(memory, work, copy_back))
        return self._transfers[-1]

    def _copy_peers_rows(self, target: torch.Tensor, source: torch.Tensor) -> None:
        for start, count in ((0, self.rank), (self.rank + 1, self.size - self.rank - 1)):
            if count:
                target.narrow(0, start, count).copy_(source.narrow(0, start, count))


def _shaped_like(memory: torch.Tensor, like: torch.Tensor, start: int = 0) -> torch.Tensor:
    return memory.narrow(0, start, like.nbytes).view(like.dtype).view(like.shape)
