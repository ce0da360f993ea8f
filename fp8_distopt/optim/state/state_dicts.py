"""The two state dicts: one rank's shard, and the whole state in the format of torch's own optimizers."""

import itertools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from fp8_distopt.comm.agreement import fail_together, first_difference
from fp8_distopt.errors import ConfigError, RankMismatchError
from fp8_distopt.optim.buffers.param_table import Groups, ParamInfo
from fp8_distopt.optim.state import parts
from fp8_distopt.optim.state.group_settings import load_settings, loadable_settings, saved_settings
from fp8_distopt.optim.state.parts import MASTER, SavedState, on_host
from fp8_distopt.optim.state.restore import needed_spans, restore
from fp8_distopt.optim.state.sharded_state import ShardedState
from fp8_distopt.runtime.tensors import contiguous_strides

FORMAT = 1
# AdamW drops this key, but carries "master" along unchanged. So without the key, a master is stale.
OWN_KEY = "fp8_distopt"
_SHARD = "shard "

Record = Mapping[str, Any]  # one parameter's entry under "state"


def local_state_dict(state: ShardedState, groups: Groups) -> dict[str, Any]:
    shards = state.mesh.shards
    # The label is a key, so that a tool which merges the ranks' dicts cannot take one shard for another.
    label = f"{_SHARD}{shards.rank} of {shards.size}"
    if shards.size > 1:
        warnings.warn(
            f"state_dict() is only this rank's part of the state ({label}), so every rank must save its own. "
            "For all of it, call save_checkpoint() or full_state_dict() on every rank.",
            stacklevel=4,
        )
    state.sync_user_writes()
    steps, records = state.steps.tolist(), {}
    for info in state.params.stateful:
        own = {name: piece.get() for name, piece in state.own_pieces(info).items()}
        record = parts.saved_fields(info, steps[info.index])
        record["start"] = state.own_elements(info).start
        record["parts"] = on_host(own | state.replicated_parts(info))
        records[info.index] = {label: record}
    counters = {"format": FORMAT, **state.counters()}
    return {"state": records, "param_groups": _packed(state, groups), OWN_KEY: counters}


def full_state_dict(state: ShardedState, groups: Groups, keep: bool = True) -> dict[str, Any]:
    """Collective. Without `keep`, this rank only contributes its shard."""
    state.sync_user_writes()
    records, fp8 = {}, {}
    for info in state.params.stateful:
        whole = state.full_state(info)
        if not keep:
            continue
        step = whole.pop("step").cpu().double()  # FP32, as in AdamW, stops counting at 2^24
        records[info.index] = {"step": step.float() if step < 2**24 else step, **on_host(whole)}
        if info.fp8 is not None:
            replicated = on_host(state.replicated_parts(info))
            fp8[info.index] = {"scaling": parts.describe_scaling(info.fp8), "parts": replicated}
    if not keep:
        return {}
    packed = [{**r.fixed_options, **g} for r, g in zip(state.rules, _packed(state, groups), strict=True)]
    own = {"format": FORMAT, **state.counters(), "fp8": fp8}
    return {"state": records, "param_groups": packed, OWN_KEY: own}


class ParsedStateDict:
    """A state dict of either kind, checked on every rank. Parsing is collective, and writes nothing.

    `newly_trainable` lists frozen parameters for which it has state. Rebuild the buckets for those next.
    """

    def __init__(self, state: ShardedState, groups: Groups, state_dict: Mapping[str, Any]) -> None:
        table = state.params
        with fail_together(state.control):
            self._records = _records(groups, state_dict)
            self._settings = list(map(loadable_settings, state.rules, state_dict["param_groups"]))
            self._own = state_dict.get(OWN_KEY, {})
            self._saved = [_read(info, self._records[info.index], self._own) for info in table]
        lines = [f"'{info.name}' at step {self._saved[info.index].step}" for info in table]
        lines += [f"state for '{info.name}'" for info in table if self._records[info.index]]
        if difference := first_difference(state.control, lines):
            raise RankMismatchError(f"{difference} Load state dicts from the same step of the same run.")
        self.newly_trainable = [info for info in table.stateless if self._records[info.index]]

    def require_own_shard(self, state: ShardedState) -> None:
        """Collective. Raise unless it has all the elements that this rank holds."""
        with fail_together(state.control):
            for info in state.params.stateful:
                if shard := _shard_in(self._records[info.index]):
                    _require_covered(state, info, self._saved[info.index], *shard)

    def write(self, state: ShardedState, groups: Groups) -> None:
        """Collective."""
        restore(state, lambda info: self._saved[info.index])
        state.restore_counters(self._own)
        load_settings(groups, self._settings)


def _packed(state: ShardedState, groups: Groups) -> list[dict[str, Any]]:
    numbers = itertools.count()
    return [
        saved_settings(rule, group) | {"params": [next(numbers) for _ in group["params"]]}
        for rule, group in zip(state.rules, groups, strict=True)
    ]


def _records(groups: Groups, state_dict: Mapping[str, Any]) -> list[Record]:
    """Return each parameter's saved state. As in torch, parameters are matched by position."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ConfigError(
            "This is not an optimizer's state dict: it lacks 'state' or 'param_groups'. "
            "Pass what state_dict() or full_state_dict() returned. A folder loads with load_checkpoint()."
        )
    if (version := state_dict.get(OWN_KEY, {}).get("format", FORMAT)) != FORMAT:
        raise ConfigError(f"The state dict has format {version}, which is newer. Upgrade fp8_distopt.")
    saved_groups = state_dict["param_groups"]
    theirs, ours = ([len(group["params"]) for group in side] for side in (saved_groups, groups))
    if theirs != ours:
        raise ConfigError(
            f"The saved groups have {theirs} parameters, and this optimizer's have {ours}. "
            "Build it with the same groups."
        )
    for saved_group, group in zip(saved_groups, groups, strict=True):
        names, own_names = saved_group.get("param_names", []), group.get("param_names", [])
        if names != own_names and sorted(names) == sorted(own_names):
            raise ConfigError(
                "The saved group lists the same parameters in another order. Build the optimizer with that "
                "order, or use save_checkpoint(), which matches them by name."
            )
    return [state_dict["state"].get(key, {}) for group in saved_groups for key in group["params"]]


def _shard_in(record: Record) -> tuple[str, Mapping[str, Any]] | None:
    return next(((key, value) for key, value in record.items() if str(key).startswith(_SHARD)), None)


def _read(info: ParamInfo, record: Record, own: Mapping[str, Any]) -> SavedState:
    if not record:
        return SavedState.of({}, **parts.saved_fields(info, 0))
    if not info.param.is_floating_point():
        raise ConfigError(
            f"'{info.name}' is {info.param.dtype}, but has saved state. Load the state of the same model."
        )
    shard, state_keys = _shard_in(record), parts.state_keys(info)
    present = {"step", *shard[1]["parts"]} if shard else record
    if missing := [key for key in ("step", *state_keys[1:]) if key not in present]:
        raise ConfigError(
            f"The state of '{info.name}' has no {missing[0]!r}. Load the state of the same kind of optimizer."
        )
    if shard:
        saved = SavedState.of(**shard[1])
        shapes = [tuple(saved.shape)]
    else:
        tensors = {key: record[key] for key in state_keys if key in record and (own or key != MASTER)}
        if not all(isinstance(t, torch.Tensor) and t.is_floating_point() for t in tensors.values()):
            raise ConfigError(f"The moments of '{info.name}' are not floating-point tensors. Convert them.")
        shapes, fp8 = [tuple(t.shape) for t in tensors.values()], own.get("fp8", {}).get(info.index, {})
        shape = tuple(info.param.shape)
        fields = {"shape": shape, "strides": contiguous_strides(shape), "scaling": fp8.get("scaling")}
        saved = SavedState.of(tensors | fp8.get("parts", {}), step=int(record["step"]), **fields)
    for shape in shapes:
        if shape != tuple(info.param.shape):
            raise ConfigError(
                f"'{info.name}' has shape {tuple(info.param.shape)}, but its saved state has {shape}. "
                "Load the state of the same model, with its parameters in the same order."
            )
    return saved


def _require_covered(
    state: ShardedState, info: ParamInfo, saved: SavedState, label: str, fields: Mapping[str, Any]
) -> None:
    part = MASTER if MASTER in fields["parts"] else "remainder"
    held = slice(fields["start"], fields["start"] + len(fields["parts"][part]))
    needed, shards = needed_spans(state, info, saved)[part], state.mesh.shards
    is_whole = held.stop - held.start == math.prod(saved.shape)
    if not is_whole and needed.start < needed.stop and (needed.start < held.start or held.stop < needed.stop):
        raise ConfigError(
            f"This state dict is {label}, and lacks the part of '{info.name}' that shard {shards.rank} of "
            f"{shards.size} holds. Load each rank's own, with the same ranks and buckets. To move state "
            "between layouts, use save_checkpoint() or full_state_dict()."
        )
