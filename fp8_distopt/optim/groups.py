"""The settings of parameter groups, to and from saved state."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.hyper import FIXED_OPTIONS, HYPERPARAMETERS, IDLE_OPTIONS, read_group
from fp8_distopt.precision import Precision

# The loading optimizer keeps its own.
_NOT_LOADED = {"params", "param_names", "precision", *FIXED_OPTIONS, *IDLE_OPTIONS}


def saved_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Plain values only, so that loading them needs none of our classes."""
    return {
        key: asdict(value) if isinstance(value, Precision) else copy.deepcopy(value)
        for key, value in group.items()
        if key != "params"
    } | {"betas": copy.deepcopy(tuple(group["betas"]))}  # Hydra has a list class of its own


def loadable_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    if missing := [key for key in HYPERPARAMETERS if key not in saved]:
        raise ConfigError(
            f"A saved group has no {missing[0]!r}. Load the state of an AdamW or a DistributedAdam."
        )
    # With no decay, torch's Adam is AdamW.
    decoupled = saved.get("decoupled_weight_decay", True) or not saved["weight_decay"]
    read_group({**saved, "decoupled_weight_decay": decoupled}, device=None)
    return {key: copy.deepcopy(value) for key, value in saved.items() if key not in _NOT_LOADED}


def load_settings(groups: Sequence[dict[str, Any]], settings: Sequence[Mapping[str, Any]]) -> None:
    """A learning rate stays a number or a tensor, and the same tensor if it can: a graph may read it."""
    rates = [group["lr"] for group in groups]
    wanted: dict[int, set[float]] = {}
    for own, loaded in zip(rates, settings, strict=True):
        wanted.setdefault(id(own), set()).add(float(loaded["lr"]))
    for group, own, loaded in zip(groups, rates, settings, strict=True):
        lr: float | torch.Tensor = float(loaded["lr"])
        if isinstance(own, torch.Tensor):
            lr = (own if len(wanted[id(own)]) == 1 else own.clone()).fill_(lr)
        group.update({**loaded, "lr": lr, "betas": tuple(loaded["betas"])})
