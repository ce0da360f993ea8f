"""Recommends settings for a model, a rank count and a link, by the estimated time of a step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from fp8_distopt.errors import ConfigError
from fp8_distopt.plan.buffers import Allocation, rank_report
from fp8_distopt.plan.hardware import Hardware
from fp8_distopt.plan.step_time import step_time
from fp8_distopt.precision import PRESETS
from fp8_distopt.pretrain.config import TrainConfig

MARGIN = 0.03  # a less exact or less simple choice must be faster by more than this

_PRECISIONS: list[dict[str, Any]] = [  # from the most exact
    *({"precision": name} for name in PRESETS),
    {"precision": "compact", "wire": "int4"},
]
_LOSSLESS: list[dict[str, Any]] = [  # from the simplest
    {},
    {"shard_grads": True},
    {"gather_changes": True},
    {"shard_grads": True, "gather_changes": True},
    {"shard_params": True},
]
_CHOSEN_KEYS = "precision", "wire", "shard_grads", "shard_params", "gather_changes"
# Never chosen, but the others may be valid only with them.
_KEEP_KEYS = "keep_for_backward", "keep_until_step"


class Choice(NamedTuple):
    config: TrainConfig
    seconds: float
    held: int

    def __str__(self) -> str:
        values = ((key, getattr(self.config, key)) for key in (*_CHOSEN_KEYS, *_KEEP_KEYS))
        return " ".join(
            f"{key}={str(value).lower()}" for key, value in values if value not in (False, "auto")
        )


def best_by_precision(
    allocate: Callable[[TrainConfig], Allocation],
    config: TrainConfig,
    given: Collection[str],
    hardware: Hardware,
) -> list[Choice]:
    """Return each precision with its best lossless options. The `given` keys keep their values in `config`.

    If no options fit the memory, they are those that hold the least.
    """

    def estimate(variant: TrainConfig) -> Choice:
        allocation, micro_batches = allocate(variant), config.micro_batches
        held = rank_report([allocation], micro_batches)["held_total"]
        return Choice(variant, step_time(allocation, hardware, micro_batches).total, held)

    best = []
    for precision in dict.fromkeys(_variants(config, _PRECISIONS, given)):
        choices = [estimate(each) for each in dict.fromkeys(_variants(precision, _LOSSLESS, given))]
        best.append(pick(choices, hardware) or min(choices, key=lambda each: each.held))
    return best


def pick(choices: Sequence[Choice], hardware: Hardware) -> Choice | None:
    """Return the first choice that fits the memory, and is within the margin of the fastest that does."""
    fitting = [each for each in choices if each.held <= hardware.max_held]
    limit = (1 + MARGIN) * min((each.seconds for each in fitting), default=0)
    return next((each for each in fitting if each.seconds <= limit), None)


def _variants(
    config: TrainConfig, changes: Sequence[dict[str, Any]], given: Collection[str]
) -> Iterator[TrainConfig]:
    for change in changes:
        with suppress(ConfigError):  # it does not go with a given key
            yield replace(config, **{key: value for key, value in change.items() if key not in given})
