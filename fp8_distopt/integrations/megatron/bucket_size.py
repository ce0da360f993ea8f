"""Translates Megatron's bucket size, if the user chose it, into `bucket_cap_mb`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from fp8_distopt.layout import MIB
from fp8_distopt.optim.chunk import ModelChunkParam
from fp8_distopt.optim.rules.hyperparameters import positive_or_none

# Megatron's default, in elements: so many for each data-parallel rank, with this floor and no ceiling.
_DEFAULT_PER_RANK, _DEFAULT_FLOOR = 1_000_000, 40_000_000


def chosen_bucket_cap_mb(chunk: Any, params: Sequence[ModelChunkParam]) -> float | None:
    """Convert a wrapped chunk's bucket size from elements to MiB. None leaves it to the engine."""
    elements, count = chunk.ddp_config.bucket_size, getattr(chunk.ddp_config, "num_buckets", None)
    if elements is None and count:
        elements = -(-sum(p.param.numel() for p in params) // count)
    if positive_or_none("bucket_size", elements) is None:
        return None
    if not count and _is_growing_default(elements, chunk.dp_cp_group.size()):
        return None
    return elements * min(p.precision.grad_bytes(p.param.dtype) for p in params) / MIB


def _is_growing_default(elements: int, ranks: int) -> bool:
    """`megatron.training` writes its default into the config, where it looks like the user's choice."""
    training = sys.modules.get("megatron.training")
    if training is None or elements <= _DEFAULT_FLOOR or elements != _DEFAULT_PER_RANK * ranks:
        return False
    with contextlib.suppress(AssertionError, AttributeError):  # Megatron-Bridge parses no arguments
        return training.get_args().ddp_bucket_size is None
    return True
