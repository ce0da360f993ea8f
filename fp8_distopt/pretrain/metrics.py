"""metrics.jsonl, which holds each step once however often the run is resumed."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fp8_distopt.pretrain import output

Row = dict[str, Any]


@dataclass(frozen=True)
class StepMetrics:
    """A row of metrics.jsonl."""

    step: int
    loss: float
    lr: float
    grad_norm: float
    skipped: bool
    tokens_per_second: float
    val_loss: float | None = None


def append_row(folder: Path, metrics: StepMetrics) -> Row:
    row = {key: value for key, value in asdict(metrics).items() if value is not None}
    output.append(folder / output.METRICS_FILE, output.strict_json(row).encode())
    return row


def make_durable(folder: Path) -> None:
    """Before a checkpoint, whose steps will not be run again."""
    output.append(folder / output.METRICS_FILE, b"", durably=True)


def rewind(folder: Path, step: int) -> list[Row]:
    """Keeps and returns the rows up to `step`. Later and torn lines move to a file of their own."""
    path = folder / output.METRICS_FILE
    lines = path.read_bytes().splitlines() if path.exists() else []
    rows, kept, undone = [], [], []
    for line in lines:
        row = _parse(line)
        if row is not None and row["step"] <= step:
            rows.append(row)
            kept.append(line + b"\n")
        else:
            undone.append(line + b"\n")
    if undone:
        output.append(folder / output.UNDONE_METRICS_FILE, b"".join(undone), durably=True)
    output.write_whole(path, b"".join(kept))
    return rows


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
