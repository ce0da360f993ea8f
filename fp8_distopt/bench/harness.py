"""Tunes, validates and measures candidates on several ranks.

Each candidate runs in its own worker pool. Its settings are tried first, and the best are kept. Its first
steps must match the reference, or it is skipped. The candidates are then timed in interleaved rounds.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from tqdm import tqdm

from fp8_distopt.bench.candidate import Candidate, Settings
from fp8_distopt.bench.report import Row
from fp8_distopt.bench.tasks import STEPS, MismatchError, Reference, Task
from fp8_distopt.bench.workers import PoolConfig, WorkerError, WorkerPool
from fp8_distopt.errors import DistOptError
from fp8_distopt.runtime import devices

_TUNING_ROUNDS = 3
_SECONDS_PER_SAMPLE = 0.3
_MAX_ITERATIONS_PER_SAMPLE = 20


class Harness:
    """Measures candidates on one task. Without `tune`, each uses the first of its settings."""

    def __init__(self, task: Task, runs: Sequence[tuple[Candidate, PoolConfig]], tune: bool = True) -> None:
        _, config = runs[0]
        self._task, self._tune, self._reference = task, tune, Reference(task, config.ranks, config.device)
        devices.free_bytes(config.device)  # empties the GPU's allocator cache for the workers
        self.skipped = {each.name: why for each, pool in runs if (why := each.skip_reason(pool.device))}
        self._runs = [(each, pool) for each, pool in runs if each.name not in self.skipped]

    def measure_time(self, rounds: int) -> list[Row]:
        started: list[tuple[Candidate, WorkerPool, Row, int]] = []
        with ExitStack() as stack:
            for candidate, config in tqdm(self._runs, "Preparing", leave=False, disable=None):
                with self._skip_on_failure(candidate):
                    row = Row(candidate.name, is_ours=candidate.is_ours)
                    settings = self._fastest_settings(candidate, config, row)
                    pool = stack.enter_context(closing(WorkerPool(config)))
                    row.loss_error = self._build_and_check(pool, 0, candidate, settings)
                    row.settings = _describe(settings)
                    if config.namespaces:
                        row.gradient_link_bytes = _max_over_ranks(pool.call("gradient_link_bytes", 0))
                    started.append((candidate, pool, row, _iterations_per_sample(pool, 0)))
            for _ in tqdm(range(rounds), "Timing", leave=False, disable=None):
                for candidate, pool, row, iterations in started:
                    if candidate.name not in self.skipped:
                        with self._skip_on_failure(candidate):
                            seconds, row.sent_bytes = _sample(pool, 0, iterations)
                            row.seconds.append(seconds)
                            row.peak_bytes = _max_over_ranks(pool.call("peak_bytes"))
        return [row for _, _, row, _ in started if row.name not in self.skipped]

    def measure_memory(self) -> list[Row]:
        """Measure peak memory over construction and the first steps, in a new pool for each setting."""
        rows = []
        for candidate, config in tqdm(self._runs, "Measuring", leave=False, disable=None):
            with self._skip_on_failure(candidate):
                choices = candidate.memory_settings if self._tune else candidate.memory_settings[:1]
                if candidate.compiles:  # fill the compiler's cache, so that its memory is not counted
                    self._peak_memory(candidate, config, choices[0])
                trials = [self._peak_memory(candidate, config, settings) for settings in choices]
                rows.append(min(trials, key=lambda row: row.metric))
                rows[-1].tried = {row.settings: row.metric for row in trials}
        return rows

    def _peak_memory(self, candidate: Candidate, config: PoolConfig, settings: Settings) -> Row:
        with closing(WorkerPool(config)) as pool:
            error = self._build_and_check(pool, 0, candidate, settings)
            if (peak := _max_over_ranks(pool.call("peak_bytes"))) is None:
                raise DistOptError("cannot measure peak memory without /proc. Run this benchmark on Linux.")
        return Row(
            candidate.name, [], candidate.is_ours, peak, loss_error=error, settings=_describe(settings)
        )

    def _fastest_settings(self, candidate: Candidate, config: PoolConfig, row: Row) -> Settings:
        """Time all settings in one pool, each in its own slot. After a crash, restart with the others."""
        choices = dict(enumerate(candidate.speed_settings))
        if not self._tune or len(choices) == 1:
            return choices[0]
        while choices:
            with closing(WorkerPool(config)) as pool:
                try:
                    for slot, settings in list(choices.items()):
                        try:
                            self._build_and_check(pool, slot, candidate, settings)
                        except MismatchError as error:
                            row.tried[_describe(choices.pop(slot))] = str(error)
                    seconds: dict[int, list[float]] = {slot: [] for slot in choices}
                    iterations = 0
                    for slot in list(choices) * _TUNING_ROUNDS:
                        iterations = iterations or _iterations_per_sample(pool, slot)
                        seconds[slot].append(_sample(pool, slot, iterations)[0])
                except WorkerError as error:
                    row.tried[_describe(choices.pop(slot))] = str(error)
                    continue
            if medians := {slot: statistics.median(times) for slot, times in seconds.items()}:
                row.tried |= {_describe(choices[slot]): median for slot, median in medians.items()}
                return choices[min(medians, key=medians.__getitem__)]
        raise WorkerError(next(iter(row.tried.values())))

    def _build_and_check(
        self, pool: WorkerPool, slot: int, candidate: Candidate, settings: Settings
    ) -> float:
        pool.call("build", slot, candidate, self._task, settings)
        return self._reference.check(pool.call("train", slot, STEPS), candidate.low_precision)

    @contextmanager
    def _skip_on_failure(self, candidate: Candidate) -> Iterator[None]:
        """Record a baseline's failure for the report. A failure of this package ends the benchmark."""
        try:
            yield
        except (WorkerError, MismatchError) as error:
            if candidate.is_ours:
                raise DistOptError(f"{candidate.name} failed: {error}") from None
            self.skipped[candidate.name] = str(error)


def _sample(pool: WorkerPool, slot: int, iterations: int) -> tuple[float, float | None]:
    """Return the seconds and the bytes sent per iteration, each as the maximum over ranks."""
    seconds, sent_bytes = zip(*pool.call("sample", slot, iterations), strict=True)
    return max(seconds), _max_over_ranks(sent_bytes)


def _iterations_per_sample(pool: WorkerPool, slot: int) -> int:
    seconds, _ = _sample(pool, slot, 1)
    return min(math.ceil(_SECONDS_PER_SAMPLE / seconds), _MAX_ITERATIONS_PER_SAMPLE)


def _max_over_ranks(values: Iterable[Any]) -> Any:
    return max((value for value in values if value is not None), default=None)


def _describe(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items()) or "defaults"
