"""`param_groups` and `state`, which programs edit directly. An edit takes effect or raises."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from fp8_distopt.errors import UsageError
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.precision import resolve_precision

_HYPERPARAMETERS = ("lr", "betas", "eps", "weight_decay")


class ParamGroup(dict[str, Any]):
    """Assignments write through, because a replayed graph runs no Python. Reading "params" waits for them."""

    def __init__(
        self,
        values: Mapping[str, Any],
        on_change: Callable[[Mapping[str, Any]], None],
        wait: Callable[[], None],
    ) -> None:
        super().__init__(values)
        self._on_change, self._wait = on_change, wait

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            self._wait()
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *args: Any, **kwargs: Any) -> None:
        changes = dict(*args, **kwargs)
        if "precision" in changes and resolve_precision(changes["precision"]) != resolve_precision(
            self["precision"]
        ):
            raise UsageError("A group's precision is fixed at construction. Build a new optimizer.")
        if any(key in changes for key in _HYPERPARAMETERS):
            self._on_change(dict(self.items()) | changes)
        super().update(changes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self.items()),)


class NoState(dict[Any, Any]):
    """`optimizer.state`. It is empty, and clearing it must not pass for a reset."""

    def refuse(self, *_: Any) -> NoReturn:
        raise UsageError(
            "optimizer.state is not used: the state is sharded. Read it with full_state(param), "
            "and reset it by building a new optimizer."
        )

    __missing__ = __setitem__ = __delitem__ = clear = pop = refuse


def require_same_members(groups: Sequence[Mapping[str, Any]], count: int, entries: Sequence[Entry]) -> None:
    members = [(number, id(param)) for number, group in enumerate(groups) for param in group["params"]]
    if len(groups) != count or members != [(entry.group, id(entry.param)) for entry in entries]:
        raise UsageError(
            "param_groups has other parameters than at construction, but the buckets are fixed. "
            "Build a new optimizer with the new groups."
        )
