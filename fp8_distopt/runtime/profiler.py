"""Labels for the phases of a step in a `torch.profiler` trace."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from torch.autograd import profiler

from fp8_distopt.runtime.torch_private import is_profiling


def profile_range(name: str, bucket: int | None = None) -> AbstractContextManager[object]:
    """Return a context that records a named range, or does nothing if no profiler is running."""
    if not is_profiling():
        return nullcontext()
    suffix = "" if bucket is None else f" (bucket {bucket})"
    return profiler.record_function(f"fp8_distopt::{name}{suffix}")
