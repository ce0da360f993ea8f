"""Collectives for a device that has none: its buffers are copied to the host, and travel over gloo."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.comm.transport import Reduction, Work


@dataclass
class _Staged:
    work: Work
    copy_back: Callable[[], object]

    def wait(self) -> None:
        self.work.wait()
        self.copy_back()


class StagedTransport:
    """Only the caller's thread touches the device."""

    def __init__(self, inner: SendTransport) -> None:
        self._inner, self.rank, self.size = inner, inner.rank, inner.size

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        copy = buffer.to("cpu", copy=True)
        return _Staged(self._inner.reduce_scatter(copy), lambda: buffer.copy_(copy))

    def all_gather(self, buffer: torch.Tensor) -> Work:
        copy = buffer.to("cpu", copy=True)
        return _Staged(self._inner.all_gather(copy), lambda: buffer.copy_(copy))

    def all_to_all(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> Work:
        arrivals = torch.empty_like(incoming, device="cpu")
        work = self._inner.all_to_all(outgoing.to("cpu", copy=True), arrivals)
        return _Staged(work, lambda: incoming.copy_(arrivals))

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> None:
        copy = tensor.to("cpu", copy=True)
        self._inner.all_reduce(copy, reduction)
        tensor.copy_(copy)

    def broadcast(self, tensor: torch.Tensor) -> None:
        copy = tensor.to("cpu", copy=True)
        self._inner.broadcast(copy)
        tensor.copy_(copy)

    def order_digest(self) -> int:
        return self._inner.order_digest()

    def staging_bytes(self) -> int:
        return self._inner.staging_bytes()

    def close(self) -> None:
        self._inner.close()
