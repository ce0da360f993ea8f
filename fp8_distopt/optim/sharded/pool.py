"""The few buffers into which sharded buckets are gathered, and the choice of the one to overwrite."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

from fp8_distopt.optim.buffers.pool import buffer_sizes
from fp8_distopt.runtime import allocation
from fp8_distopt.runtime.streams import StreamFence


@dataclass(eq=False)
class Buffer:
    memory: torch.Tensor  # bytes
    fence: StreamFence
    bucket: int | None = None  # the one that it holds
    last_used: int = -1  # counts the ranks' exchanges, so that it is the same on all of them

    @classmethod
    def allocate(cls, nbytes: int, device: torch.device) -> "Buffer":
        return cls(allocation.zeros(nbytes, dtype=torch.uint8, device=device), StreamFence(device))


class WeightPool:
    """A cache of gathered buckets. It evicts the least recently used, and never grows."""

    def __init__(self, requests: Iterable[int], cap_bytes: int, device: torch.device) -> None:
        self._buffers = [Buffer.allocate(size, device) for size in buffer_sizes(requests, cap_bytes)]

    def choose(self, nbytes: int, needed: Collection[int], taken: Buffer | None = None) -> Buffer | None:
        """Return the best buffer but `taken`. It holds one of the `needed` buckets only if all do."""
        fitting = [buffer for buffer in self._buffers if len(buffer.memory) >= nbytes]

        def cost(buffer: Buffer) -> tuple[bool, bool, bool, int]:
            is_oversized = len(buffer.memory) > 2 * len(fitting[0].memory)
            return buffer.bucket in needed, is_oversized, buffer.bucket is not None, buffer.last_used

        return min((buffer for buffer in fitting if buffer is not taken), key=cost, default=None)
