"""Interleaved timing in one process, so that a drift in the machine's speed affects all cases equally."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fp8_distopt.bench.report import Row
from fp8_distopt.runtime import devices

WARM_UP_ROUNDS = 3


class Case(NamedTuple):
    """A function to time. `setup` runs before each call and is not timed."""

    name: str
    run: Callable[[], object]
    setup: Callable[[], object] = lambda: None
    is_ours: bool = False


def time_interleaved(cases: Sequence[Case], device: torch.device, rounds: int) -> list[Row]:
    """Time each case once per round, between two device synchronizations. Return a row per case."""
    rows = [Row(case.name, is_ours=case.is_ours) for case in cases]
    for round_number in range(WARM_UP_ROUNDS + rounds):
        for case, row in zip(cases, rows, strict=True):
            case.setup()
            devices.synchronize(device)
            start = time.perf_counter()
            case.run()
            devices.synchronize(device)
            if round_number >= WARM_UP_ROUNDS:
                row.seconds.append(time.perf_counter() - start)
    return rows
