"""Allocates large CPU buffers on Linux with mmap instead of malloc.

Each buffer is its own mapping, in huge pages where the system grants them, so a pass over it has far fewer
TLB misses. With malloc, the freed pages of the weights that these buffers replace would also stay resident.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import sys
import weakref

import numpy as np
import torch

from fp8_distopt.runtime import devices
from fp8_distopt.runtime.torch_private import current_dispatch_mode

HUGE_PAGE = 2**21
_MIN_CACHED_BYTES, _CACHE_BYTES = 2**18, 2**25  # per mapping, and for the whole cache
_cached: dict[int, np.ndarray] = {}  # by id, oldest first; no lock, since finalizers can run at any time


def zeros(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Like `torch.zeros`. A large CPU buffer gets its own mapping."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < HUGE_PAGE or not _is_mappable(device) or (memory := _map(nbytes)) is None:
        return torch.zeros(shape, dtype=dtype, device=device)
    # Touch the pages now, so that running out of memory fails at construction and not in a later step.
    return _tensor_over(memory, shape, dtype).zero_()


def transient(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Like `torch.empty`, for a per-layer temporary. Its pages are cached and reused by the next layer.

    With malloc, small tensors that outlive the temporary would fragment its space and make the heap grow.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if _MIN_CACHED_BYTES <= nbytes <= _CACHE_BYTES and _is_mappable(device):
        memory = _pop_cached(nbytes)
        if memory is not None or (memory := _map(nbytes)) is not None:
            view = memory[:]
            weakref.finalize(view, _add_to_cache, memory).atexit = False
            return _tensor_over(view, shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def release_freed(device: torch.device, nbytes: int) -> None:
    """Return free heap pages to the system after `nbytes` of tensors were freed. Too slow for every step."""
    if nbytes >= HUGE_PAGE and _is_mappable(device) and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))  # only glibc has it


def _pop_cached(nbytes: int) -> np.ndarray | None:
    """Pop a cached mapping of exactly `nbytes`, so that a long-lived tensor wastes no memory."""
    for key, memory in reversed(_cached.copy().items()):
        if len(memory) == nbytes and (taken := _cached.pop(key, None)) is not None:
            return taken
    return None


def _add_to_cache(memory: np.ndarray) -> None:
    """Cache a mapping, and evict the oldest ones above the size limit."""
    _cached[id(memory)], total = memory, 0
    for key, mapping in reversed(_cached.copy().items()):
        if (total := total + len(mapping)) > _CACHE_BYTES:
            _cached.pop(key, None)


def _map(nbytes: int) -> np.ndarray | None:
    try:
        # Private, so that forked workers do not share it. The alignment padding is never touched.
        mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError:
        return None
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError, AttributeError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    return memory[start : start + nbytes]


def _tensor_over(memory: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor that keeps `memory` alive. It is not a view, so autograd treats it as a new tensor."""
    return torch.frombuffer(memory, dtype=dtype).resize_(shape)


def _is_mappable(device: torch.device) -> bool:
    """Return whether to use mmap. Never under a dispatch mode, which must see every allocation."""
    return sys.platform == "linux" and devices.is_host(device) and current_dispatch_mode() is None
