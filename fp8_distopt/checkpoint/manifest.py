"""The one file that says what a checkpoint holds and where. `docs/checkpoints.md` describes it."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fp8_distopt.checkpoint.values import dtype_named
from fp8_distopt.errors import CheckpointError, DamagedCheckpointError

FORMAT = 1
MANIFEST = "fp8_distopt.json"
DATA_FILE = re.compile(r"rank-\d+\.[0-9a-f]{16}\.bin")
BLOCK_BYTES = 2**20  # each has a checksum, so that a rank need not read a whole piece to trust a part of it
CRC_DIGITS = 8
MODEL_OBJECTS, EXTRA = "objects", "extra"


def data_file(rank: int, token: str) -> str:
    return f"rank-{rank}.{token}.bin"


def part_key(tensor: str, part: str) -> str:
    return f"{tensor}/{part}"


def own_key(key: str, rank: int) -> str:
    """For a rank's own version of an array, where that differs from the first rank's."""
    return f"{key}@{rank}"


def extra_key(rank: int) -> str:
    return own_key(EXTRA, rank)


class Stretch(NamedTuple):
    """`length` elements of an array from `start` on, at byte `position` of a rank's file."""

    start: int
    length: int
    rank: int
    position: int
    checksums: str


class Array(NamedTuple):
    dtype: str
    length: int
    stretches: list[Stretch]

    def is_complete(self) -> bool:
        ends = [0, *(stretch.start + stretch.length for stretch in self.stretches)]
        return ends == [*(stretch.start for stretch in self.stretches), self.length]


class Record(NamedTuple):
    """A tensor of the model. `group` is None if the optimizer does not hold it."""

    shape: list[int]
    strides: list[int]
    dtype: str
    is_parameter: bool
    aliases: list[str]
    group: int | None
    step: int
    scaling: dict[str, Any] | None
    parts: list[str]


@dataclass(frozen=True)
class Manifest:
    token: str
    file_bytes: list[int]  # by rank
    saved_by: list[int]  # the group's first rank within the job, and the job's size
    groups: Any  # as `values.to_json` writes them
    counters: Any
    tensors: dict[str, Record]
    arrays: dict[str, Array]

    def text(self) -> str:
        content = vars(self) | {"tensors": {name: r._asdict() for name, r in self.tensors.items()}}
        return _dump({"format": FORMAT, "sha256": _digest(content), "content": content})

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST
        try:
            raw = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise _absent(folder) from None
        except OSError as error:
            raise CheckpointError(f"Cannot read '{path}': {error.strerror}.") from error
        try:
            return cls._parse(json.loads(raw), path)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(path, f"is truncated or damaged ({type(error).__name__}: {error})") from error

    @classmethod
    def _parse(cls, document: dict[str, Any], path: Path) -> Manifest:
        if document["format"] > FORMAT:
            raise CheckpointError(
                f"'{path.parent}' has checkpoint format {document['format']}, which is newer than this "
                f"version's {FORMAT}. Upgrade fp8_distopt."
            )
        content = document["content"]
        if document["format"] != FORMAT or document["sha256"] != _digest(content):
            raise damaged(path, "is damaged: its checksum does not match")
        tensors = {name: Record(**record) for name, record in content["tensors"].items()}
        arrays = {
            key: Array(dtype, length, [Stretch(*stretch) for stretch in stretches])
            for key, (dtype, length, stretches) in content["arrays"].items()
        }
        manifest = cls(**content | {"tensors": tensors, "arrays": arrays})
        for dtype in {r.dtype for r in tensors.values()} | {a.dtype for a in arrays.values()}:
            dtype_named(dtype)
        if not DATA_FILE.fullmatch(data_file(0, manifest.token)):
            raise ValueError("it names a file that is no part of a checkpoint")
        if gap := manifest.first_gap():
            raise ValueError(f"it lacks a part of '{gap}'")
        return manifest

    def first_gap(self) -> str | None:
        return next((key for key, array in self.arrays.items() if not array.is_complete()), None)


def damaged(path: Path, problem: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"'{path}' {problem}. Load an earlier checkpoint, or copy this one again.")


def _absent(folder: Path) -> CheckpointError:
    if not folder.is_dir():
        what = "is a file" if folder.exists() else "does not exist"
        return CheckpointError(f"'{folder}' {what}. Name a folder that save_checkpoint() wrote.")
    inside = [path.parent for depth in ("[!.]*", "*/[!.]*") for path in folder.glob(f"{depth}/{MANIFEST}")]
    if inside:
        return CheckpointError(f"'{folder}' is no checkpoint. Name one inside it, such as '{max(inside)}'.")
    return damaged(folder / MANIFEST, "is missing, so this folder is no checkpoint or an incomplete one")


def _dump(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _digest(content: Any) -> str:
    return hashlib.sha256(_dump(content).encode()).hexdigest()
