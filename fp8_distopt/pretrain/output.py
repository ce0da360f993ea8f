"""The files of a run."""

import itertools
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fp8_distopt.errors import ConfigError, DistOptError

SETTINGS_FILE = "settings.json"
METRICS_FILE = "metrics.jsonl"
UNDONE_METRICS_FILE = "metrics-undone.jsonl"
PLOT_FILE = "loss.png"
SAMPLE_FILE = "sample.txt"
SUMMARY_FILE = "summary.json"
CHECKPOINTS_FOLDER = "checkpoints"
MEGATRON_RUN_FILE = "run.json"  # in each checkpoint of a run with --config
# These are moved in order. After a kill halfway, the next start must see that there is more to move.
REWRITTEN_FILES = (PLOT_FILE, SAMPLE_FILE, SUMMARY_FILE, SETTINGS_FILE)
_WHOLE_RUN = (CHECKPOINTS_FOLDER, METRICS_FILE, UNDONE_METRICS_FILE, *REWRITTEN_FILES)


class OutputError(DistOptError):
    """A result could not be written."""


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileExistsError:
        raise ConfigError(f"--out {str(folder)!r} is a file; name a folder") from None
    except OSError as error:
        raise ConfigError(f"cannot write to --out {str(folder)!r}: {error.strerror}") from None


def archive_earlier_run(folder: Path, names: Sequence[str] = _WHOLE_RUN) -> Path | None:
    """Move an earlier run's results to the first free `earlier-N` in the folder, and return that."""
    results = [folder / name for name in names if _holds_something(folder / name)]
    if not results:
        return None
    candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
    archive = next(candidate for candidate in candidates if not candidate.exists())
    archive.mkdir()
    for result in results:
        result.rename(archive / result.name)
    return archive


def _holds_something(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def write_whole(path: Path, contents: bytes) -> None:
    """A kill or a full disk leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    with _explained(path):
        try:
            with open(partial, "wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def append(path: Path, contents: bytes, durably: bool = False) -> None:
    with _explained(path), open(path, "ab") as file:
        file.write(contents)
        if durably:
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {str(path)!r}: {error.strerror}; mend that, and run the same command again"
        ) from None


def strict_json(record: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so those become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }
    return json.dumps(finite, indent=indent, allow_nan=False) + "\n"
