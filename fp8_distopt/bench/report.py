"""A benchmark's results, as a text table and as JSON. The field names are the keys in the JSON file."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Row:
    """The measurements of one case. Byte counts are the maximum over ranks, or None if not measured."""

    name: str
    seconds: list[float] = field(default_factory=list)
    is_ours: bool = False
    peak_bytes: int | None = None
    sent_bytes: float | None = None  # per iteration
    bandwidth_share: float | None = None
    loss_error: float | None = None  # see `Reference.check`
    settings: str = ""
    tried: dict[str, float | str] = field(default_factory=dict)  # each setting's metric, or its error
    gradient_link_bytes: int | None = None  # in each direction of a limited link, per iteration

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.seconds) < 2:
            return self.median, self.median
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return low, high

    @property
    def metric(self) -> float:
        """The value that rows are compared by: the median time, or the peak memory if nothing was timed."""
        return self.median if self.seconds else self.peak_bytes or 0


@dataclass
class Report:
    title: str
    rows: list[Row]
    baseline: str  # the row that ratios refer to
    findings: list[str] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)  # the reason why each skipped baseline has no row

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def ratio(self, row: Row) -> float:
        return row.metric / self[self.baseline].metric

    def as_json(self) -> dict[str, Any]:
        record = dataclasses.asdict(self)
        for fields, row in zip(record["rows"], self.rows, strict=True):
            fields |= {"median_seconds": row.median if row.seconds else None, "ratio": self.ratio(row)}
        return record

    def __str__(self) -> str:
        def timed(cell: Callable[[Row], str]) -> list[str]:
            return [cell(row) if row.seconds else "" for row in self.rows]

        def measured(name: str, form: str, unit: float = 1) -> list[str]:
            values = (getattr(row, name) for row in self.rows)
            return ["" if value is None else format(value / unit, form) for value in values]

        columns = {
            "median ms": timed(lambda row: f"{row.median * 1e3:.2f}"),
            "quartiles": timed(lambda row: "-".join(f"{each * 1e3:.1f}" for each in row.quartiles)),
            "min": timed(lambda row: f"{min(row.seconds) * 1e3:.1f}"),
            "max": timed(lambda row: f"{max(row.seconds) * 1e3:.1f}"),
            "ratio": [f"{self.ratio(row):.2f}" for row in self.rows],
            "peak MB": measured("peak_bytes", ",.0f", 1e6),
            "sent MB": measured("sent_bytes", ",.1f", 1e6),
            "gradient MB on link": measured("gradient_link_bytes", ",.1f", 1e6),
            "of bandwidth": measured("bandwidth_share", ".0%"),
            "loss error": measured("loss_error", ".2%"),
        }
        names = ["", *(row.name for row in self.rows)]
        lines = [name.ljust(max(map(len, names))) for name in names]
        for heading, cells in columns.items():
            if any(cells):
                width = max(map(len, [heading, *cells])) + 2
                lines = [a + b.rjust(width) for a, b in zip(lines, [heading, *cells], strict=True)]
        settings = {row.name: row.settings + _best_of(row) for row in self.rows if row.settings}
        notes = [*_section("Settings", settings), *_section("Skipped", self.absent)]
        return "\n".join([self.title, *lines, *self.findings, *notes])


def _best_of(row: Row) -> str:
    ran = sum(not isinstance(result, str) for result in row.tried.values())
    return f" (best of {ran})" if ran > 1 else ""


def _section(heading: str, texts: Mapping[str, str]) -> list[str]:
    return [f"{heading}:", *(f"  {name}: {text}" for name, text in texts.items())] if texts else []
