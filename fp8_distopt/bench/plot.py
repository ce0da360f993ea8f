"""Bar charts of benchmark reports."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp8_distopt.bench.report import Report


def bar_charts(reports: Sequence[Report], machine: str) -> Figure:
    heights = [0.3 * len(report.rows) + 0.9 for report in reports]
    figure = Figure(figsize=(8, sum(heights) + 0.3), layout="constrained")
    column = figure.subplots(len(reports), squeeze=False, height_ratios=heights)[:, 0]
    for axes, report in zip(column, reports, strict=True):
        _draw(axes, report)
    figure.supxlabel(machine, fontsize="small", color="dimgray", parse_math=False)
    return figure


def _draw(axes: Axes, report: Report) -> None:
    rows = sorted(report.rows, key=lambda row: -row.metric)
    timed = all(row.seconds for row in rows)
    unit = 1e3 if timed else 1e-6
    colours = ["tab:blue" if row.is_ours else "silver" for row in rows]
    axes.barh([row.name for row in rows], [row.metric * unit for row in rows], color=colours)
    for position, row in enumerate(rows):
        low, high = (each * unit for each in (row.quartiles if timed else (row.metric, row.metric)))
        axes.hlines(position, low, high, color="black", linewidth=1)
        axes.annotate(f"  {row.metric * unit:,.0f} ({report.ratio(row):.2f})", (high, position), va="center")
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("median ms, with the interquartile range" if timed else "peak MB")
    axes.set_title(textwrap.fill(report.title, 60), fontsize="medium", loc="left", parse_math=False)
