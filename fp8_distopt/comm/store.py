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

    Each rank makes a few requests, whatever their number. The store counts the meetings, and not the process,
    so a job that is restarted on the same store finds no stale address.
    """
    own = dist.PrefixStore(members.name, default_store() if job_store is None else job_store)
    number, place = divmod(own.add("arrivals", 1) - 1, members.size)
    store = dist.PrefixStore(str(number), own)
    if problem is not None:
        store.set("problem", f"On rank {members.ranks[members.rank]}: {problem}")
    # Counted again, so that the last one to be counted finds every problem.
    if store.add("reports", 1) == members.size:
        store.set("outcome", store.get("problem").decode() if store.check(["problem"]) else "ready")
    try:
        store.wait(["outcome"], members.timeout)
    except RuntimeError as error:
        with suppress(RuntimeError):  # the store itself may be what failed
            own.add("arrivals", -1)
            place = store.add("reports", -1)
        raise RankMismatchError(
            f"Only {place + 1} of the group's {members.size} ranks began to connect within "
            f"{members.timeout.total_seconds():g} s. Make the same call on all of them, with the same "
            "groups, or look for an earlier error on the others."
        ) from error
    if (outcome := store.get("outcome").decode()) != "ready":
        raise ConfigError(outcome)
    return store
