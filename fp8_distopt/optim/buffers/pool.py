"""A few scratch buffers that the buckets lease in turn, for whole gradients and for the wire format.

The engines of a model-parallel job, one for each model chunk and its experts, lease from the same buffers.
"""

import itertools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from fp8_distopt.comm.transport import Work
from fp8_distopt.comm.user_buffers import ORDINARY, Allocator
from fp8_distopt.runtime import devices
from fp8_distopt.runtime.streams import StreamFence

POOL_SIZE = 4
_HUGE, _SMALL = 1.5, 1 / 16  # in units of an ordinary request

TimedWait = Callable[[Work], bool]  # blocks on a collective for a while, and tells whether it ended


def buffer_sizes(requests: Iterable[int], cap_bytes: float) -> list[int]:
    """Return the sizes of a pool's buffers, smallest first, for buckets that will request these.

    Ordinary buckets get `POOL_SIZE` buffers. Huge ones, such as an embedding and a head, take turns in one.
    Small ones get their own, since a bucket of norms is filled throughout backward.
    """
    if not (sizes := sorted(filter(None, requests))):
        return []
    half = sum(sizes) / 2
    median = next(
        size for size, total in zip(sizes, itertools.accumulate(sizes), strict=True) if total >= half
    )
    limit = _HUGE * max(cap_bytes, min(median, sizes[-POOL_SIZE:][0]))
    huge, rest = [size for size in sizes if size > limit], [size for size in sizes if size <= limit]
    small = [size for size in rest if size <= _SMALL * rest[-1]]
    return small[-1:] * len(small[-POOL_SIZE:]) + rest[len(small) :][-POOL_SIZE:] + huge[-1:]


@dataclass(eq=False)
class Lease:
    """One buffer of a pool, and the state of its lease. It exists also while nobody holds it."""

    nbytes: int
    device: torch.device
    memory: torch.Tensor | None  # bytes; None on XLA, which cannot view them in another dtype
    fence: StreamFence
    acquired_at: int | None = None  # counts the pool's acquisitions; None while the buffer is free
    in_flight: tuple[Work, Callable[[], None]] | None = None  # a collective, and the call that completes it
    holder: tuple[int, TimedWait] | None = None  # an engine's number, and how to wait for its ranks

    def buffer(self, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        if self.memory is None:
            return torch.zeros(nbytes // dtype.itemsize, dtype=dtype, device=self.device)
        return self.memory.narrow(0, 0, nbytes).view(dtype)

    def part(self, start_bytes: int, numel: int, dtype: torch.dtype) -> torch.Tensor:
        start = start_bytes // dtype.itemsize
        return self.buffer((start + numel) * dtype.itemsize, dtype).narrow(0, start, numel)

    def release(self) -> None:
        self.fence.wait_for_last_stream()
        self.acquired_at = self.in_flight = self.holder = None


class SharedPools:
    """The two pools of a process's engines. Build the engines, and then call `allocate`.

    `grad_bytes` is the size of all their gradients together, which the default bucket size follows. The
    engines must run in one thread, and be captured in CUDA graphs together or not at all.
    """

    def __init__(self, grad_bytes: int = 0) -> None:
        self.grad_bytes, self.allocator = grad_bytes, ORDINARY
        self._grads, self._wire = _Buffers(), _Buffers()
        self._numbers, self._is_allocated = itertools.count(), False

    def join(
        self, grad_sizes: Iterable[int], wire_sizes: Iterable[int], cap_bytes: int, device: torch.device
    ) -> tuple["Pool", "Pool"]:
        """Return an engine's pools, for gradients and for the wire. The sizes are what its buckets lease."""
        number = next(self._numbers)
        for buffers, sizes in ((self._grads, grad_sizes), (self._wire, wire_sizes)):
            buffers.requests[number], buffers.device = list(sizes), device
            buffers.cap_bytes = max(buffers.cap_bytes, cap_bytes)
        if self._is_allocated:  # its buckets have been rebuilt
            self.allocate()
        return Pool(self._grads, number), Pool(self._wire, number)

    def allocate(self) -> None:
        """Add the buffers that the engines lack. None moves or is freed, since a CUDA graph may use it."""
        self._is_allocated = True
        for buffers in (self._grads, self._wire):
            buffers.allocator = self.allocator
            buffers.provide()

    def close_if_unused(self) -> None:
        if not self._grads.requests:
            self.allocator.close()
            self.allocator = ORDINARY


class Pool:
    """One engine's access to a pool, which grows only if it cannot wait for a buffer.

    A full pool waits for its oldest collective, whichever engine and group that is of. This rank has launched
    it, so the wait ends if the others launch in the same order, as NCCL requires even between groups. Over
    gloo they need not, and there the wait has a time limit.
    """

    def __init__(self, buffers: "_Buffers", number: int) -> None:
        self._buffers, self._number = buffers, number

    @property
    def nbytes(self) -> int:
        """Only the first of the engines counts the buffers, so that their reports add up."""
        is_first = self._number == next(iter(self._buffers.requests), None)
        return sum(lease.nbytes for lease in self._buffers.leases) * is_first

    def acquire(self, nbytes: int, wait: TimedWait) -> Lease:
        buffers = self._buffers
        fitting = [lease for lease in buffers.leases if lease.nbytes >= nbytes]
        # Prefer small buffers, so that a small, slowly filled bucket does not tie up the largest one.
        smallest = [lease for lease in fitting if lease.nbytes <= 2 * fitting[0].nbytes]
        lease = _free_one(smallest) or _free_one(fitting) or self._grow(nbytes)
        lease.fence.wait_for_last_stream()
        lease.acquired_at, lease.holder = next(buffers.acquisitions), (self._number, wait)
        return lease

    def close(self) -> None:
        """Give back this engine's leases, except those that a collective may still be using."""
        buffers = self._buffers
        for lease in buffers.leases:
            if lease.holder is not None and lease.holder[0] == self._number:
                lease.acquired_at = lease.acquired_at if lease.in_flight else None
                lease.in_flight = lease.holder = None  # which breaks the reference cycles
        buffers.requests.pop(self._number, None)
        if not buffers.requests:
            buffers.leases, buffers.allocator = [], ORDINARY

    def _grow(self, nbytes: int) -> Lease:
        warnings.warn(
            "The pool of gradient buffers has grown, because more buckets were being filled or reduced at "
            "once than it has buffers. Buckets are reduced in the reverse of the model's order, so a "
            "parameter that is unused on a rank, or used out of that order, delays the rest. Freeze it, or "
            "define modules in the order of use.",
            stacklevel=1,
        )
        return self._buffers.add(nbytes)


class _Buffers:
    """The buffers of one pool, smallest first, and what each engine's buckets request."""

    def __init__(self) -> None:
        self.leases: list[Lease] = []
        self.requests: dict[int, list[int]] = {}
        self.cap_bytes, self.acquisitions = 0, itertools.count()
        self.device = torch.device("meta")
        self.allocator: Allocator = ORDINARY

    def provide(self) -> None:
        existing = [lease.nbytes for lease in self.leases]
        for size in reversed(buffer_sizes(itertools.chain(*self.requests.values()), self.cap_bytes)):
            if existing and existing[-1] >= size:
                existing.pop()
            else:
                self.add(size)

    def add(self, nbytes: int) -> Lease:
        device, memory = self.device, None
        if not devices.is_xla(device):
            memory = self.allocator.zeros(nbytes, dtype=torch.uint8, device=device)
        lease = Lease(nbytes, device, memory, StreamFence(device))
        self.leases = sorted([*self.leases, lease], key=lambda lease: lease.nbytes)
        return lease


def _free_one(leases: list[Lease]) -> Lease | None:
    for lease in leases:
        if lease.acquired_at is None:
            return lease
    stalled = set()  # engines whose ranks have not caught up. Another group's may have.
    for lease in sorted(leases, key=lambda lease: lease.acquired_at or 0):
        if lease.in_flight is not None and lease.holder is not None and lease.holder[0] not in stalled:
            (engine, wait), (work, complete) = lease.holder, lease.in_flight
            if wait(work):
                complete()
                return lease
            stalled.add(engine)
    return None
