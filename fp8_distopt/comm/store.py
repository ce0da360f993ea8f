"""How a set of ranks finds each other through the job's store, without the help of any other rank."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Generic, TypeVar

import torch.distributed as dist

from fp8_distopt.errors import ConfigError, RankMismatchError
from fp8_distopt.runtime.torch_private import default_store, group_timeout

K = TypeVar("K")
V = TypeVar("V")
_READY, _SUPERSEDED, _INCOMPLETE = "ready", "superseded", "incomplete: "


class JobCache(Generic[K, V]):
    """A dict that lasts from `init_process_group` to `destroy_process_group`."""

    def __init__(self) -> None:
        self._by_store: weakref.WeakKeyDictionary[dist.Store, dict[K, V]] = weakref.WeakKeyDictionary()

    def current(self) -> dict[K, V]:
        return self._by_store.setdefault(default_store(), {})


@dataclass(frozen=True)
class Members:
    """The global `ranks` of a group that is to be created, in its order, and this process's `rank` in it."""

    ranks: tuple[int, ...]
    rank: int
    timeout: timedelta

    @classmethod
    def of(cls, group: dist.ProcessGroup, part: Sequence[int] | None = None) -> Members:
        """All of `group`, or the `part` of it that is listed in group ranks."""
        ranks = dist.get_process_group_ranks(group)
        if part is None:
            return cls(tuple(ranks), group.rank(), group_timeout(group))
        return cls(tuple(ranks[rank] for rank in part), part.index(group.rank()), group_timeout(group))

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def name(self) -> str:
        return f"fp8_distopt/{hashlib.sha256(repr(self.ranks).encode()).hexdigest()[:20]}"


def meet(members: Members, problem: str | None = None, job_store: dist.Store | None = None) -> dist.Store:
    """Collective. Wait for all members, and return an unused part of the store. Raise any one's `problem`.

    Each rank makes a few requests, whatever their number. The first member opens each meeting, and closes
    any that a killed run left open. So a job that is restarted on the same store finds no stale address.
    """
    own = dist.PrefixStore(members.name, default_store() if job_store is None else job_store)
    number, outcome = own.add("opened", int(members.rank == 0)), _SUPERSEDED
    if members.rank == 0:
        own.compare_set(f"{number - 1}/outcome", "", _SUPERSEDED)
        for each in (number - 1, number):  # the last run may have been killed just before this
            own.set(f"{each}/open", "yes")
    elif not number or own.check([f"{number}/outcome"]):
        number += 1
    while outcome == _SUPERSEDED:
        store, number = dist.PrefixStore(str(number), own), number + 1
        outcome = _attend(store, members, problem)
    if outcome.startswith(_INCOMPLETE):
        raise RankMismatchError(
            f"{outcome.removeprefix(_INCOMPLETE)} began to connect within "
            f"{members.timeout.total_seconds():g} s. Make the same call on all of them, with the same "
            "groups, or look for an earlier error on the others."
        )
    if outcome != _READY:
        raise ConfigError(outcome)
    return store


def _attend(store: dist.Store, members: Members, problem: str | None) -> str:
    """Report to one meeting, and return its outcome. Only its live first member can declare it ready."""
    arrived, outcome = None, None
    with suppress(RuntimeError):  # a timeout, or the end of the store
        store.wait(["open"], members.timeout)
        if problem is not None:
            store.set("problem", f"On rank {members.ranks[members.rank]}: {problem}")
        if (arrived := store.add("reports", 1)) == members.size:
            store.set("complete", "yes")
        if members.rank:
            store.wait(["outcome"], members.timeout)
            return store.get("outcome").decode()
        store.wait(["complete"], members.timeout)
        outcome = store.get("problem").decode() if store.check(["problem"]) else _READY
    if arrived is None:
        return f"{_INCOMPLETE}Without rank {members.ranks[0]}, not all of the group's {members.size} ranks"
    with suppress(RuntimeError):
        arrived = arrived if outcome else store.add("reports", 0)
    outcome = outcome or f"{_INCOMPLETE}Only {arrived} of the group's {members.size} ranks"
    with suppress(RuntimeError):  # the first outcome holds for all
        outcome = store.compare_set("outcome", "", outcome).decode()
    return outcome
