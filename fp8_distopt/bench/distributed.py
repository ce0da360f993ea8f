"""The benchmarks on several ranks: `iteration`, `link`, `nodes`, `demo`, `memory` and `overlap`."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from fp8_distopt.bench.baselines.pytorch import DDP
from fp8_distopt.bench.candidate import Candidate, ours, ours_with_shard_params
from fp8_distopt.bench.harness import Harness
from fp8_distopt.bench.network import limited_link
from fp8_distopt.bench.report import Report, Row
from fp8_distopt.bench.tasks import Gpt, Linears, Task
from fp8_distopt.bench.workers import PoolConfig
from fp8_distopt.precision import resolve_precision
from fp8_distopt.pretrain.config import TrainConfig

_FP32 = "fp8_distopt, FP32"
_COMPACT = "fp8_distopt, FP8, compact"


@dataclass(frozen=True)
class DistributedBenchmarks:
    """The command's options, with one method per benchmark."""

    pool: PoolConfig
    baselines: Sequence[Candidate]
    rounds: int
    tune: bool
    millions: float | None
    batch: int
    gigabits: float
    shard_params: bool = False  # it is then our only candidate in `iteration`, `link` and `memory`

    def iteration(self) -> Report:
        return self._compare("Iteration", self._linears(25), self._ours(ours(_FP32)), self.pool)

    def link(self) -> Report:
        title = f"Iteration over {self.gigabits:g} Gbit/s"
        four_bits = resolve_precision("compact", wire="int4")
        least = ours(f"{_COMPACT}, int4, changes", "current", precision=four_bits, gather_changes=True)
        candidates = self._ours(least, ours(_COMPACT, "current", precision="compact"), ours(_FP32))
        task = self._linears(25)
        with limited_link(self.gigabits) as ends:
            report = self._compare(title, task, candidates, replace(self.pool, namespaces=ends))
        if any(row.name == least.name for row in report.rows):
            report.findings.append(
                f"The learning rate is {task.lr:.1g}. A higher one changes more codes, so changes send more"
            )
        return report

    def demo(self, config: TrainConfig) -> Report:
        config.micro_batch_size(self.pool.ranks)  # raises if the batch does not divide among the ranks
        name = f"fp8_distopt, FP8, {config.precision}"
        fp8 = ours(name, config.recipe, tuned=False, precision=config.precision)
        task = Gpt(config, self.pool.ranks)
        return self._compare("Iteration", task, [fp8, ours(_FP32, tuned=False)], self.pool)

    def memory(self) -> Report:
        compact = ours(f"{_COMPACT}, shard_grads", "current", precision="compact", shard_grads=True)
        task, candidates = self._linears(100), (*self._ours(compact, ours(_FP32)), *self.baselines)
        harness = Harness(task, [(each, self.pool) for each in candidates], self.tune)
        rows = harness.measure_memory()
        title = f"Peak memory above the idle process: {task}, {self.pool.ranks} rank(s)"
        return Report(title, rows, _ratio_baseline(rows), absent=harness.skipped)

    def overlap(self) -> Report:
        """Measure the time that a rate limit adds to an iteration, and how much of it overlap hides."""
        task, recipes = self._linears(25), {"FP8, compact": "current", "FP32": None}
        with limited_link(self.gigabits) as ends:
            limited, runs = replace(self.pool, namespaces=ends), []
            modes = {"overlap": limited, "no overlap": limited, "no overlap, no limit": self.pool}
            for label, recipe in recipes.items():
                for mode, pool in modes.items():
                    on, precision = mode == "overlap", "compact" if recipe else "full"
                    options = {"precision": precision, "overlap_grad_sync": on, "overlap_param_sync": on}
                    runs.append((ours(f"{label}, {mode}", recipe, False, **options), pool))
            rows = Harness(task, runs, tune=False).measure_time(self.rounds)
        title = f"Overlap at {self.gigabits:g} Gbit/s: {task}, 2 ranks, {self.rounds} rounds"
        report = Report(title, [replace(row, settings="") for row in rows], rows[0].name)
        for label in recipes:
            medians = (report[f"{label}, {mode}"].median for mode in modes)
            report.findings.append(f"{label}: {describe_overlap(*medians)}")
        return report

    def nodes(self) -> Report:
        """Compare collectives in two levels with flat ones, on two nodes of two ranks."""
        task, recipes = self._linears(25), {"FP8, compact": "current", "FP32": None}
        with limited_link(self.gigabits) as (first, second):
            threads = max(1, self.pool.threads * self.pool.ranks // 4)
            pool = replace(self.pool, ranks=4, threads=threads, namespaces=(first, first, second, second))
            runs = []
            for label, recipe in recipes.items():
                for mode, node_size in (("flat", 1), ("two levels", 2)):
                    options = {"precision": "compact" if recipe else "full", "node_size": node_size}
                    runs.append((ours(f"{label}, {mode}", recipe, False, **options), pool))
            rows = Harness(task, runs, tune=False).measure_time(self.rounds)
        title = f"Two nodes of 2 ranks at {self.gigabits:g} Gbit/s: {task}, {self.rounds} rounds"
        report = Report(title, [replace(row, settings="") for row in rows], rows[0].name)
        for label, flat, two in zip(recipes, rows[::2], rows[1::2], strict=True):
            share = (two.gradient_link_bytes or 0) / (flat.gradient_link_bytes or 1)
            report.findings.append(
                f"{label}: two levels put {share:.3f} of the gradient bytes on the link, "
                f"and are {flat.median / two.median:.2f} times as fast"
            )
        return report

    def _ours(self, *usual: Candidate) -> Sequence[Candidate]:
        return [ours_with_shard_params(f"{_COMPACT}, shard_params")] if self.shard_params else usual

    def _linears(self, default_millions: float) -> Linears:
        return Linears.of_size(self.millions or default_millions, self.batch)

    def _compare(self, title: str, task: Task, candidates: Sequence[Candidate], pool: PoolConfig) -> Report:
        harness = Harness(task, [(each, pool) for each in (*candidates, *self.baselines)], self.tune)
        rows = harness.measure_time(self.rounds)
        title = f"{title}: {task}, {pool.ranks} rank(s) of {pool.threads} thread(s), {self.rounds} rounds"
        low_precision = {baseline.name for baseline in self.baselines if baseline.low_precision}
        return Report(title, rows, _ratio_baseline(rows), speedups(rows, low_precision), harness.skipped)


def speedups(rows: Sequence[Row], low_precision: Container[str]) -> list[str]:
    """Compare the first row with the fastest baseline, the fastest one at full precision, and DDP."""
    baselines = sorted((row for row in rows if not row.is_ours), key=lambda row: row.median)
    roles = {
        ", the fastest baseline": baselines,
        ", the fastest at full precision": [row for row in baselines if row.name not in low_precision],
        "": [row for row in baselines if row.name == DDP.name],
    }
    sentences: dict[str, str] = {}
    for role, matches in roles.items():
        for baseline in matches[:1]:
            speed = f"{rows[0].name} is {baseline.median / rows[0].median:.2f} times as fast"
            sentences.setdefault(baseline.name, f"{speed} as {baseline.name}{role}")
    return list(sentences.values())


def describe_overlap(with_overlap: float, without: float, unlimited: float) -> str:
    if without <= unlimited:
        return "the rate limit adds no time, so overlap has nothing to hide"
    added, hidden = without - unlimited, without - with_overlap
    return f"overlap hides {hidden / added:.0%} of the {added * 1e3:.0f} ms that the rate limit adds"


def _ratio_baseline(rows: Sequence[Row]) -> str:
    return DDP.name if any(row.name == DDP.name for row in rows) else rows[0].name
