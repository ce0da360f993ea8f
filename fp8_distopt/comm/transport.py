"""The collectives that the optimizer needs, whatever carries them."""

from __future__ import annotations

from typing import Literal, Protocol, runtime_checkable

import torch

Reduction = Literal["sum", "max"]


class Work(Protocol):
    def wait(self) -> object:
        """Orders the caller, or its current stream, after the collective."""


@runtime_checkable
class TimedWork(Protocol):
    def ends_within(self, seconds: float) -> bool:
        """Blocks the host for that long at most."""


@runtime_checkable
class Transport(Protocol):
    """All in place, on flat buffers of one equal shard per rank.

    A buffer belongs to the transport from the call until `wait()`.
    """

    rank: int
    size: int

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        """This rank's shard becomes the sum of all ranks' copies of it. The rest becomes undefined."""

    def all_gather(self, buffer: torch.Tensor) -> Work:
        """Each shard is filled from the rank that owns it."""

    def all_to_all(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> Work:
        """Row r of `outgoing` goes to rank r, and row r of `incoming` comes from it. Own rows are unused."""

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> None: ...

    def broadcast(self, tensor: torch.Tensor) -> None:
        """From the group's first rank."""

    def order_digest(self) -> int:
        """Stands for the order of the reductions so far, if the ranks must agree on one with other users."""

    def staging_bytes(self) -> int:
        """Memory that the transport itself holds."""

    def close(self) -> None: ...


class Done:
    def wait(self) -> None:
        """There is nothing to wait for."""


class LocalTransport:
    """One rank: every collective leaves its buffer as it is."""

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

    def order_digest(self) -> int:
        return 0

    def staging_bytes(self) -> int:
        return 0

    def close(self) -> None:
        pass


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Back ends refuse some dtypes, such as float8 and int16, but all of them move bytes."""
    return tensor.view(-1).view(torch.uint8)
