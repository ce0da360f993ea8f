"""This package, as a contender."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from fp8_distopt.bench.entrants.entrant import Entrant, Training
from fp8_distopt.bench.tasks import MAX_GRAD_NORM, WEIGHT_DECAY, Task
from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.optim.adam import DistributedAdam


def ours(name: str, recipe: str | None = None, tuned: bool = True, **options: Any) -> Entrant:
    """With a recipe the weights are in FP8. `options` are the optimizer's, and are not tuned."""
    fast = [{}, *({"bucket_cap_mb": size} for size in (4, 8, 32) if tuned)]
    rounds = recipe is not None or options.get("precision", "full") != "full"
    return Entrant(
        name, partial(_build, recipe=recipe, **options), fast, fast[:2], rounds, compiles=True, is_ours=True
    )


def _build(task: Task, device: torch.device, recipe: str | None, **options: Any) -> Training:
    model = task.model(device)
    if recipe:
        convert_to_fp8(model, recipe)
    optimizer = DistributedAdam(
        model.parameters(),
        task.lr,
        weight_decay=WEIGHT_DECAY,
        model=model,
        max_grad_norm=MAX_GRAD_NORM,
        **options,
    )

    def iterate(batch: torch.Tensor) -> tuple[torch.Tensor, Any]:
        loss = task.loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss, optimizer.grad_norm

    return Training(iterate, optimizer.wait_for_params)
