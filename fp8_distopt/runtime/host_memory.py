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
import weakref
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from fp8_distopt.runtime import devices

HUGE_PAGE = 2**21
_SMALLEST_SPARE, _SPARE_BYTES = 2**18, 2**25  # the second is for all spares together
_spares: dict[int, np.ndarray] = {}  # by id, oldest first. No lock, since a finalizer can run at any time.


def zeros(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.zeros`, on any device."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < HUGE_PAGE or not _is_mappable(device) or (memory := _map(nbytes)) is None:
        return torch.zeros(shape, dtype=dtype, device=device)
    # Written now, so that a lack of memory shows at construction and not in some later step.
    return _tensor_over(memory, shape, dtype).zero_()


def transient(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, for what each layer makes and drops. The next layer gets the same pages.

    In the heap, small tensors that outlive it would cut up its place, and the next would need a new one.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if _SMALLEST_SPARE <= nbytes <= _SPARE_BYTES and _is_mappable(device):
        memory = _take_spare(nbytes)
        if memory is not None or (memory := _map(nbytes)) is not None:
            lent = memory[:]
            weakref.finalize(lent, _keep_spare, memory).atexit = False
            return _tensor_over(lent, shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def release_freed(device: torch.device, nbytes: int) -> None:
    """After that many bytes of tensors were dropped. It walks the heap, so it is not for every step."""
    if nbytes >= HUGE_PAGE and _is_mappable(device) and (trim := _malloc_trim()) is not None:
        trim(ctypes.c_size_t(0))


def _take_spare(nbytes: int) -> np.ndarray | None:
    """Of that very size, so that a tensor which is kept after all holds no more than it needs."""
    for key, memory in reversed(_spares.copy().items()):
        if len(memory) == nbytes and (taken := _spares.pop(key, None)) is not None:
            return taken
    return None


def _keep_spare(memory: np.ndarray) -> None:
    _spares[id(memory)], total = memory, 0
    for key, spare in reversed(_spares.copy().items()):
        if (total := total + len(spare)) > _SPARE_BYTES:
            _spares.pop(key, None)


def _map(nbytes: int) -> np.ndarray | None:
    try:
        # Private, so that a forked worker does not share it. What the alignment leaves over is never touched.
        mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError:
        return None
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError, AttributeError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    return memory[start : start + nbytes]


def _tensor_over(memory: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Its storage keeps `memory` alive. It is no view, so autograd treats it as a new tensor."""
    return torch.frombuffer(memory, dtype=dtype).resize_(shape)


def _is_mappable(device: torch.device) -> bool:
    """A dispatch mode must see each allocation, and may make tensors that have no memory."""
    return sys.platform == "linux" and devices.is_host(device) and _get_current_dispatch_mode() is None


@cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's alone
