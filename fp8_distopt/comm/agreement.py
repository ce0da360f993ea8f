"""Making all ranks fail together, so that none is left waiting for one that has raised."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fp8_distopt import errors
from fp8_distopt.comm.control import ControlGroup


@contextmanager
def fail_together(control: ControlGroup) -> Iterator[None]:
    """Collective, around code that is not. If that raises on any rank, every rank raises."""
    try:
        yield
    except Exception as error:
        _share_failure(control, error)
        raise
    if failure := _share_failure(control, None):
        raise failure


def _share_failure(control: ControlGroup, error: Exception | None) -> errors.DistOptError | None:
    (last,) = control.all_reduce_max([-1 if error is None else control.rank])
    if last < 0:
        return None
    kind, _, message = control.broadcast_text(last, f"{type(error).__name__} {error}").partition(" ")
    if hasattr(errors, kind):
        return getattr(errors, kind)(f"{message} (Found by rank {last}.)")
    return errors.UsageError(f"Rank {last} failed with {kind}: {message}")


def first_difference(control: ControlGroup, lines: Sequence[str]) -> str | None:
    """Collective. Tells every rank the first line in which two ranks differ."""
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
