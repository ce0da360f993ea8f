"""Names for a step's phases in a `torch.profiler` trace. With no profiler running they cost nothing."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from torch.autograd import profiler

_NOTHING = nullcontext()


def phase(name: str, bucket: int | None = None) -> AbstractContextManager[object]:
    if not profiler._is_profiler_enabled:
        return _NOTHING
    return profiler.record_function(
        f"fp8_distopt::{name}" + ("" if bucket is None else f" (bucket {bucket})")
    )
