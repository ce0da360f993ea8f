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


def awaits_values(model: nn.Module, options: Mapping[str, Any]) -> bool:
    """As `is_unbuilt`, but `init_from` also overwrites a model that is not on the meta device."""
    return is_unbuilt(model, options) or (options.get("init_from") is not None and not _was_built(model))


def _was_built(model: nn.Module) -> bool:
    return any(module in _built for module in model.modules())  # it may have been wrapped since


def require_built(model: nn.Module, options: Mapping[str, Any]) -> None:
    if awaits_values(model, options):
        raise ConfigError(
            "The model gets its values only when training builds its optimizer. To evaluate it before "
            "training, use the framework's setting for that: eval_on_start, or num_sanity_val_steps."
        )


def keywords_for(model: nn.Module | None, options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the keywords for the model's next optimizer. Only its first builds it, on `device`."""
    if model is None or not asks_to_build(options):
        return dict(options)
    if awaits_values(model, options):
        _built.update(module for module in model.modules() if list(module.parameters(recurse=False)))
    elif _was_built(model):
        return {name: value for name, value in options.items() if name not in (*_SOURCES, "device")}
    return {"device": device, **options}
