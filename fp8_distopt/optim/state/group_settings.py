"""The settings of parameter groups, to and from saved state."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.buffers.param_table import Groups
from fp8_distopt.optim.rules.hyperparameters import read_group
from fp8_distopt.optim.rules.rule import UpdateRule
from fp8_distopt.precision import Precision


def saved_settings(rule: UpdateRule, group: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a group's settings as plain values, so that loading them needs none of our classes."""
    return {key: _plain(rule, key, value) for key, value in group.items() if key != "params"}


def loadable_settings(rule: UpdateRule, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Check a saved group, and return the settings that a load takes over."""
    if missing := [key for key in rule.hyperparameters if key not in saved]:
        raise ConfigError(
            f"A saved group has no {missing[0]!r}. Load the state of the same kind of optimizer."
        )
    read_group(rule, rule.normalize_saved(saved))
    kept = {
        "params",
        "param_names",
        "precision",
        *rule.layout_keys,
        *rule.fixed_options,
        *rule.ignored_options,
    }
    return {key: _plain(rule, key, value) for key, value in saved.items() if key not in kept}


def load_settings(groups: Groups, settings: Sequence[Mapping[str, Any]]) -> None:
    """Update the groups. A tensor learning rate stays the same tensor if it can: a graph may read it."""
    rates = [group["lr"] for group in groups]
    wanted: dict[int, set[float]] = {}
    for own, loaded in zip(rates, settings, strict=True):
        wanted.setdefault(id(own), set()).add(float(loaded["lr"]))
    for group, own, loaded in zip(groups, rates, settings, strict=True):
        lr: float | torch.Tensor = float(loaded["lr"])
        if isinstance(own, torch.Tensor):
            lr = (own if len(wanted[id(own)]) == 1 else own.clone()).fill_(lr)
        group.update({**loaded, "lr": lr})


def _plain(rule: UpdateRule, key: str, value: Any) -> Any:
    if isinstance(value, Precision):
        return asdict(value)
    return copy.deepcopy(_as_tuples(value) if key in (*rule.hyperparameters, *rule.layout_keys) else value)


def _as_tuples(value: Any) -> Any:
    """Hydra has a list class of its own, and coefficients may be an array."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return (
        tuple(map(_as_tuples, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value
    )
