"""Whether a checkpoint is of this model and these optimizers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fp8_distopt.checkpoint.manifest import Manifest, SavedOptimizer
from fp8_distopt.checkpoint.named_tensors import OUTSIDE_PREFIX, NamedTensors
from fp8_distopt.checkpoint.values import from_json, parse_dtype, to_json
from fp8_distopt.errors import CheckpointError, ConfigError
from fp8_distopt.optim.buffers.param_table import Groups
from fp8_distopt.optim.rules.rule import UpdateRule
from fp8_distopt.optim.state.group_settings import loadable_settings


def match_optimizers(named: NamedTensors, manifest: Manifest, count: int) -> list[int]:
    """Return the position of the saved optimizer that held each optimizer's parameters."""
    owners = {name: n for name, n in _saved_owners(manifest).items() if not name.startswith(OUTSIDE_PREFIX)}
    found = {item.optimizer: owners[name] for name, item in reversed(named.tensors.items()) if name in owners}
    # An optimizer with no parameter in the model can only be matched by its order.
    rest = (number for number in range(len(manifest.optimizers())) if number not in owners.values())
    return [found[place] if place in found else next(rest, 0) for place in range(count)]


def match_names(
    named: NamedTensors, manifest: Manifest, objects: Collection[str], sources: Collection[int]
) -> dict[str, str]:
    """Return the checkpoint's name for each of the model's tensors. Tied ones may come in any order.

    `sources` come from `match_optimizers`. Of the other saved optimizers, only the weights are loaded.
    """
    left_out = {name for name, number in _saved_owners(manifest).items() if number not in sources}
    saved = {
        alias: name
        for name, record in manifest.tensors.items()
        for alias in (name, *record.aliases)
        if name in named.tensors or not (name in left_out and name.startswith(OUTSIDE_PREFIX))
    }
    require_same_names([*named.names(), *named.objects], [*saved, *objects])
    for name, item in named.tensors.items():
        if name not in saved:
            raise another_model(f"its '{name}' is not a tensor")
        record, tensor = manifest.tensors[saved[name]], item.tensor
        dtype = parse_dtype(record.dtype)
        if {saved[name], *record.aliases} != {name, *item.aliases}:
            raise another_model(f"its '{name}' is not tied to the same weights")
        if tuple(record.shape) != tuple(tensor.shape) and not item.may_resize:
            raise another_model(f"its '{name}' has shape {tuple(record.shape)}, not {tuple(tensor.shape)}")
        if dtype != tensor.dtype and not (dtype.is_floating_point and tensor.is_floating_point()):
            raise another_model(f"its '{name}' is {dtype}, not {tensor.dtype}")
        if (record.group is None) != (item.info is None) and name not in left_out:
            holder, other = ("this", "the saved") if record.group is None else ("the saved", "this")
            raise CheckpointError(
                f"'{name}' is in {holder} optimizer, but not in {other} one. If the saved run had added "
                "this parameter, call add_param_group() before loading. Otherwise call it afterwards."
            )
        slots = item.info.key.rule.slots if item.info is not None and "value" not in record.parts else ()
        if missing := [slot.name for slot in slots if slot.name not in record.parts]:
            raise CheckpointError(
                f"The checkpoint has no {missing[0]!r} for '{name}'. "
                "Load it with the kind of optimizer that saved it, and the same algorithm for this parameter."
            )
    return {name: saved[name] for name in named.tensors}


def match_settings(
    named: NamedTensors,
    manifest: Manifest,
    names: Mapping[str, str],
    place: int,
    source: SavedOptimizer,
    groups: Groups,
    rules: Sequence[UpdateRule],
) -> list[dict[str, Any]]:
    """Return the saved settings for each group of the optimizer at `place`, found by its parameters."""
    saved = from_json(manifest.groups)
    found: dict[int, dict[int, str]] = {}  # for each group: a parameter's name from each saved group
    for name, item in named.tensors.items():
        origin = manifest.tensors[names[name]].group
        if item.info is not None and item.optimizer == place and origin is not None:
            found.setdefault(item.info.group, {}).setdefault(origin, name)
    settings = []
    for number, (group, rule) in enumerate(zip(groups, rules, strict=True)):
        # An empty group can only be matched by its position.
        fallback = saved[source.groups[number]] if len(source.groups) == len(groups) else group
        sources = {name: saved[origin] for origin, name in found.get(number, {}).items()} or {"": fallback}
        try:
            (first, loaded), *others = [(name, loadable_settings(rule, g)) for name, g in sources.items()]
        except ConfigError as error:
            raise CheckpointError(f"The checkpoint's settings cannot be used: {error}") from error
        for name, other in others:
            if to_json(other, "a group") != to_json(loaded, "a group"):
                raise CheckpointError(
                    f"'{first}' and '{name}' are in one group, but were saved with different settings. "
                    "Build the optimizer with the groups of the saved run."
                )
        settings.append(loaded)
    return settings


def _saved_owners(manifest: Manifest) -> dict[str, int]:
    """Map each name of a parameter that a saved optimizer held to that optimizer's position."""
    numbers = {group: number for number, each in enumerate(manifest.optimizers()) for group in each.groups}
    return {
        alias: numbers[record.group]
        for name, record in manifest.tensors.items()
        for alias in (name, *record.aliases)
        if record.group is not None
    }


def require_same_names(ours: Sequence[str], theirs: Sequence[str], advice: str = "") -> None:
    for names, others, verb in ((ours, set(theirs), "lacks"), (theirs, set(ours), "also has")):
        if odd := [name for name in names if name not in others]:
            more = f" and {len(odd) - 1} more" if len(odd) > 1 else ""
            raise another_model(f"it {verb} '{odd[0]}'{more}", advice)


def another_model(difference: str, advice: str = "") -> CheckpointError:
    return CheckpointError(
        f"The checkpoint is of another model: {difference}. Build the model that was saved.{advice}"
    )
