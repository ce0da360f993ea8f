"""`load_checkpoint`."""

from __future__ import annotations

import os
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp8_distopt.checkpoint.background import finish_background_saves
from fp8_distopt.checkpoint.common import Optimizers, check_call, failures_named, file_io, folder_path
from fp8_distopt.checkpoint.export import trained_cast
from fp8_distopt.checkpoint.manifest import (
    EXTRA,
    MODEL_OBJECTS,
    Manifest,
    damaged,
    extra_key,
    part_key,
    read_manifest_text,
)
from fp8_distopt.checkpoint.matching import match_names, match_optimizers, match_settings
from fp8_distopt.checkpoint.named_tensors import NamedTensor, NamedTensors, collect_named_tensors
from fp8_distopt.checkpoint.pickles import sanitize_state
from fp8_distopt.checkpoint.reader import CheckpointReader, reader_for_rank
from fp8_distopt.checkpoint.sharing import SharedArrays
from fp8_distopt.checkpoint.visibility import visible_to_all
from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.comm.control import ControlGroup, LocalControlGroup
from fp8_distopt.errors import CheckpointError
from fp8_distopt.fp8.frozen import drop_master_if_frozen
from fp8_distopt.fp8.weight import Fp8Weight, is_whole
from fp8_distopt.optim.buffers.external_fp8 import ExternalWeight, external_storage_of
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.engine import CollectiveCall
from fp8_distopt.optim.optimizer import DistributedOptimizer
from fp8_distopt.optim.state.group_settings import load_settings
from fp8_distopt.optim.state.parts import (
    FP8_CODES,
    FP8_SCALE,
    MASTER,
    REPLICATED,
    SavedState,
    describe_scaling,
    part_names,
)
from fp8_distopt.optim.state.restore import needed_spans, restore
from fp8_distopt.optim.state.sharded_state import ShardedState
from fp8_distopt.runtime.host_memory import spare_bytes

_WHOLE_PARTS = (*REPLICATED, FP8_CODES)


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
    control = optimizers[0]._engine.state.control if optimizers else LocalControlGroup()
    action = f"Loading '{folder}' failed"
    with failures_named(action):
        with file_io(control, action):
            finish_background_saves()
            for each in optimizers:
                each._require_unedited()
            path = folder_path(folder)
        with closing(_open(path, control, action)) as reader:
            return _load(reader, model, optimizers, control, action)


def _open(folder: Path, control: ControlGroup, action: str) -> CheckpointReader:
    """Collective. Only rank 0 opens the manifest, so no rank can get an older one from its host's cache."""
    with file_io(control, action):
        text = read_manifest_text(folder) if control.rank == 0 else ""
    text = control.broadcast_text(0, text)
    with file_io(control, action):
        reader = reader_for_rank(folder, Manifest.parse(text, folder), control.rank, control.size)
    if not visible_to_all(control, first := reader.files.path(0), os.path.exists):
        with file_io(control, action):
            if control.rank == 0 and not first.exists():
                raise damaged(first, "is missing")
        raise CheckpointError(
            f"Not every rank has save {reader.manifest.token}, which rank 0 is loading, in its folder. "
            "Give every rank the same checkpoint."
        )
    reader.files.room = spare_bytes()
    return reader


def _load(
    reader: CheckpointReader,
    model: nn.Module,
    optimizers: Sequence[DistributedOptimizer],
    control: ControlGroup,
    action: str,
) -> Any:
    engines, manifest = [each._engine for each in optimizers], reader.manifest
    own_files = range(control.rank, len(manifest.file_bytes), control.size)
    objects = _own_value(reader, control, action, MODEL_OBJECTS, MODEL_OBJECTS)
    extra = _own_value(reader, control, action, EXTRA, extra_key(0))
    with fail_together(control), failures_named(action):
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
        saved = {name: reader.saved(saved_name) for name, saved_name in names.items()}
        if engines and manifest.extras_differ and len(manifest.file_bytes) != control.size:
            warnings.warn(
                f"The {len(manifest.file_bytes)} ranks that saved '{reader.folder}' had different values of "
                f"extra. With {control.size} now, each gets rank 0's.",
                stacklevel=4,
            )

    if newly_trainable := _newly_trainable(named, saved):
        with file_io(control, action):  # which part this rank needs is not known yet
            for rank in own_files:
                for key, extent in reader.files.index(rank).items():
                    reader.files.verify(rank, key, extent.span, keep=False)
        for place, infos in newly_trainable.items():
            engines[place].rebuild_buckets(optimizers[place].param_groups, infos)
        named = collect_named_tensors(model, [engine.state for engine in engines], numbers)
    states = [engine.state for engine in engines]
    own_spans, scales, stateless = _needed_arrays(states, named, saved, names)
    with file_io(control, action):
        shared = SharedArrays(reader, states[0] if states else None)
        shared.verify(own_spans, [key for keys in (scales | stateless).values() for key in keys])
        for rank in own_files:
            reader.files.require(rank)
    for _ in shared.receive(scales, partial(file_io, control, action)):
        pass

    by_param = {item.info: saved[name] for name, item in named.tensors.items()}
    action += " halfway, so build the model and the optimizer anew"
    together = partial(file_io, control, action)
    with ExitStack() as guards:
        for guard in (*(engine.release_on_error() for engine in engines), failures_named(action)):
            guards.enter_context(guard)
        for state in states:
            restore(state, by_param.__getitem__, together=partial(file_io, action=action))
        # These go through the model, so that its load hooks run.
        state_dict = OrderedDict((key, objects[name]) for name, (key, _) in named.objects.items())
        vars(state_dict)["_metadata"] = named.versions
        for batch in shared.receive(stateless, together):
            with together():
                for name in batch:
                    _load_stateless(named.tensors[name], saved[name], state_dict)
                reader.received.clear()
        with fail_together(control), failures_named(action):  # a hook may call the optimizer
            model.load_state_dict(state_dict, strict=False)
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


def _own_value(reader: CheckpointReader, control: ControlGroup, action: str, key: str, first_key: str) -> Any:
    """Collective. Return this rank's version of a value if it saved one, or else rank 0's `first_key`."""
    with file_io(control, action):
        text = reader.text(first_key) if control.rank == 0 else ""
    text = control.broadcast_text(0, text)
    with file_io(control, action):
        own = reader.own_version(key)
        return reader.value(own) if own else reader.value(first_key, text)


def _needed_arrays(
    states: Sequence[ShardedState],
    named: NamedTensors,
    saved: Mapping[str, SavedState],
    names: Mapping[str, str],
) -> tuple[dict[str, slice], dict[str, list[str]], dict[str, list[str]]]:
    """Return the ranges of this rank's shards, and by tensor the keys of the arrays that all ranks need.

    Those come in two sets: of the tensors with optimizer state, and of those without.
    """
    own_spans, scales, stateless = dict[str, slice](), {}, {}
    for name, item in named.tensors.items():
        key_of = partial(part_key, names[name])
        if item.info is not None and item.has_state:
            spans = needed_spans(states[item.optimizer or 0], item.info, saved[name])
            scales[name] = [key_of(part) for part in spans if part in _WHOLE_PARTS]
            own_spans |= {key_of(part): span for part, span in spans.items() if part not in _WHOLE_PARTS}
        else:
            parts = (*part_names(MASTER), FP8_SCALE, FP8_CODES)
            stateless[name] = [key_of(part) for part in parts if part in saved[name].dtypes]
    return own_spans, scales, stateless


def _load_stateless(item: NamedTensor, saved: SavedState, state_dict: dict[str, Any]) -> None:
    """Load a parameter without optimizer state. Put any other tensor in `state_dict`."""
    values, tensor = saved.whole("master"), item.tensor
    if item.key is not None:
        state_dict[item.key] = values
    elif isinstance(tensor, Fp8Weight) and is_whole(tensor) and not tensor.fp8.in_training:
        _load_fp8_weight(tensor, values.to(tensor.device), saved)
    elif (fp8 := external_storage_of(tensor)) is not None:
        _cast_library_weight(fp8, values.to(tensor.device).contiguous(), saved)
    else:
        tensor.copy_(values)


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
