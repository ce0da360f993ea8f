"""The check that a contender has done the work: plain AdamW in one process, on all ranks' batches."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import torch
from torch import nn

from fp8_distopt.bench.tasks import MAX_GRAD_NORM, WEIGHT_DECAY, Task
from fp8_distopt.errors import DistOptError

STEPS = 5
History = Sequence[tuple[float, float]]  # each step's loss and gradient norm


class DifferentWorkError(DistOptError):
    """A contender did not train as AdamW does."""


class Oracle:
    def __init__(self, task: Task, ranks: int, device: torch.device) -> None:
        model, batches = task.model(device), [task.batch(number).to(device) for number in range(ranks)]
        optimizer = torch.optim.AdamW(model.parameters(), task.lr, weight_decay=WEIGHT_DECAY, fused=True)
        self.history = []
        for _ in range(STEPS):
            loss = torch.stack([task.loss(model, batch) for batch in batches]).mean()
            loss.backward()
            self.history.append(
                (loss.item(), nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM).item())
            )
            optimizer.step()
            optimizer.zero_grad()

    def check(self, histories: Sequence[History], rounds_values: bool) -> float:
        """Takes each rank's history. Returns the largest error of a loss, as a share of the loss's fall."""
        tolerance = 0.2 if rounds_values else 0.01
        losses = [statistics.fmean(loss for loss, _ in step) for step in zip(*histories, strict=True)]
        expected = [loss for loss, _ in self.history]
        error = max(abs(a - b) for a, b in zip(losses, expected, strict=True)) / (
            max(expected) - min(expected)
        )
        if not (error <= tolerance and all(map(math.isfinite, losses))):
            raise DifferentWorkError(f"its losses were {_list(losses)}, and AdamW's {_list(expected)}")
        norms = [history[0][1] for history in histories]  # Adam hides a constant factor from the loss
        if not all(math.isclose(norm, self.history[0][1], rel_tol=tolerance) for norm in norms):
            raise DifferentWorkError(
                f"its ranks' first gradient norms were {_list(norms)}, and AdamW's {self.history[0][1]:.4g}"
            )
        return error


def _list(values: Sequence[float]) -> str:
    return " ".join(f"{value:.4g}" for value in values)
