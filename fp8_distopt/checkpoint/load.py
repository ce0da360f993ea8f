"""`load_checkpoint`."""

from __future__ import annotations

import os
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fp8_distopt.checkpoint.background import finish_background_saves
from fp8_distopt.checkpoint.common import Optimizers, check_call, failures_named, folder_path
from fp8_distopt.checkpoint.export import trained_cast
from fp8_distopt.checkpoint.manifest import MODEL_OBJECTS, extra_key, part_key
from fp8_distopt.checkpoint.matching import match_names, match_optimizers, match_settings
from fp8_distopt.checkpoint.named_tensors import NamedTensors, collect_named_tensors
from fp8_distopt.checkpoint.pickles import sanitize_state
from fp8_distopt.checkpoint.reader import CheckpointReader
from fp8_distopt.comm.agreement import fail_together, first_difference
from fp8_distopt.comm.control import ControlGroup, LocalControlGroup
from fp8_distopt.errors import CheckpointError
from fp8_distopt.fp8.frozen import drop_master_if_frozen
from fp8_distopt.fp8.weight import Fp8Weight, is_whole
from fp8_distopt.optim.buffers.external_fp8 import ExternalWeight, external_storage_of
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.engine import CollectiveCall
from fp8_distopt.optim.state.group_settings import load_settings
from fp8_distopt.optim.state.parts import (
    FP8_CODES,
    FP8_SCALE,
    MASTER,
    SavedState,
    describe_scaling,
    part_names,
)
from fp8_distopt.optim.state.restore import needed_spans, restore
from fp8_distopt.optim.state.sharded_state import ShardedState


@torch.no_grad()
def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers | None = None
) -> Any:
    """Collective. Restore the model and the optimizer in place, and return the saved `extra`.

    The ranks, buckets, precision and recipe may differ from the saved run's. Every byte is checked before
    any is used, so an error leaves both as they were.

    `optimizer` may be a list, and may leave out some of those that were saved. Without any, the call is not
    collective: it loads the model as rank 0 saved it, with the masters as its weights.
    """
    is_alone = optimizer is None or optimizer in ([], ())
    optimizers = [] if optimizer is None or is_alone else check_call(CollectiveCall.LOAD, model, optimizer)
    engines = [each._engine for each in optimizers]
    control = engines[0].state.control if engines else LocalControlGroup()
    action = f"Loading '{folder}' failed"
    with fail_together(control), failures_named(action):
        finish_background_saves()
        for each in optimizers:
            each._require_unedited()
        reader = CheckpointReader(folder_path(folder))
        reader.read_as(control.rank, control.size)
        manifest, objects = reader.manifest, reader.value(MODEL_OBJECTS)
        named = collect_named_tensors(model, [engine.state for engine in engines])
        if (numbers := match_optimizers(named, manifest, len(engines))) != list(range(len(engines))):
            named = collect_named_tensors(model, [engine.state for engine in engines], numbers)
        names, sources = match_names(named, manifest, objects, numbers), manifest.optimizers()
        objects = {n: sanitize_state(model, key, objects[n]) for n, (key, _) in named.objects.items()}
        settings = [
            match_settings(
                named, manifest, names, place, sources[number], o.param_groups, o._engine.state.rules
            )
            for place, (o, number) in enumerate(zip(optimizers, numbers, strict=True))
        ]
        reader.require_files(range(control.rank, len(manifest.file_bytes), control.size))
        extra = reader.value(extra_key(0)) if is_alone else _own_extra(reader, control)
    if difference := first_difference(control, [f"save {manifest.token} in its folder"]):
        raise CheckpointError(f"{difference} Give every rank the same checkpoint.")

    saved = {name: reader.saved(saved_name) for name, saved_name in names.items()}
    if newly_trainable := _newly_trainable(named, saved):
        with fail_together(control), failures_named(action):  # which part this rank needs is not known yet
            keys = list(manifest.arrays)[control.rank :: control.size]
            reader.verify(dict.fromkeys(keys, slice(None)))
        for place, infos in newly_trainable.items():
            engines[place].rebuild_buckets(optimizers[place].param_groups, infos)
        named = collect_named_tensors(model, [engine.state for engine in engines], numbers)
    with fail_together(control), failures_named(action):
        reader.verify(_needed_spans([engine.state for engine in engines], named, saved, names))

    by_param = {item.info: saved[name] for name, item in named.tensors.items()}
    action += " halfway, so build the model and the optimizer anew"
    with ExitStack() as guards:
        for guard in (*(engine.release_on_error() for engine in engines), failures_named(action)):
            guards.enter_context(guard)
        for engine in engines:
            restore(engine.state, by_param.__getitem__)
        with fail_together(control), failures_named(action):
            _load_the_rest(model, named, saved, objects)
        for each, number, own in zip(optimizers, numbers, settings, strict=True):
            each._engine.state.restore_counters(sources[number].counters)
            load_settings(each.param_groups, own)
    return extra


def _newly_trainable(named: NamedTensors, saved: Mapping[str, SavedState]) -> dict[int, list[ParamInfo]]:
    """Return the frozen parameters that have saved state, by the position of their optimizer."""
    found: dict[int, list[ParamInfo]] = {}
    for name, item in named.tensors.items():
        if item.info is not None and not item.has_state and "value" not in saved[name].dtypes:
            found.setdefault(item.optimizer or 0, []).append(item.info)
    return found


def _own_extra(reader: CheckpointReader, control: ControlGroup) -> Any:
    ranks = len(reader.manifest.file_bytes)
    others = [rank for rank in range(1, ranks) if extra_key(rank) in reader.manifest.arrays]
    if ranks != control.size and others:
        warnings.warn(
            f"The {ranks} ranks that saved '{reader.folder}' had different values of extra. "
            f"With {control.size} now, each gets rank 0's.",
            stacklevel=4,
        )
    return reader.value(extra_key(control.rank if ranks == control.size and control.rank in others else 0))


def _needed_spans(
    states: Sequence[ShardedState],
    named: NamedTensors,
    saved: Mapping[str, SavedState],
    names: Mapping[str, str],
) -> dict[str, slice]:
    wanted: dict[str, slice] = {}
    for name, item in named.tensors.items():
        spans = saved[name].spans([*part_names(MASTER), FP8_SCALE, FP8_CODES], saved[name].full_range)
        if item.info is not None and item.has_state:
            spans = needed_spans(states[item.optimizer or 0], item.info, saved[name])
        wanted |= {part_key(names[name], part): span for part, span in spans.items()}
    return wanted


def _load_the_rest(
    model: nn.Module, named: NamedTensors, saved: Mapping[str, SavedState], objects: Mapping[str, Any]
) -> None:
    """Load parameters without state, then all else through the model, so that its load hooks run."""
    through_the_model = OrderedDict((key, objects[name]) for name, (key, _) in named.objects.items())
    vars(through_the_model)["_metadata"] = named.versions
    for name, item in named.tensors.items():
        if item.has_state:
            continue
        values, tensor = saved[name].whole("master"), item.tensor
        if item.key is not None:
            through_the_model[item.key] = values
        elif isinstance(tensor, Fp8Weight) and is_whole(tensor) and not tensor.fp8.in_training:
            _load_fp8_weight(tensor, values.to(tensor.device), saved[name])
        elif (fp8 := external_storage_of(tensor)) is not None:
            _cast_library_weight(fp8, values.to(tensor.device).contiguous(), saved[name])
        else:
            tensor.copy_(values)
    model.load_state_dict(through_the_model, strict=False)


def _load_fp8_weight(weight: Fp8Weight, values: torch.Tensor, saved: SavedState) -> None:
    """Load an FP8 weight that no optimizer trains. One that was converted as frozen gets no master."""
    fp8 = weight.fp8
    if "value" in saved.dtypes:
        fp8.replace(values, _is_master_only(saved), changed=FP8_CODES in saved.dtypes)
    else:
        master = values.float().contiguous()
        fp8.replace(master, learned=weight.requires_grad or fp8.master is not None)
        if FP8_SCALE in saved.dtypes and saved.scaling == describe_scaling(fp8):
            fp8.set_codes(*(t.to(fp8.data.device) for t in trained_cast(master, saved)))
    drop_master_if_frozen(weight)


def _is_master_only(saved: SavedState) -> bool:
    """Whether it is the master of an FP8 weight that another optimizer trains, or that is frozen for now."""
    return saved.scaling is not None and saved.dtypes == {"value": torch.float32}


def _cast_library_weight(fp8: ExternalWeight, values: torch.Tensor, saved: SavedState) -> None:
    if FP8_SCALE in saved.dtypes and saved.scaling == describe_scaling(fp8):
        fp8.cast_with(values, saved.read({FP8_SCALE: slice(None)})[FP8_SCALE])
    else:
        fp8.cast_from(values)
