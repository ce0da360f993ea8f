"""Registry of which optimizer owns each parameter. It is not an attribute, so copies have no owner."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Protocol

import torch


class Owner(Protocol):
    def release(self, reason: str) -> None:
        """Finish communication and give up every parameter. Later use raises an error with `reason`."""


# An owner keeps its parameters alive, so their ids are not reused while an entry exists.
_owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


def register(params: Iterable[torch.Tensor], owner: Owner) -> None:
    for param in params:
        _owners[id(param)] = owner


def unregister(params: Iterable[torch.Tensor], owner: Owner) -> None:
    for param in params:
        if _owners.get(id(param)) is owner:
            del _owners[id(param)]


def owner_of(param: torch.Tensor) -> Owner | None:
    return _owners.get(id(param))


def all_owners() -> set[Owner]:
    return set(_owners.values())


def release_owners(params: Iterable[torch.Tensor], reason: str) -> None:
    for param in params:
        if (owner := owner_of(param)) is not None:
            owner.release(reason)
