"""A few scratch buffers that the buckets lease in turn, for whole gradients and for the wire format."""

import itertools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from fp8_distopt.comm.transport import Work
from fp8_distopt.comm.user_buffers import Allocator
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.streams import StreamFence

POOL_SIZE = 4

TimedWait = Callable[[Work], bool]  # blocks on a collective for a while, and tells whether it ended


@dataclass(eq=False)
class Lease:
    """One buffer of a pool, and the state of its lease. It exists also while nobody holds it."""

    nbytes: int
    device: torch.device
    memory: torch.Tensor | None  # bytes; None on XLA, which cannot view them in another dtype
    fence: StreamFence
    acquired_at: int | None = None  # counts the pool's acquisitions; None while the buffer is free
    in_flight: tuple[Work, Callable[[], None]] | None = None  # a collective, and the call that completes it

    def buffer(self, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        if self.memory is None:
            return torch.zeros(nbytes // dtype.itemsize, dtype=dtype, device=self.device)
        return self.memory.narrow(0, 0, nbytes).view(dtype)

    def release(self) -> None:
        self.fence.wait_for_last_stream()
        self.acquired_at = self.in_flight = None


class Pool:
    """Starts with buffers for the largest requests, and grows only if it cannot wait for one.

    A full pool waits for its oldest collective. That cannot deadlock, since all ranks launch in one order.
    """

    def __init__(self, sizes: Iterable[int], device: torch.device, allocator: Allocator) -> None:
        self._device, self._allocator, self._numbers = device, allocator, itertools.count()
        self._leases = [self._allocate(size) for size in sorted(filter(None, sizes))[-POOL_SIZE:]]

    @property
    def nbytes(self) -> int:
        return sum(lease.nbytes for lease in self._leases)

    def acquire(self, nbytes: int, wait: TimedWait) -> Lease:
        fitting = [lease for lease in self._leases if lease.nbytes >= nbytes]
        # Prefer small buffers, so that a small, slowly filled bucket does not tie up the largest one.
        smallest = [lease for lease in fitting if lease.nbytes <= 2 * fitting[0].nbytes]
        lease = _free_one(smallest, wait) or _free_one(fitting, wait) or self._grow(nbytes)
        lease.fence.wait_for_last_stream()
        lease.acquired_at = next(self._numbers)
        return lease

    def close(self) -> None:
        """Break the reference cycles between leases and their collectives."""
        for lease in self._leases:
            lease.in_flight = None

    def _grow(self, nbytes: int) -> Lease:
        warnings.warn(
            "The pool of gradient buffers has grown, because more buckets were being filled or reduced at "
            "once than it has buffers. Buckets are reduced in the reverse of the model's order, so a "
            "parameter that is unused on a rank, or used out of that order, delays the rest. Freeze it, or "
            "define modules in the order of use.",
            stacklevel=1,
        )
        lease = self._allocate(nbytes)
        self._leases = sorted([*self._leases, lease], key=lambda lease: lease.nbytes)
        return lease

    def _allocate(self, nbytes: int) -> Lease:
        device = self._device
        memory = (
            None
            if devices.is_xla(device)
            else self._allocator.zeros(nbytes, dtype=torch.uint8, device=device)
        )
        return Lease(nbytes, device, memory, StreamFence(device))


def _free_one(leases: list[Lease], wait: TimedWait) -> Lease | None:
    for lease in leases:
        if lease.acquired_at is None:
            return lease
    in_flight = [lease for lease in leases if lease.in_flight]
    oldest = min(in_flight, key=lambda lease: lease.acquired_at or 0, default=None)
    if oldest is None or oldest.in_flight is None or not wait(oldest.in_flight[0]):
        return None
    oldest.in_flight[1]()
    return oldest
