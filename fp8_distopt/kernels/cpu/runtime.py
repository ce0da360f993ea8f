"""How the Numba loops are compiled, cached and given their threads."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import torch
from numba.extending import intrinsic

# Numba's fallback thread pool aborts the process if two threads enter it at once.
_pool_lock = threading.Lock()


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A scalar helper. NumPy's error model drops the zero-division checks that stop vectorization."""
    return numba.njit(error_model="numpy", forceinline=True)(function)


def kernel(**options: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A parallel loop, compiled on its first call and then read from the disk."""

    def compile_lazily(function: Callable[..., None]) -> Callable[..., None]:
        dispatcher = numba.njit(parallel=True, nogil=True, error_model="numpy", **options)(function)
        try:
            dispatcher.enable_caching()
        except RuntimeError:
            warnings.warn(
                "No folder can hold the compiled kernels, so every run compiles them. "
                "Set NUMBA_CACHE_DIR to a writable folder.",
                stacklevel=1,
            )
        return dispatcher

    return compile_lazily


def _typed_use_widest_vectors(_context: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        # llvmlite's own add() knows no attributes with values.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return numba.types.void(), generate


# LLVM stops at 256 bits on Intel CPUs that have 512, which leaves the FP8 casts bound by arithmetic.
# Call it inside a parallel loop: the loop's body is compiled as a function of its own.
use_widest_vectors = intrinsic(_typed_use_widest_vectors)


def launch(loop: Callable[..., None], *arguments: object) -> None:
    with _pool_lock:
        numba.set_num_threads(min(torch.get_num_threads(), _pool_size()))
        loop(*arguments)


@cache
def _pool_size() -> int:
    # Starting Numba's pool resets the thread count of the OpenMP runtime that it shares with torch.
    torch_threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(torch_threads)
    return numba.config.NUMBA_NUM_THREADS
