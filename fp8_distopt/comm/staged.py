"""A transport for devices without collectives. It copies each buffer to the host and sends it over gloo."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.comm.transport import Reduction, TimedWork, Transport, Work

HOST_BUFFERS = 4
TIMEOUT_SECONDS = 20.0


class _Transfer:
    """A staged collective. Both its caller and a later collective that needs its host buffer may wait."""

    def __init__(self, memory: torch.Tensor, work: Work, copy_back: Callable[[], object]) -> None:
        self.memory = memory
        self._pending: tuple[Work, Callable[[], object]] | None = (work, copy_back)

    @property
    def done(self) -> bool:
        return self._pending is None

    def ends_within(self, seconds: float) -> bool:
        """An all-gather needs no timeout, because every rank launches it at the same point of a step."""
        work = None if self._pending is None else self._pending[0]
        return not isinstance(work, TimedWork) or work.ends_within(seconds)

    def wait(self) -> None:
        if self._pending is not None:
            work, copy_back = self._pending
            work.wait()
            copy_back()
            self._pending = None


class StagedTransport(Transport):
    """Reuses up to `HOST_BUFFERS` host buffers, and finishes the oldest collective when all are in use.

    Only the caller's thread touches the device, and only data that is sent or received is copied. Device
    tensors keep their dtype, because on XLA a view in another dtype is a copy.
    """

    def __init__(self, inner: SendTransport) -> None:
        self._inner, self.rank, self.size = inner, inner.rank, inner.size
        self._transfers: list[_Transfer] = []  # the last user of each host buffer, oldest first
        self._timed_out = False

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        memory, shards = self._acquire(buffer.nbytes), buffer.view(self.size, -1)
        staged = _shaped_like(memory, shards)
        own, summed = shards.select(0, self.rank), staged.select(0, self.rank)
        if self.size > 2:  # stage the own shard too, so that sums have the same order as on the CPU
            staged.copy_(shards)
            return self._track(memory, self._inner.reduce_scatter(staged), lambda: own.copy_(summed))
        self._copy_peer_rows(staged, shards)
        summed.fill_(-0.0)  # the identity of floating-point addition
        work = self._inner.reduce_scatter(staged)
        return self._track(memory, work, lambda: own.add_(summed.to(own.device)))

    def all_gather(self, buffer: torch.Tensor) -> Work:
        memory, shards = self._acquire(buffer.nbytes), buffer.view(self.size, -1)
        staged = _shaped_like(memory, shards)
        staged.select(0, self.rank).copy_(shards.select(0, self.rank))
        work = self._inner.all_gather(staged)
        return self._track(memory, work, partial(self._copy_peer_rows, shards, staged))

    def all_to_all(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> Work:
        outgoing, incoming = outgoing.view(self.size, -1), incoming.view(self.size, -1)
        memory = self._acquire(outgoing.nbytes + incoming.nbytes)
        to_send, received = _shaped_like(memory, outgoing), _shaped_like(memory, incoming, outgoing.nbytes)
        self._copy_peer_rows(to_send, outgoing)
        work = self._inner.all_to_all(to_send, received)
        return self._track(memory, work, partial(self._copy_peer_rows, incoming, received))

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

    def staging_bytes(self) -> int:
        return self._inner.staging_bytes() + sum(transfer.memory.nbytes for transfer in self._transfers)

    def close(self) -> None:
        self._inner.close()
        self._transfers.clear()

    def _acquire(self, nbytes: int) -> torch.Tensor:
        """Return a host buffer of at least `nbytes`, reusing one from a finished transfer if possible."""
        transfers = self._transfers
        if sum(not transfer.done for transfer in transfers) >= HOST_BUFFERS:
            self._finish_oldest()
        free = sorted((transfer for transfer in transfers if transfer.done), key=lambda t: t.memory.nbytes)
        while free and len(transfers) > HOST_BUFFERS:  # extra buffers, allocated after a timeout
            transfers.remove(free.pop(0))
        if free:
            chosen = next((transfer for transfer in free if transfer.memory.nbytes >= nbytes), free[0])
            transfers.remove(chosen)
            if chosen.memory.nbytes >= nbytes:
                return chosen.memory
        with torch.inference_mode(False):  # a gather may start in an evaluation
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def _finish_oldest(self) -> None:
        """Free a host buffer, with a timeout: a peer that ran no backward may be waiting for this rank."""
        for transfer in [transfer for transfer in self._transfers if not transfer.done][: 1 - HOST_BUFFERS]:
            self._timed_out = not transfer.ends_within(0 if self._timed_out else TIMEOUT_SECONDS)
            if self._timed_out:
                return
            transfer.wait()

    def _track(self, memory: torch.Tensor, work: Work, copy_back: Callable[[], object]) -> Work:
        self._transfers.append(_Transfer(memory, work, copy_back))
        return self._transfers[-1]

    def _copy_peer_rows(self, target: torch.Tensor, source: torch.Tensor) -> None:
        for start, count in ((0, self.rank), (self.rank + 1, self.size - self.rank - 1)):
            if count:
                target.narrow(0, start, count).copy_(source.narrow(0, start, count))


def _shaped_like(memory: torch.Tensor, like: torch.Tensor, start: int = 0) -> torch.Tensor:
    return memory.narrow(0, start, like.nbytes).view(like.dtype).view(like.shape)
