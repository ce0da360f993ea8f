"""The files of a run."""

import itertools
import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fp8_distopt.errors import ConfigError

SETTINGS_FILE = "settings.json"
METRICS_FILE = "metrics.jsonl"
PLOT_FILE = "loss.png"
SAMPLE_FILE = "sample.txt"
SUMMARY_FILE = "summary.json"
_RESULT_FILES = (SETTINGS_FILE, METRICS_FILE, PLOT_FILE, SAMPLE_FILE, SUMMARY_FILE)


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError:
        raise ConfigError(f"--out {str(folder)!r} is a file; name a folder") from None
    except OSError as error:
        raise ConfigError(f"cannot write to --out {str(folder)!r}: {error.strerror}") from None


def set_aside_earlier_run(folder: Path, names: Sequence[str] = _RESULT_FILES) -> Path | None:
    """Move an earlier run's results to the first free `earlier-N` in the folder, and return that."""
    results = [folder / name for name in names if (folder / name).exists()]
    if not results:
        return None
    candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
    archive = next(candidate for candidate in candidates if not candidate.exists())
    archive.mkdir()
    for result in results:
        result.rename(archive / result.name)
    return archive


def strict_json(record: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so those become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }
    return json.dumps(finite, indent=indent, allow_nan=False) + "\n"
