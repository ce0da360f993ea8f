"""The pipeline stages that a rank passes as its model, and the names of their tensors.

Names are those of each stage's own state dict, so that a stage which keeps the whole model's names moves to
any other pipeline. A rank's later modules may repeat the names of its first, so theirs get a prefix.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Protocol

from torch import nn

from fp8_distopt.errors import ConfigError

_PREFIX = re.compile(r"\(module (\d+)\) ")


class PipelineStage(Protocol):
    """As in `torch.distributed.pipelining`."""

    submod: nn.Module
    stage_index: int


Model = nn.Module | PipelineStage | Sequence[nn.Module | PipelineStage]


def modules_of(model: Model, check: bool = True) -> list[nn.Module]:
    """Without `check`, leave out what is no module, so that a rank need not raise alone."""
    found = [getattr(each, "submod", each) if _is_stage(each) else each for each in _listed(model)]
    if check and (odd := [each for each in found if not isinstance(each, nn.Module)]):
        raise ConfigError(
            f"The model is a {type(odd[0]).__name__}. Pass one torch.nn.Module, a ModuleList, or a list of "
            "this rank's pipeline stages."
        )
    return [each for each in found if isinstance(each, nn.Module)]


def are_numbered(model: Model) -> bool:
    return all(map(_is_stage, _listed(model)))


def stage_labels(model: Model, pipeline_rank: int, pipeline_size: int) -> list[str]:
    """Return each module's stage number, or "RANK.POSITION" where only the schedule knows that number."""
    given = _listed(model)
    if are_numbered(model):
        return [str(each.stage_index) for each in given]
    if len(given) == 1 or pipeline_size == 1:
        return [str(pipeline_rank + position) for position in range(len(given))]
    return [f"{pipeline_rank}.{position}" for position in range(len(given))]


def prefixed(position: int, name: str) -> str:
    return f"(module {position + 1}) {name}" if position else name


def split_name(name: str) -> tuple[int, str]:
    """Undo `prefixed`."""
    match = _PREFIX.match(name)
    return (int(match[1]) - 1, name[match.end() :]) if match else (0, name)


def _listed(model: Model) -> list[Any]:
    return list(model) if isinstance(model, list | tuple) and model else [model]


def _is_stage(given: Any) -> bool:
    return not isinstance(given, nn.Module) and hasattr(given, "submod") and hasattr(given, "stage_index")
