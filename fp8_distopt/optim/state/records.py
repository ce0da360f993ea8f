"""A *record* is one parameter's entry under "state" in a state dict. This file writes and reads them.

    "step", "master", a key for each slot   As in torch's optimizers. A value may be a `ShardTensor`.
    "fp8_scale", "amax_history"             An FP8 weight's replicated parts, flattened. See `fp8_entries.py`.
    "fp8_distopt"                           The `Header`, as one FP64 tensor.

torch's state-dict helpers drop all top-level keys but "state" and "param_groups", and some of their options
take only tensors, so a record holds everything itself. `full_state_dict()` has no header and no FP8 parts in
its records. Release 0.1.0 saved a shard as {label: the fields of a `SavedState`}.
"""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fp8_distopt.errors import ConfigError
from fp8_distopt.fp8.saved_edits import edit_checksums
from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.state import fp8_entries, parts
from fp8_distopt.optim.state.load_templates import RecordTemplate
from fp8_distopt.optim.state.parts import (
    AMAX_HISTORY,
    MASTER,
    OWN_KEY,
    Parts,
    SavedState,
    on_host,
)
from fp8_distopt.optim.state.regions import Region
from fp8_distopt.optim.state.shard_tensor import LABEL_PREFIX, ShardTensor, StateShard
from fp8_distopt.optim.state.sharded_state import ShardedState
from fp8_distopt.runtime.dtensors import local_values
from fp8_distopt.runtime.tensors import contiguous_strides

Record = Mapping[str, Any]


class Header(NamedTuple):
    master_step: float  # differs from "step" once another optimizer has stepped, or has supplied the moments
    scaling: float  # a checksum of `describe_scaling`
    has_history: float
    edited_values: float  # these two are the `EditChecksums`
    edited_rounded: float
    skipped_steps: float
    grad_norm: float


class ParsedRecord(NamedTuple):
    saved: SavedState
    header: Header | None = None
    label: str = ""  # if it is a shard
    held: slice | None = None
    edit: tuple[int, int] = (0, 0)


def record_keys(state: ShardedState, param: torch.Tensor) -> list[str]:
    info = state.params.by_id[id(param)]
    return ["step", *parts.state_keys(info), OWN_KEY, *fp8_entries.own_entries(state, info)]


def shard_record(state: ShardedState, info: ParamInfo, step: int, counters: Mapping[str, Any]) -> Record:
    """Copy this rank's shard to the host."""
    shards, elements, label = state.mesh.shards, state.own_elements(info), shard_label(state)
    if region := Region.of(info.part).if_cut:
        label += f" of {region}"
    own = on_host({name: piece.get() for name, piece in state.own_pieces(info).items()})
    # DCP would stage a 0-d tensor as a plain one, which only one rank could fill.
    shape, strides = tuple(info.param.shape) or (1,), info.strides or (1,)
    values = {}
    for key in parts.state_keys(info):
        stored = {name: own[name] for name in parts.part_names(key) if name in own}
        shard = StateShard(
            key, label, shape, strides, elements.start, elements.stop, stored, region, not info.part.is_first
        )
        is_plain = not region and ((shards.size == 1 and not shard.is_encoded) or not info.param.numel())
        values[key] = shard.values().as_strided(shape, strides) if is_plain else ShardTensor(shard)
    return whole_record(state, info, step, counters, values, own)


def initial_values(info: ParamInfo) -> Parts:
    """Return the state that a parameter which was just unfrozen will start with."""
    quantized = info.fp8 or info.external
    weight = info.param.detach() if quantized is None else quantized.unrounded_values()
    master = weight.to("cpu", torch.promote_types(weight.dtype, torch.float32), copy=True)
    master = master.reshape(master.shape or (1,))
    values = {key: master if key == MASTER else torch.zeros_like(master) for key in parts.state_keys(info)}
    if region := Region.of(info.part).if_cut:
        place = (
            f"{LABEL_PREFIX}{region}",
            region.local_shape,
            contiguous_strides(master.shape),
            0,
            region.numel,
        )
        return {
            key: ShardTensor(StateShard(key, *place, {key: t.reshape(-1)}, region))
            for key, t in values.items()
        }
    return values


def whole_record(
    state: ShardedState,
    info: ParamInfo,
    step: int,
    counters: Mapping[str, Any],
    values: Parts,
    shard: Parts | None = None,
    fp8: Parts | None = None,
) -> Record:
    """`shard` is this rank's parts, if they are on the host already. A load of release 0.1.0 fills them.

    `fp8` is the weight's FP8 entries, by default this rank's.
    """
    fp8 = fp8_entries.own_entries(state, info) if fp8 is None else fp8
    replicated = {name: part.reshape(-1) for name, part in fp8.items()}
    has_history = any(key.startswith(AMAX_HISTORY) for key in replicated)
    edit = edit_checksums(info.fp8, info.param.dtype)
    header = Header(step, _scaling_checksum(info), has_history, *edit, **counters)
    numbers = {"step": step, OWN_KEY: header}
    own = {key: torch.tensor(value, dtype=torch.float64, device="cpu") for key, value in numbers.items()}
    # The helpers' broadcast would scramble any other memory order.
    values = {key: t if isinstance(t, ShardTensor) else t.contiguous() for key, t in values.items()}
    labelled = _first_release_record(state, info, step, shard) if info.has_state else None
    optional = [MASTER, OWN_KEY] + ["step"] * (not info.key.rule.saves_steps)
    fp8_keys = fp8_entries.loadable_keys(fp8_entries.key_suffix(state, info))
    return RecordTemplate(values | own | replicated, optional, labelled, fp8_keys)


def parse_record(
    state: ShardedState, info: ParamInfo, record: Record, own: Mapping[str, Any]
) -> ParsedRecord:
    """`own` is the state dict's top-level entry under `OWN_KEY`."""
    if not record:
        return ParsedRecord(SavedState.of({}, **parts.saved_fields(info, 0)))
    if not info.param.is_floating_point():
        raise ConfigError(
            f"'{info.name}' is {info.param.dtype}, but has saved state. Load the state of the same model."
        )
    labelled, state_keys = _labelled(record), parts.state_keys(info)
    present = {"step", *labelled[1]["parts"]} if labelled else record
    required = ["step"] * info.key.rule.saves_steps + state_keys[1:]
    if missing := [key for key in required if key not in present]:
        raise ConfigError(
            f"The state of '{info.name}' has no {missing[0]!r}. Load the state of the same kind of "
            "optimizer, in which this parameter had the same algorithm."
        )
    if labelled:
        label, fields = labelled
        _require_shape(info, fields["shape"])
        length = len(fields["parts"][MASTER if MASTER in fields["parts"] else "remainder"])
        held = slice(fields["start"], fields["start"] + length)
        return ParsedRecord(SavedState.of(**fields), None, label, held)

    step, header = int(record.get("step", 0)), _header(record)
    # torch's Muon counts no steps, and keeps an FP64 parameter's header intact, so that one proves nothing.
    shows_staleness = info.key.rule.saves_steps or info.param.dtype != torch.float64
    has_master = bool(own) or (header is not None and header.master_step == step and shows_staleness)
    values = {k: _as_shard(record[k]) for k in state_keys if k in record and (has_master or k != MASTER)}
    for value in values.values():
        if not isinstance(value, StateShard) and not (torch.is_tensor(value) and value.is_floating_point()):
            raise ConfigError(f"The moments of '{info.name}' are not floating-point tensors. Convert them.")
        _require_shape(info, value.global_shape if isinstance(value, StateShard) else value.shape)
        _require_region(info, value)
    fp8 = own.get("fp8", {}).get(info.index, {}) if header is None else _fp8_state(info, record, header)
    entries, suffix = fp8.get("parts", {}), fp8_entries.key_suffix(state, info)
    shape = tuple(info.param.shape)
    fields = {"shape": shape, "step": step, "scaling": fp8.get("scaling")}
    found, header = fp8_entries.choose_parts(entries, suffix), header if has_master else None
    edit = fp8_entries.choose_edit(entries, suffix, fp8.get("edit", (0, 0))) if MASTER in values else (0, 0)
    first = next((value for value in values.values() if isinstance(value, StateShard)), None)
    if first is None:
        values = {key: local_values(value, info.model_param) for key, value in values.items()}
        saved = SavedState.of(values | found, strides=contiguous_strides(shape), **fields)
        return ParsedRecord(saved, header, edit=edit)
    for key, value in values.items():
        if isinstance(value, StateShard) and (value.start, value.stop) != (first.start, first.stop):
            raise ConfigError(f"The state of '{info.name}' mixes different shards. Load one state dict.")
        found |= value.parts if isinstance(value, StateShard) else {key: first.take(value)}
    saved = SavedState.of(found, first.start, strides=first.strides[: len(shape)], **fields)
    return ParsedRecord(saved, header, first.label, slice(first.start, first.stop), edit)


def shard_label(state: ShardedState) -> str:
    return f"{LABEL_PREFIX}{state.mesh.shards.rank} of {state.mesh.shards.size}"


def _first_release_record(
    state: ShardedState, info: ParamInfo, step: int, shard: Parts | None
) -> dict[str, Any]:
    if shard is None:
        shard = {name: piece.get().to("meta") for name, piece in state.own_pieces(info).items()}
    own = {"start": state.own_elements(info).start, "parts": shard | on_host(state.replicated_parts(info))}
    return {shard_label(state): parts.saved_fields(info, step) | own}


def _scaling_checksum(info: ParamInfo) -> int:
    return zlib.crc32(json.dumps(parts.describe_scaling(info.fp8), sort_keys=True).encode())


def _header(record: Record) -> Header | None:
    """AdamW casts the state that it loads to the parameter's dtype, which makes a header unusable."""
    header = record.get(OWN_KEY)
    is_intact = isinstance(header, torch.Tensor) and header.dtype == torch.float64
    return Header(*header.tolist()) if header is not None and is_intact else None


def _fp8_state(info: ParamInfo, record: Record, header: Header) -> dict[str, Any]:
    found = {
        key: part for key, part in record.items() if header.has_history or not key.startswith(AMAX_HISTORY)
    }
    is_same = header.scaling == _scaling_checksum(info)
    scaling = parts.describe_scaling(info.fp8) if is_same else None
    return {
        "scaling": scaling,
        "parts": found,
        "edit": (int(header.edited_values), int(header.edited_rounded)),
    }


def _labelled(value: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]] | None:
    return next(((key, value[key]) for key in value if str(key).startswith(LABEL_PREFIX)), None)


def _as_shard(value: Any) -> Any:
    if isinstance(value, Mapping) and (labelled := _labelled(value)):  # a ShardTensor from a file
        label, fields = labelled
        return StateShard(
            label=label, **{**fields, "region": (r := fields.get("region")) and Region.parse(r)}
        )
    return value.shard if isinstance(value, ShardTensor) else value


def _require_region(info: ParamInfo, value: StateShard | torch.Tensor) -> None:
    if isinstance(value, StateShard) and value.region != (region := Region.of(info.part)).if_cut:
        raise ConfigError(
            f"This state dict has {value.region or 'all'} of '{info.name}', and this rank holds {region}. "
            "Load each rank's own, with the same ranks. To move state to other tensor-parallel ranks, use "
            "save_checkpoint(), full_state_dict() or torch.distributed.checkpoint."
        )


def _require_shape(info: ParamInfo, shape: Any) -> None:
    if tuple(shape) != info.part.global_shape and not (info.param.dim() == 0 and math.prod(shape) == 1):
        raise ConfigError(
            f"'{info.name}' has shape {info.part.global_shape}, but its saved state has {tuple(shape)}. "
            "Load the state of the same model, with its parameters in the same order."
        )
