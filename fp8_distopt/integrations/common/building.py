"""Lets the optimizer build a model that is on the meta device, which a framework would move first."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from fp8_distopt.errors import ConfigError

_SOURCES = ("init_fn", "init_from")
_built: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def asks_to_build(options: Mapping[str, Any]) -> bool:
    return any(options.get(name) is not None for name in _SOURCES)


def is_unbuilt(model: nn.Module, options: Mapping[str, Any]) -> bool:
    """Whether an optimizer with these keywords has yet to give the model its values."""
    return asks_to_build(options) and any(t.is_meta for t in chain(model.parameters(), model.buffers()))


def require_built(model: nn.Module, options: Mapping[str, Any]) -> None:
    if is_unbuilt(model, options):
        raise ConfigError(
            "The model is on the meta device until training builds its optimizer. To evaluate it before "
            "training, use the framework's setting for that: eval_on_start, or num_sanity_val_steps."
        )


def keywords_for(model: nn.Module | None, options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the keywords for the model's next optimizer. Only its first builds it, on `device`."""
    if model is None or not asks_to_build(options):
        return dict(options)
    if is_unbuilt(model, options):
        _built.add(model)
    elif model in _built:
        return {name: value for name, value in options.items() if name not in (*_SOURCES, "device")}
    return {"device": device, **options}
