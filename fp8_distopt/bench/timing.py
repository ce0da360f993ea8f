"""Timing contenders in turns, so that a noisy machine slows them all alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fp8_distopt.runtime import devices

WARM_UP_ROUNDS = 3


@dataclass(frozen=True)
class Contender:
    """`prepare` runs before each turn, and is not timed."""

    name: str
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None


def time_in_turns(
    contenders: Sequence[Contender], device: torch.device, rounds: int
) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for round_number in range(WARM_UP_ROUNDS + rounds):
        for contender in contenders:
            contender.prepare()
            devices.synchronize(device)
            start = time.perf_counter()
            contender.run()
            devices.synchronize(device)
            if round_number >= WARM_UP_ROUNDS:
                seconds[contender.name].append(time.perf_counter() - start)
    return seconds
