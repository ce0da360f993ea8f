"""Large buffers on Linux hosts, kept apart from the C library's heap.

Each is a mapping of its own, in huge pages where the system grants them: a pass over it then misses the TLB
far less often. The heap would also keep the pages of the weights that such buffers replace.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Callable
from functools import cache

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from fp8_distopt import devices

HUGE_PAGE = 2**21


def zeros(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.zeros`, on any device."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < HUGE_PAGE or not _is_mappable(device):
        return torch.zeros(shape, dtype=dtype, device=device)
    try:
        # Private, so that a forked worker does not share it. What the alignment leaves over is never touched.
        memory = mmap.mmap(-1, nbytes + HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError:
        return torch.zeros(shape, dtype=dtype, device=device)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % HUGE_PAGE
    with contextlib.suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    # Written now, so that a lack of memory shows at construction and not in some later step.
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=start).view(shape).zero_()


def release_freed(device: torch.device, nbytes: int) -> None:
    """After that many bytes of tensors were dropped. It walks the heap, so it is not for every step."""
    if nbytes >= HUGE_PAGE and _is_mappable(device) and (trim := _malloc_trim()) is not None:
        trim(ctypes.c_size_t(0))


def _is_mappable(device: torch.device) -> bool:
    """A dispatch mode must see each allocation, and may make tensors that have no memory."""
    return sys.platform == "linux" and devices.is_host(device) and _get_current_dispatch_mode() is None


@cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's alone
