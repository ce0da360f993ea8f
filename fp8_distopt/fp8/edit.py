"""The record of a chain of in-place edits of an FP8 weight. `writes.py` makes and extends it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch


class EditKind(Enum):
    """Where the values came from. Only a `CHANGE` is kept when the weight turns out to be frozen."""

    DRAW = auto()  # a fill of the whole weight, and whatever an initializer does to it before the next matmul
    LOAD = auto()  # values that have nothing to do with the earlier ones
    CHANGE = auto()


@dataclass(frozen=True)
class Edit:
    """What the edits since the last optimizer step have made of a weight. Its tensors are never modified.

    Args:
        values: The result in FP32, the same on every rank. None if the codes are all that was kept of it.
        masters: This rank's masters in FP32, if their own format would round them after each edit.
        origins: `Fp8Storage`s with the states that edits can be undone to, oldest first: before the chain,
            and before writes of the whole weight. A load makes `PackedOrigin`s of a sharded weight's.
        length: The number of writes in the chain.
        largest_change: The most that one of those writes has changed an element.
        has_scaled: One of those writes was arithmetic other than an addition.
        replaced: One of them has erased the master's low bits.
        ended: A matmul has used the weight since the last write.
        rounded: It is a weight in training, whose reads see the codes again.
        was_written: The last edit gave new values in the weight's dtype, and was no arithmetic in FP32.
        step: The optimizer's step count for this weight. The record is void once that has moved.
    """

    values: torch.Tensor | None
    kind: EditKind = EditKind.CHANGE
    masters: torch.Tensor | None = None
    origins: tuple[Any, ...] = ()
    length: int = 0
    largest_change: float = 0.0
    has_scaled: bool = False
    replaced: bool = False
    ended: bool = False
    rounded: bool = False
    was_written: bool = False
    step: int = 0
