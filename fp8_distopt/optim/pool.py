"""A few buffers that the buckets borrow in turn."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from fp8_distopt.comm.transport import Work
from fp8_distopt.runtime import devices, host_memory
from fp8_distopt.runtime.streams import StreamFence

POOL_SIZE = 4


MayWait = Callable[[Work], bool]


@dataclass(eq=False)
class Loan:
    nbytes: int
    device: torch.device
    memory: torch.Tensor | None  # bytes; None where they cannot be viewed in another dtype
    fence: StreamFence
    number: int | None = None  # of the last `take`; None while it is free
    in_flight: tuple[Work, Callable[[], None]] | None = None  # a collective, and what ends it and the loan

    def buffer(self, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        if self.memory is None:
            return torch.zeros(nbytes // dtype.itemsize, dtype=dtype, device=self.device)
        return self.memory.narrow(0, 0, nbytes).view(dtype)

    def give_back(self) -> None:
        self.fence.enter()
        self.number = self.in_flight = None


class Pool:
    """Starts with buffers for the largest needs, and grows only if it cannot wait for one."""

    def __init__(self, needs: Iterable[int], device: torch.device) -> None:
        self._device, self._numbers = device, itertools.count()
        self._loans = [self._allocate(size) for size in sorted(filter(None, needs))[-POOL_SIZE:]]

    @property
    def nbytes(self) -> int:
        return sum(loan.nbytes for loan in self._loans)

    def take(self, nbytes: int, may_wait: MayWait) -> Loan:
        fitting = [loan for loan in self._loans if loan.nbytes >= nbytes]
        # A small bucket may stay open all through backward, and should not keep an embedding's buffer.
        snug = [loan for loan in fitting if loan.nbytes <= 2 * fitting[0].nbytes]
        loan = _free_one(snug, may_wait) or _free_one(fitting, may_wait) or self._grow(nbytes)
        loan.fence.enter()
        loan.number = next(self._numbers)
        return loan

    def close(self) -> None:
        """A loan and its collective refer to each other."""
        for loan in self._loans:
            loan.in_flight = None

    def _grow(self, nbytes: int) -> Loan:
        warnings.warn(
            "The pool of gradient buffers has grown, because more buckets were open at once than it holds. "
            "Buckets leave in the reverse of the model's order, so a parameter that is unused on a rank, or "
            "used out of that order, holds up the rest. Freeze it, or define modules in the order of use.",
            stacklevel=1,
        )
        loan = self._allocate(nbytes)
        self._loans = sorted([*self._loans, loan], key=lambda loan: loan.nbytes)
        return loan

    def _allocate(self, nbytes: int) -> Loan:
        device = self._device
        memory = (
            None if devices.is_traced(device) else host_memory.zeros(nbytes, dtype=torch.uint8, device=device)
        )
        return Loan(nbytes, device, memory, StreamFence(device))


def _free_one(loans: list[Loan], may_wait: MayWait) -> Loan | None:
    for loan in loans:
        if loan.number is None:
            return loan
    oldest = min((loan for loan in loans if loan.in_flight), key=lambda loan: loan.number or 0, default=None)
    if oldest is None or oldest.in_flight is None or not may_wait(oldest.in_flight[0]):
        return None
    oldest.in_flight[1]()
    return oldest
