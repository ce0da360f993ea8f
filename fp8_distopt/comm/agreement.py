"""Collective checks that make all ranks fail together, so that no rank waits for one that has raised."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fp8_distopt import errors
from fp8_distopt.comm.control import ControlGroup


@contextmanager
def fail_together(control: ControlGroup) -> Iterator[None]:
    """Raise on every rank if the block raises on any rank. Collective; the block must not communicate.

    A rank whose block failed raises its own exception. The others raise a copy of the highest failed rank's
    exception: of the same class if `errors` defines it, and otherwise a `UsageError`.
    """
    try:
        yield
    except Exception as error:
        _exchange_error(control, error)
        raise
    if failure := _exchange_error(control, None):
        raise failure


def _exchange_error(control: ControlGroup, error: Exception | None) -> errors.DistOptError | None:
    (failed_rank,) = control.all_reduce_max([-1 if error is None else control.rank])
    if failed_rank < 0:
        return None
    kind, _, message = control.broadcast_text(failed_rank, f"{type(error).__name__} {error}").partition(" ")
    if hasattr(errors, kind):
        return getattr(errors, kind)(f"{message} (Found by rank {failed_rank}.)")
    return errors.UsageError(f"Rank {failed_rank} failed with {kind}: {message}")


def all_gather_json(control: ControlGroup, value: Any) -> list[Any]:
    """Return the ranks' values other than None, as they come out of JSON. Collective."""
    texts = control.gather_text("" if value is None else json.dumps(value))
    return list(json.loads(control.broadcast_text(0, f"[{','.join(filter(None, texts))}]")))


def first_difference(control: ControlGroup, lines: Sequence[str]) -> str | None:
    """Describe the first line in which a rank differs from rank 0, or return None. Collective."""
    text = "\n".join(lines)
    digest = int.from_bytes(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:7], "big")
    highest, negated_lowest = control.all_reduce_max([digest, -digest])
    if highest == -negated_lowest:
        return None
    first = control.broadcast_text(0, text)
    (other_rank,) = control.all_reduce_max([control.rank if text != first else 0])
    other = control.broadcast_text(other_rank, text)
    pairs = itertools.zip_longest(first.split("\n"), other.split("\n"), fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    return f"Rank 0 has {ours}, where rank {other_rank} has {theirs}."
