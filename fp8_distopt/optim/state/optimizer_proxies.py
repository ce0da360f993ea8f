"""`optimizer.param_groups` and `optimizer.state`, which programs edit. An edit takes effect or raises."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.precision import resolve_precision
from fp8_distopt.runtime.torch_private import dcp_helper_call


class ParamGroup(dict[str, Any]):
    """A group whose assignments write through to the device, because a replayed graph runs no Python.

    Reading "params" waits for their gathers. torch keeps the very dict that the program passed, and programs
    go on editing it, so that dict and this one follow each other.
    """

    def __init__(
        self,
        user_dict: dict[str, Any],
        on_change: Callable[[Mapping[str, Any]], None],
        wait: Callable[[], None],
    ) -> None:
        super().__init__(user_dict)
        self._user_dict, self._on_change, self._wait = user_dict, on_change, wait

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            self._wait()
        elif key in self._user_dict and self._user_dict[key] is not self.get(key):
            self.sync_from_user_dict()
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *args: Any, **kwargs: Any) -> None:
        changes = dict(*args, **kwargs)
        if "precision" in changes and resolve_precision(changes["precision"]) != resolve_precision(
            super().__getitem__("precision")
        ):
            raise UsageError("A group's precision is fixed at construction. Build a new optimizer.")
        self._on_change(dict(self.items()) | changes)
        super().update(changes)
        self._user_dict.update(changes)

    def sync_from_user_dict(self) -> None:
        if edits := {key: value for key, value in self._user_dict.items() if value is not self.get(key)}:
            self.update(edits)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self.items()),)


class NoState(dict[Any, Any]):
    """`optimizer.state`, and each entry in it. Any access raises, since an edit would have no effect."""

    keys_of: Callable[[torch.Tensor], Iterable[str]] | None = None

    @classmethod
    def of(cls, params: Iterable[torch.Tensor], keys_of: Callable[[torch.Tensor], Iterable[str]]) -> NoState:
        state = cls({param: cls() for param in params})
        state.keys_of = keys_of
        return state

    def __getitem__(self, param: Any) -> Any:
        """torch's state-dict helpers list a parameter's keys, in order to unflatten a state dict."""
        if self.keys_of is None or dcp_helper_call() is None:
            self.refuse()
        return dict.fromkeys(self.keys_of(param))

    def refuse(self, *_: Any) -> NoReturn:
        raise UsageError(
            "optimizer.state is not used: the state is sharded. Read it with full_state(param), change it by "
            "loading an edited full_state_dict(), and reset it by building a new optimizer."
        )

    __setitem__ = __delitem__ = __contains__ = get = setdefault = clear = pop = refuse
    update = refuse  # type: ignore[assignment]


def require_unedited(optimizer: torch.optim.Optimizer, members: Sequence[Sequence[torch.Tensor]]) -> None:
    """Raise if the program has replaced `state`, or changed which parameters are in which group."""
    if not isinstance(optimizer.state, NoState):
        NoState().refuse()
    for group in optimizer.param_groups:
        if isinstance(group, ParamGroup):
            group.sync_from_user_dict()
    lists = [group["params"] for group in optimizer.param_groups]
    same_sizes = list(map(len, lists)) == list(map(len, members))
    if not same_sizes or not all(all(map(operator.is_, *pair)) for pair in zip(lists, members, strict=True)):
        raise UsageError(
            "The parameters in param_groups were edited. Add some with add_param_group(), stop training one "
            "with requires_grad_(False), or build a new optimizer."
        )
