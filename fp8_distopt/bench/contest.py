"""Contenders on several ranks: each is tuned and checked, and then all are timed in turns."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from tqdm import tqdm

from fp8_distopt.bench.entrants.entrant import Entrant, Settings, describe
from fp8_distopt.bench.oracle import STEPS, DifferentWorkError, Oracle
from fp8_distopt.bench.report import Row
from fp8_distopt.bench.seat import Turn, Venue
from fp8_distopt.bench.tasks import Task
from fp8_distopt.bench.team import Team, TeamError
from fp8_distopt.errors import DistOptError
from fp8_distopt.runtime import devices

Item = TypeVar("Item")
Number = TypeVar("Number", int, float)

_TUNING_ROUNDS = 3
_SECONDS_PER_TURN = 0.3
_MOST_ITERATIONS_PER_TURN = 20


@dataclass
class Contest:
    """Without `tune`, each entrant takes the first of its settings."""

    task: Task
    tune: bool = True
    absent: dict[str, str] = field(default_factory=dict)

    def time(self, entries: Sequence[tuple[Entrant, Venue]], rounds: int) -> list[Row]:
        oracle = self._oracle(entries[0][1])
        seated: list[tuple[Entrant, Team, Row, int]] = []
        with ExitStack() as stack:
            for entrant, venue in _progress("Preparing", self._able(entries)):
                with self._excused(entrant):
                    row = Row(entrant.name, is_ours=entrant.is_ours)
                    settings = self._fastest(entrant, venue, oracle, row)
                    team = stack.enter_context(closing(Team(venue)))
                    row.loss_error, row.settings = (
                        self._start(team, 0, entrant, settings, oracle),
                        describe(settings),
                    )
                    seated.append((entrant, team, row, _iterations_per_turn(team, 0)))
            for _ in _progress("Timing", range(rounds)):
                for entrant, team, row, iterations in seated:
                    if entrant.name not in self.absent:
                        with self._excused(entrant):
                            turns: list[Turn] = team.call("turn", 0, iterations)
                            row.seconds.append(max(turn.seconds for turn in turns))
                            row.sent_bytes = _largest(turn.sent_bytes for turn in turns)
                            row.peak_bytes = _largest(team.call("peak_bytes"))
        return [row for _, _, row, _ in seated if row.name not in self.absent]

    def weigh(self, entries: Sequence[tuple[Entrant, Venue]]) -> list[Row]:
        """Peak memory through construction and the first steps, in fresh processes for each setting."""
        oracle, rows = self._oracle(entries[0][1]), []
        for entrant, venue in _progress("Weighing", self._able(entries)):
            with self._excused(entrant):
                if entrant.compiles:  # only the first run on a machine holds a compiler's memory
                    self._weigh(entrant, venue, entrant.lean[0], oracle)
                tries = [self._weigh(entrant, venue, each, oracle) for each in self._some(entrant.lean)]
                rows.append(min(tries, key=lambda row: row.figure))
                rows[-1].tried = {row.settings: row.figure for row in tries}
        return rows

    def _weigh(self, entrant: Entrant, venue: Venue, settings: Settings, oracle: Oracle) -> Row:
        with closing(Team(venue)) as team:
            error = self._start(team, 0, entrant, settings, oracle)
            if (peak := _largest(team.call("peak_bytes"))) is None:
                raise DistOptError("the peak memory of a process is read from Linux's /proc, which is absent")
        return Row(entrant.name, [], entrant.is_ours, peak, loss_error=error, settings=describe(settings))

    def _fastest(self, entrant: Entrant, venue: Venue, oracle: Oracle, row: Row) -> Settings:
        """Times its settings in turns too. One that fails takes the ranks along, so the rest start again."""
        candidates = dict(enumerate(self._some(entrant.fast)))
        if len(candidates) == 1:
            return candidates[0]
        while candidates:
            with closing(Team(venue)) as team:
                try:
                    for slot, settings in list(candidates.items()):
                        try:
                            self._start(team, slot, entrant, settings, oracle)
                        except DifferentWorkError as error:
                            row.tried[describe(candidates.pop(slot))] = str(error)
                    seconds: dict[int, list[float]] = {slot: [] for slot in candidates}
                    iterations = 0
                    for slot in list(candidates) * _TUNING_ROUNDS:
                        iterations = iterations or _iterations_per_turn(team, slot)
                        seconds[slot].append(
                            max(turn.seconds for turn in team.call("turn", slot, iterations))
                        )
                except TeamError as error:
                    row.tried[describe(candidates.pop(slot))] = str(error)
                    continue
            if medians := {slot: statistics.median(times) for slot, times in seconds.items()}:
                row.tried |= {describe(candidates[slot]): median for slot, median in medians.items()}
                return candidates[min(medians, key=medians.__getitem__)]
        raise TeamError(next(iter(row.tried.values())))

    def _start(self, team: Team, slot: int, entrant: Entrant, settings: Settings, oracle: Oracle) -> float:
        team.call("build", slot, entrant, self.task, settings)
        return oracle.check(team.call("train", slot, STEPS), entrant.rounds_values)

    def _oracle(self, venue: Venue) -> Oracle:
        oracle = Oracle(self.task, venue.ranks, venue.device)
        devices.free_bytes(venue.device)  # gives a GPU's cached memory back, for the ranks
        return oracle

    def _some(self, settings: Sequence[Settings]) -> Sequence[Settings]:
        return settings if self.tune else settings[:1]

    def _able(self, entries: Sequence[tuple[Entrant, Venue]]) -> list[tuple[Entrant, Venue]]:
        for entrant, venue in entries:
            if obstacle := entrant.obstacle(venue.device):
                self.absent[entrant.name] = obstacle
        return [entry for entry in entries if entry[0].name not in self.absent]

    @contextmanager
    def _excused(self, entrant: Entrant) -> Iterator[None]:
        """A peer's failure goes into the report. Ours ends the benchmark."""
        try:
            yield
        except (TeamError, DifferentWorkError) as error:
            if entrant.is_ours:
                raise DistOptError(f"{entrant.name} failed: {error}") from None
            self.absent[entrant.name] = str(error)


def _iterations_per_turn(team: Team, slot: int) -> int:
    seconds = max(turn.seconds for turn in team.call("turn", slot, 1))
    return min(math.ceil(_SECONDS_PER_TURN / seconds), _MOST_ITERATIONS_PER_TURN)


def _largest(values: Iterable[Number | None]) -> Number | None:
    return max((value for value in values if value is not None), default=None)


def _progress(title: str, items: Sequence[Item]) -> Iterable[Item]:
    return tqdm(items, title, leave=False, disable=None)
