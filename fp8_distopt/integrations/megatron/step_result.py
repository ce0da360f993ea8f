"""What `MegatronOptimizer.step` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fp8_distopt.runtime import devices

StepResult = tuple[bool, float | None, int | None]


class ReplayedResult(Sequence[Any]):
    """The result of a captured step. Unpacking it waits for the device, and gives the latest replay's values.

    Megatron returns one result for all replays, and counts only Python's `True` as success. Fixed values
    would hide a skipped step, and tensors would make every step look skipped.
    Inside a capture, it gives the tensors.
    """

    def __init__(
        self,
        updated: torch.Tensor,
        norm: torch.Tensor,
        zeros: torch.Tensor | None,
        finish: Callable[[bool, float, int | None], StepResult],
    ) -> None:
        self._tensors, self._finish = (updated, norm, zeros), finish

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __iter__(self) -> Iterator[Any]:
        updated, norm, zeros = self._tensors
        if devices.is_capturing(norm.device):
            return iter(self._tensors)
        return iter(self._finish(bool(updated), float(norm), None if zeros is None else int(zeros)))
