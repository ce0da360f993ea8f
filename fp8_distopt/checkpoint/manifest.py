"""The manifest: a JSON index of a checkpoint's tensors and data files. See `docs/checkpoints.md`."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fp8_distopt.checkpoint.values import from_json, parse_dtype, to_json
from fp8_distopt.errors import CheckpointError, DamagedCheckpointError

FORMAT = 1
MANIFEST = "fp8_distopt.json"
DATA_FILE = re.compile(r"rank-\d+\.[0-9a-f]{16}\.bin")
BLOCK_BYTES = 2**20  # one checksum per block, so that a rank can verify a partial read
CRC_DIGITS = 8
MODEL_OBJECTS, EXTRA = "objects", "extra"


def data_file(rank: int, token: str) -> str:
    return f"rank-{rank}.{token}.bin"


def part_key(tensor: str, part: str) -> str:
    return f"{tensor}/{part}"


def rank_key(key: str, rank: int) -> str:
    """Return the key of one rank's version of an array, which is saved if it differs from rank 0's."""
    return f"{key}@{rank}"


def extra_key(rank: int) -> str:
    return rank_key(EXTRA, rank)


class Extent(NamedTuple):
    """A contiguous range of an array's elements, stored at byte `position` of one rank's data file."""

    start: int
    length: int
    rank: int
    position: int
    checksums: str


class Array(NamedTuple):
    dtype: str
    length: int
    extents: list[Extent]

    def is_complete(self) -> bool:
        ends = [0, *(extent.start + extent.length for extent in self.extents)]
        return ends == [*(extent.start for extent in self.extents), self.length]


class TensorRecord(NamedTuple):
    """Metadata of a model tensor. `group` is its place in `Manifest.groups`, or None without an optimizer."""

    shape: list[int]
    strides: list[int]
    dtype: str
    is_parameter: bool
    aliases: list[str]
    group: int | None
    step: int
    scaling: dict[str, Any] | None
    parts: list[str]


class SavedOptimizer(NamedTuple):
    groups: range  # its places in the manifest's list of groups
    counters: dict[str, Any]


def encode_counters(optimizers: Sequence[SavedOptimizer]) -> Any:
    """A reader that expects one optimizer sees all the groups, and the first optimizer's counters."""
    each = [{"groups": len(groups), **counters} for groups, counters in optimizers]
    return to_json(optimizers[0].counters | ({"optimizers": each} if len(each) > 1 else {}), "the counters")


@dataclass(frozen=True)
class Manifest:
    token: str
    file_bytes: list[int]  # by rank
    saved_by: list[int]  # the global rank of the process group's rank 0, and the world size
    groups: Any  # the param groups of all optimizers, encoded by `values.to_json`
    counters: Any
    tensors: dict[str, TensorRecord]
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
            raise _missing_manifest_error(folder) from None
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
        tensors = {name: TensorRecord(**record) for name, record in content["tensors"].items()}
        arrays = {
            key: Array(dtype, length, [Extent(*extent) for extent in extents])
            for key, (dtype, length, extents) in content["arrays"].items()
        }
        manifest = cls(**content | {"tensors": tensors, "arrays": arrays})
        for dtype in {r.dtype for r in tensors.values()} | {a.dtype for a in arrays.values()}:
            parse_dtype(dtype)
        if not DATA_FILE.fullmatch(data_file(0, manifest.token)):
            raise ValueError("its token is not a valid data file name")
        if key := manifest.incomplete_key():
            raise ValueError(f"part of '{key}' is missing")
        return manifest

    def optimizers(self) -> list[SavedOptimizer]:
        counters, found, start = from_json(self.counters), [], 0
        for own in counters.get("optimizers", [{"groups": len(self.groups), **counters}]):
            found.append(SavedOptimizer(range(start, start := start + own.pop("groups")), own))
        return found

    def incomplete_key(self) -> str | None:
        return next((key for key, array in self.arrays.items() if not array.is_complete()), None)


def damaged(path: Path, problem: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"'{path}' {problem}. Load an earlier checkpoint, or copy this one again.")


def _missing_manifest_error(folder: Path) -> CheckpointError:
    if not folder.is_dir():
        what = "is a file" if folder.exists() else "does not exist"
        return CheckpointError(f"'{folder}' {what}. Name a folder that save_checkpoint() wrote.")
    inside = [path.parent for depth in ("[!.]*", "*/[!.]*") for path in folder.glob(f"{depth}/{MANIFEST}")]
    if inside:
        return CheckpointError(f"'{folder}' is not a checkpoint. Name one in it, such as '{max(inside)}'.")
    return damaged(folder / MANIFEST, "is missing, so this folder is incomplete or not a checkpoint")


def _dump(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _digest(content: Any) -> str:
    return hashlib.sha256(_dump(content).encode()).hexdigest()
