"""Plans a load from the checkpoint's index, for the layouts that only Megatron's optimizers write.

Megatron asks an optimizer what to load without telling it where from. So `sharded_state_dict` returns a
factory, which `dist_checkpointing.load` builds once the directory is known. The bucket sizes, the dtypes and
the spelling of the keys then come from the checkpoint, and not from this run's flags or Megatron's release.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import _get_filesystem_reader
from megatron.core.process_groups_config import ProcessGroupCollection

from fp8_distopt.errors import ConfigError
from fp8_distopt.integrations.megatron.checkpoint import buffers, model_space
from fp8_distopt.integrations.megatron.checkpoint.pieces import box_to_load, whole_entry
from fp8_distopt.integrations.megatron.checkpoint.sections import (
    START_AFRESH,
    STATE_KEYS,
    Entry,
    Section,
    misfit,
    saved_sections,
)
from fp8_distopt.optim.chain import ChainedOptimizer
from fp8_distopt.runtime.tensors import contiguous_strides

_BY_POSITION = re.compile(r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.(.+)")
_BUCKET = re.compile(r"gbuf_idx_(\d+)\.dtype_(.+)\.bucket_idx_(\d+)\.param")

Index = Mapping[str, Any]  # torch's metadata for each saved key


def index_being_loaded() -> Index | None:
    """Return the index of the checkpoint that `dist_checkpointing.load` is loading, if that is running."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(serialization) and frame.f_code.co_name == "load":
            return (
                _get_filesystem_reader(frame.f_locals["checkpoint_dir"]).read_metadata().state_dict_metadata
            )
    return None


def is_by_position(index: Index) -> bool:
    return any(map(_BY_POSITION.fullmatch, index))


def plan_by_position(index: Index, chain: ChainedOptimizer, chunks: Sequence[Any]) -> dict[int, Any]:
    """Return what to load from `dp_reshardable` or `dp_zero_gather_scatter`, by section."""
    # By section, then by the model-parallel rank that saved it, then by the rest of the key.
    keys: dict[int, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_BY_POSITION.fullmatch, index)):
        keys[int(match[1] or 0)][int(match[2])][match[3]] = match[0]
    plan = {}
    for number, section in enumerate(saved_sections(chain, chunks, max(keys) + 1)):
        group = _model_parallel_group(chunks[0], section)
        if len(keys[number]) != group.size():
            raise misfit(f"it was saved by {len(keys[number])} model-parallel rank(s), not {group.size()}")
        own = keys[number][group.rank()]
        plan[number] = _objects(own, section.data_parallel_group.rank())
        if "param_state" in plan[number]:
            plan[number]["buffers"] = plan[number].pop("param_state")
        else:
            plan[number]["param_state"] = _buckets(section, own, index)
    return plan


def plan_by_key(
    index: Index | None, sections: Sequence[Section], templates: Mapping[int, Any]
) -> dict[int, Any]:
    """Return what to load from `fully_reshardable`, or from an optimizer that was not distributed."""
    prefixes = {key.partition("optimizer.state.")[0] for key in index or () if "optimizer.state." in key}
    plan = {}
    for number, section in enumerate(sections):
        prefix = "" if prefixes == {""} or len(sections) == 1 else f"chained_{number}."
        tensors = {}
        for entry in section.entries:
            template = model_space.template_of(entry, templates)
            tensors[entry.name] = _by_key(entry, template, f"{prefix}optimizer.state.", index)
        plan[number] = {"param_state": tensors}
    return plan


def _by_key(entry: Entry, template: Any, prefix: str, index: Index | None) -> dict[str, Any]:
    def find(*keys: str) -> Any:
        for key in keys:
            wanted = model_space.tensor_to_load(entry, template, f"{prefix}{key}.")
            boxes = [leaf for leaf in nested_values(wanted) if isinstance(leaf, ShardedTensor)]
            if index is None or all(box.key in index for box in boxes):
                return wanted
        return None

    found = {
        "param": find("param", "fp32_param"),
        "exp_avg": find("exp_avg"),
        "exp_avg_sq": find("exp_avg_sq"),
    }
    if found["param"] is None and entry.param.dtype == torch.float32:  # such a weight is its own master
        found["param"] = LocalNonpersistentObject(None)
    if missing := [key for key, wanted in found.items() if wanted is None]:
        raise ConfigError(
            f"The checkpoint has no {missing[0]!r} for '{entry.name}'. Load one that Adam saved for the same "
            f"model, or {START_AFRESH}."
        )
    return found


def _model_parallel_group(chunk: Any, section: Section) -> Any:
    name = "tp_ep_pp" if section.has_experts else "mp"
    given = getattr(chunk.given_groups, name, None)
    return given or getattr(ProcessGroupCollection.use_mpu_process_groups([name]), name)


def _objects(own: Mapping[str, str], replica: int) -> dict[str, Any]:
    """Request all of them, such as the groups and the loss scale, so that a strict load misses none."""
    return {
        rest.partition("/")[0]: ShardedObject.empty_from_unique_key(key, replica)
        for rest, key in own.items()
        if "/" in rest
    }


def _buckets(section: Section, own: Mapping[str, str], index: Index) -> dict[str, Any]:
    dtypes: dict[int, str] = {}
    prefixes: dict[int, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_BUCKET.fullmatch, own)):
        dtypes[int(match[1])] = match[2]
        prefixes[int(match[1])][int(match[3])] = own[match[0]].removesuffix("param")
    tensors = {}
    for number, buffer in enumerate(buffers.saved_buffers(section, [dtypes[n] for n in sorted(dtypes)])):
        in_order = [prefix for _, prefix in sorted(prefixes[number].items())]
        saved = [index[f"{prefix}param"] for prefix in in_order]
        sizes = [bucket.size[0] for bucket in saved]
        # Megatron saves each parameter apart, so its ends show in the index.
        edges = [{chunk.offsets[0] for chunk in bucket.chunks} | {bucket.size[0]} for bucket in saved]
        for entry, (bucket, offset) in zip(buffer.entries, buffers.positions(buffer, sizes), strict=True):
            if not {offset, offset + entry.param.numel()} <= edges[bucket]:
                raise misfit(f"a tensor of another size is in the place of '{entry.name}'")
            tensors[entry.name] = {
                key: _range(entry, in_order[bucket] + key, offset, index) for key in STATE_KEYS
            }
    return tensors


def _range(entry: Entry, key: str, offset: int, index: Index) -> dict[Any, Any]:
    if key not in index:
        raise ConfigError(f"The checkpoint has no '{key}'. Load one that Adam saved, or {START_AFRESH}.")
    shard, shape, saved = entry.shard, entry.param.shape, index[key]
    dtype = torch.int16 if saved.properties.dtype == torch.int16 else torch.float32
    if shard.strides != contiguous_strides(shape):  # Megatron's buffers are in row-major order
        whole = box_to_load(key, dtype, (shape.numel(),), saved.size, (offset,))
        return whole_entry(whole, lambda flat: flat.view(shape))
    box = box_to_load(key, dtype, (shard.numel,), saved.size, (offset + shard.elements.start,))
    return {(0, (shard.numel,), (1,)): box} if shard.numel else {}
