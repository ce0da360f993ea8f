"""The two state dicts: one rank's shard, and the whole state in AdamW's format."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fp8_distopt.comm.agreement import fail_together, first_difference
from fp8_distopt.errors import ConfigError, RankMismatchError
from fp8_distopt.optim import parts, state
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.engine import Engine
from fp8_distopt.optim.groups import load_settings, loadable_settings, saved_settings
from fp8_distopt.optim.hyper import FIXED_OPTIONS
from fp8_distopt.optim.parts import Saved, on_host
from fp8_distopt.optim.regroup import regroup
from fp8_distopt.optim.restore import needs, overwriting, restore
from fp8_distopt.runtime.tensors import contiguous_strides

FORMAT = 1
# AdamW drops this key, but carries "master" along unchanged. So without the key a master is stale.
OWN_KEY = "fp8_distopt"
_SHARD = "shard "
_ANY_LAYOUT = "To move state between layouts, use save_checkpoint() or full_state_dict()."

Groups = Sequence[dict[str, Any]]


def local_state_dict(engine: Engine, groups: Groups) -> dict[str, Any]:
    sharing = engine.held.sharing
    # In a key, so that a tool which merges the ranks' dicts cannot take one shard for another.
    label = f"{_SHARD}{sharing.rank} of {sharing.shards}"
    if sharing.shards > 1:
        warnings.warn(
            f"state_dict() is only this rank's part of the state ({label}), so every rank must save its own. "
            "For all of it, call save_checkpoint() or full_state_dict() on every rank.",
            stacklevel=4,
        )
    engine.settle_weights()
    steps, states = engine.held.steps.tolist(), {}
    for entry in engine.trained:
        own = {name: piece.get() for name, piece in state.own_pieces(engine, entry).items()}
        record = state.facts(entry, steps[entry.index])
        record["start"] = engine.held.home_of(entry.index)[1].param_start
        record["parts"] = on_host(own | state.replicated_parts(engine, entry))
        states[entry.index] = {label: record}
    return {"state": states, "param_groups": _packed(groups), OWN_KEY: _counters(engine)}


def full_state_dict(engine: Engine, groups: Groups, keep: bool = True) -> dict[str, Any]:
    """Collective."""
    engine.settle_weights()
    states, fp8 = {}, {}
    for entry in engine.trained:
        whole = state.full_state(engine, entry)
        if not keep:
            continue
        step = whole.pop("step").cpu().double()  # FP32, as in AdamW, stops counting at 2^24
        states[entry.index] = {"step": step.float() if step < 2**24 else step, **on_host(whole)}
        if entry.recipe is not None:
            extras = on_host(state.replicated_parts(engine, entry))
            fp8[entry.index] = {"scaling": parts.describe_scaling(entry.recipe), "parts": extras}
    if not keep:
        return {}
    packed = [FIXED_OPTIONS | group for group in _packed(groups)]
    return {"state": states, "param_groups": packed, OWN_KEY: _counters(engine) | {"fp8": fp8}}


def load_state_dict(engine: Engine, groups: Groups, state_dict: Mapping[str, Any]) -> None:
    """Collective. Everything is checked before anything is written."""
    control = engine.mesh.control
    with fail_together(control):
        records, settings = _unpack(engine, groups, state_dict)
        own = state_dict.get(OWN_KEY, {})
        saved = {entry.index: _read(entry, records[entry.index], own) for entry in engine.entries}
    lines = [f"'{entry.name}' at step {saved[entry.index].step}" for entry in engine.entries]
    lines += [f"state for '{entry.name}'" for entry in engine.entries if records[entry.index]]
    if difference := first_difference(control, lines):
        raise RankMismatchError(f"{difference} Give every rank its part of one and the same saved state.")
    if waking := [entry for entry in engine.entries if records[entry.index] and not entry.kind.trainable]:
        regroup(engine, groups, waking)
    with fail_together(control):
        for entry in engine.trained:
            _require_own_shard(engine, entry, records[entry.index], saved[entry.index])
    with overwriting(engine):
        restore(engine, lambda entry: saved[entry.index])
        engine.update.restore_counters(own)
        load_settings(groups, settings)


def _packed(groups: Groups) -> list[dict[str, Any]]:
    numbers = itertools.count()
    return [saved_settings(group) | {"params": [next(numbers) for _ in group["params"]]} for group in groups]


def _counters(engine: Engine) -> dict[str, Any]:
    return {"format": FORMAT, **engine.update.counters()}


def _unpack(
    engine: Engine, groups: Groups, state_dict: Mapping[str, Any]
) -> tuple[list[Mapping[str, Any]], list[dict[str, Any]]]:
    """Each parameter's state and each group's settings. As in torch, they are matched by position."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ConfigError(
            "This is no optimizer's state dict: it lacks 'state' or 'param_groups'. "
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
    keys = [key for group in saved_groups for key in group["params"]]
    return [state_dict["state"].get(key, {}) for key in keys], list(map(loadable_settings, saved_groups))


def _shard_in(record: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]] | None:
    return next(((key, value) for key, value in record.items() if str(key).startswith(_SHARD)), None)


def _read(entry: Entry, record: Mapping[str, Any], own: Mapping[str, Any]) -> Saved:
    if not record:
        return Saved.of({}, **state.facts(entry, 0))
    if not entry.param.is_floating_point():
        raise ConfigError(
            f"'{entry.name}' is {entry.param.dtype}, but has saved state. Load another's state."
        )
    if shard := _shard_in(record):
        saved = Saved.of(**shard[1])
        shapes = [tuple(saved.shape)]
    else:
        if missing := [key for key in ("step", "exp_avg", "exp_avg_sq") if key not in record]:
            raise ConfigError(
                f"The state of '{entry.name}' has no {missing[0]!r}. "
                "Load the state of an AdamW or a DistributedAdam."
            )
        tensors = {key: record[key] for key in parts.QUANTITIES if key in record and (own or key != "master")}
        if not all(isinstance(t, torch.Tensor) and t.is_floating_point() for t in tensors.values()):
            raise ConfigError(f"The moments of '{entry.name}' are not floating-point tensors. Convert them.")
        shapes, fp8 = [tuple(t.shape) for t in tensors.values()], own.get("fp8", {}).get(entry.index, {})
        saved = Saved.of(
            tensors | fp8.get("parts", {}),
            shape=shapes[0],
            strides=contiguous_strides(shapes[0]),
            step=int(record["step"]),
            scaling=fp8.get("scaling"),
        )
    for shape in shapes:
        if shape != tuple(entry.param.shape):
            raise ConfigError(
                f"'{entry.name}' has shape {tuple(entry.param.shape)}, but its saved state has {shape}. "
                "Load the state of the same model, with its parameters in the same order."
            )
    return saved


def _require_own_shard(engine: Engine, entry: Entry, record: Mapping[str, Any], saved: Saved) -> None:
    if (shard := _shard_in(record)) is None:
        return
    label, fields = shard
    held = slice(fields["start"], fields["start"] + len(fields["parts"]["exp_avg"]))
    needed, sharing = needs(engine, entry, saved)["exp_avg"], engine.held.sharing
    is_whole = held.stop - held.start == math.prod(saved.shape)
    if not is_whole and needed.start < needed.stop and (needed.start < held.start or held.stop < needed.stop):
        raise ConfigError(
            f"This state dict is {label}, and lacks the part of '{entry.name}' that shard {sharing.rank} of "
            f"{sharing.shards} holds. Load each rank's own, with the same ranks and buckets. {_ANY_LAYOUT}"
        )
