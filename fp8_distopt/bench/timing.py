"""Timing contenders in turns, so that a noisy machine slows them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fp8_distopt import devices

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


def format_times(seconds: dict[str, list[float]], baseline: str) -> str:
    width = max(map(len, seconds)) + 2
    lines = [f"{'':<{width}}{'median ms':>10}{'min':>9}{'max':>9}{'ratio':>8}"]
    for name, times in seconds.items():
        median = statistics.median(times)
        ratio = median / statistics.median(seconds[baseline])
        spread = f"{min(times) * 1e3:>9.2f}{max(times) * 1e3:>9.2f}"
        lines.append(f"{name:<{width}}{median * 1e3:>10.2f}{spread}{ratio:>8.2f}")
    return "\n".join(lines)
