"""The interface to the collectives that the optimizer needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import torch

Reduction = Literal["sum", "max"]


class Work(Protocol):
    def wait(self) -> object:
        """Block the caller, or its current stream, until the collective has finished."""


@runtime_checkable
class TimedWork(Protocol):
    def ends_within(self, seconds: float) -> bool:
        """Block the host for up to `seconds`, and return whether the collective finished."""


class Collectives(Protocol):
    """In-place collectives on flat buffers that hold one equal shard per rank.

    The caller must not touch a buffer between the launch and `wait()`.
    """

    rank: int
    size: int

    def all_gather(self, buffer: torch.Tensor) -> Work:
        """Fill each shard from the rank that owns it."""

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> None: ...

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Copy `tensor` from rank 0 of the group."""

    def order_digest(self) -> int:
        """Return a hash of which optimizer launched each reduction so far, or 0 if the group is private."""
        return 0

    def staging_bytes(self) -> int:
        """Return the size of the buffers that the transport itself holds."""
        return 0

    def close(self) -> None:
        """Stop the transport's threads. A process group stays with its owner."""
        return


@runtime_checkable
class Transport(Collectives, Protocol):
    """The collectives of ranks that all reach each other directly, with those that sum gradients."""

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        """Sum this rank's shard over all ranks. The other shards become undefined."""

    def all_to_all(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> Work:
        """Send row r of `outgoing` to rank r, and receive row r of `incoming`. The own rows are unused."""


@dataclass
class AllOf:
    works: Sequence[Work]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


class Done:
    def wait(self) -> None:
        """The collective finished at its launch."""


class LocalTransport(Transport):
    """The transport of a single rank, where every collective is a no-op."""

    rank = 0
    size = 1

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        return Done()

    def all_gather(self, buffer: torch.Tensor) -> Work:
        return Done()

    def all_to_all(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> Work:
        return Done()

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> None:
        pass

    def broadcast(self, tensor: torch.Tensor) -> None:
        pass


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat uint8 view. Backends reject some dtypes, such as float8 and int16, but all move bytes."""
    return tensor.view(-1).view(torch.uint8)
