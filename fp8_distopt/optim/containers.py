"""`param_groups` and `state`, which programs edit directly. An edit takes effect or raises."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from fp8_distopt.errors import UsageError
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.hyper import HYPERPARAMETERS
from fp8_distopt.precision import resolve_precision


class ParamGroup(dict[str, Any]):
    """Assignments write through, because a replayed graph runs no Python. Reading "params" waits for them.

    torch keeps the very dict that the program passed, so that one and this follow each other.
    """

    def __init__(
        self,
        values: dict[str, Any],
        on_change: Callable[[Mapping[str, Any]], None],
        wait: Callable[[], None],
    ) -> None:
        super().__init__(values)
        self._given, self._on_change, self._wait = values, on_change, wait

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            self._wait()
        elif key in self._given and self._given[key] is not self.get(key):
            self.follow_given()
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *args: Any, **kwargs: Any) -> None:
        changes = dict(*args, **kwargs)
        if "precision" in changes and resolve_precision(changes["precision"]) != resolve_precision(
            super().__getitem__("precision")
        ):
            raise UsageError("A group's precision is fixed at construction. Build a new optimizer.")
        if any(key in changes for key in (*HYPERPARAMETERS, "bias_correction")):
            self._on_change(dict(self.items()) | changes)
        super().update(changes)
        self._given.update(changes)

    def follow_given(self) -> None:
        if edits := {key: value for key, value in self._given.items() if value is not self.get(key)}:
            self.update(edits)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self.items()),)


class NoState(dict[Any, Any]):
    """`optimizer.state`, and each parameter's entry in it. A loop that edits moments must not find none."""

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> NoState:
        return cls({entry.param: cls() for entry in entries})

    def refuse(self, *_: Any) -> NoReturn:
        raise UsageError(
            "optimizer.state is not used: the state is sharded. Read it with full_state(param), change it by "
            "loading an edited full_state_dict(), and reset it by building a new optimizer."
        )

    __getitem__ = __setitem__ = __delitem__ = __contains__ = get = setdefault = clear = pop = refuse
    update = refuse  # type: ignore[assignment]


def _are_same(some: Sequence[object], others: Sequence[object]) -> bool:
    return all(map(operator.is_, some, others))


def require_same_members(groups: Sequence[Mapping[str, Any]], members: Sequence[Sequence[object]]) -> None:
    lists = [group["params"] for group in groups]
    if list(map(len, lists)) != list(map(len, members)) or not all(map(_are_same, lists, members)):
        raise UsageError(
            "The parameters in param_groups were edited. Add some with add_param_group(), stop training one "
            "with requires_grad_(False), or build a new optimizer."
        )
