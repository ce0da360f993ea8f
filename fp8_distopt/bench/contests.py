"""The benchmarks on several ranks: who takes part in each, and what it finds."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from dataclasses import dataclass

from fp8_distopt.bench.contest import Contest
from fp8_distopt.bench.entrants import PEERS
from fp8_distopt.bench.entrants.entrant import Entrant
from fp8_distopt.bench.entrants.ours import ours
from fp8_distopt.bench.link import limited_link
from fp8_distopt.bench.report import Report, Row
from fp8_distopt.bench.seat import Venue
from fp8_distopt.bench.tasks import Gpt, Linears, Task
from fp8_distopt.pretrain.config import TrainConfig

_DDP = PEERS["ddp"].name
_IN_FP32 = "fp8_distopt, FP32"
_COMPACT = "fp8_distopt, FP8, compact"


@dataclass(frozen=True)
class Contests:
    venue: Venue
    peers: Sequence[Entrant]
    rounds: int
    tune: bool
    millions: float | None
    batch: int
    gigabits: float

    def iteration(self) -> Report:
        return self._race("Iteration", self._linears(25), [ours(_IN_FP32)], self.venue)

    def link(self) -> Report:
        entrants = [ours(_COMPACT, "current", precision="compact"), ours(_IN_FP32)]
        with limited_link(self.gigabits) as ends:
            venue = dataclasses.replace(self.venue, ends=ends)
            return self._race(f"Iteration over {self.gigabits:g} Gbit/s", self._linears(25), entrants, venue)

    def demo(self, config: TrainConfig) -> Report:
        config.micro_batch_size(self.venue.ranks)
        name = f"fp8_distopt, FP8, {config.precision}"
        entrants = [
            ours(name, config.recipe, tuned=False, precision=config.precision),
            ours(_IN_FP32, tuned=False),
        ]
        return self._race("Iteration", Gpt(config, self.venue.ranks), entrants, self.venue)

    def memory(self) -> Report:
        entrants = [
            ours(f"{_COMPACT}, shard_grads", "current", precision="compact", shard_grads=True),
            ours(_IN_FP32),
        ]
        contest = Contest(self._linears(100), self.tune)
        rows = contest.weigh([(entrant, self.venue) for entrant in (*entrants, *self.peers)])
        title = f"Peak memory above the idle process: {contest.task}, {self.venue.ranks} rank(s)"
        return Report(title, rows, _baseline(rows), absent=contest.absent)

    def overlap(self) -> Report:
        """What the limit adds to an iteration without overlap, and how much of it the overlap takes back."""
        contest, kinds = Contest(self._linears(25), tune=False), {"FP8, compact": "current", "FP32": None}
        with limited_link(self.gigabits) as ends:
            limited, entries = dataclasses.replace(self.venue, ends=ends), []
            ways = {"overlap": limited, "no overlap": limited, "no overlap, no limit": self.venue}
            for kind, recipe in kinds.items():
                for way, venue in ways.items():
                    on, precision = way == "overlap", "compact" if recipe else "full"
                    options = {"precision": precision, "overlap_grad_sync": on, "overlap_param_sync": on}
                    entries.append((ours(f"{kind}, {way}", recipe, False, **options), venue))
            rows = contest.time(entries, self.rounds)
        title = f"Overlap at {self.gigabits:g} Gbit/s: {contest.task}, 2 ranks, {self.rounds} rounds"
        report = Report(title, [dataclasses.replace(row, settings="") for row in rows], rows[0].name)
        for kind in kinds:
            on_time, off_time, free_time = (report[f"{kind}, {way}"].median for way in ways)
            report.findings.append(f"{kind}: {describe_hiding(on_time, off_time, free_time)}")
        return report

    def _linears(self, default_millions: float) -> Linears:
        return Linears.of_size(self.millions or default_millions, self.batch)

    def _race(self, title: str, task: Task, entrants: Sequence[Entrant], venue: Venue) -> Report:
        contest = Contest(task, self.tune)
        rows = contest.time([(entrant, venue) for entrant in (*entrants, *self.peers)], self.rounds)
        title = f"{title}: {task}, {venue.ranks} rank(s) of {venue.threads} thread(s), {self.rounds} rounds"
        rounding = {peer.name for peer in self.peers if peer.rounds_values}
        return Report(title, rows, _baseline(rows), compare_first(rows, rounding), contest.absent)


def compare_first(rows: Sequence[Row], rounding: Container[str]) -> list[str]:
    """With the fastest peer, with the fastest that is not among the `rounding`, and with DDP."""
    peers = sorted((row for row in rows if not row.is_ours), key=lambda row: row.median)
    choices = {
        ", the fastest peer": peers,
        ", the fastest at full precision": [row for row in peers if row.name not in rounding],
        "": [row for row in peers if row.name == _DDP],
    }
    findings: dict[str, str] = {}
    for role, found in choices.items():
        for peer in found[:1]:
            speed = f"{rows[0].name} is {peer.median / rows[0].median:.2f} times as fast"
            findings.setdefault(peer.name, f"{speed} as {peer.name}{role}")
    return list(findings.values())


def describe_hiding(with_overlap: float, without: float, unlimited: float) -> str:
    if without <= unlimited:
        return "the limit adds no time that could be hidden"
    added, hidden = without - unlimited, without - with_overlap
    return f"the overlap hides {hidden / added:.0%} of the {added * 1e3:.0f} ms that the limit adds"


def _baseline(rows: Sequence[Row]) -> str:
    return _DDP if any(row.name == _DDP for row in rows) else rows[0].name
