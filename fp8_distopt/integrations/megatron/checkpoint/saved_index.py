"""Plans a load from the checkpoint's index, for the layouts that only Megatron's optimizers write.

Megatron asks an optimizer what to load without telling it where from. So `sharded_state_dict` returns a
factory, which `dist_checkpointing.load` builds once the directory is known. The bucket sizes, the dtypes and
the spelling of the keys then come from the checkpoint, and not from this run's flags or Megatron's release.
"""

from __future__ import annotations

import itertools
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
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
    Entry,
    Section,
    entries_of,
    misfit,
    only_of,
    saved_sections,
    sections_of,
)
from fp8_distopt.optim.chain import ChainedOptimizer
from fp8_distopt.runtime.tensors import contiguous_strides

_BY_POSITION = re.compile(r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.(.+)")
_BY_KEY = "optimizer.state."
_BUCKET = re.compile(r"gbuf_idx_(\d+)\.dtype_(.+)\.bucket_idx_(\d+)\.param")

Index = Mapping[str, Any]  # torch's metadata for each saved key
_KeysByRank = Mapping[int, Mapping[str, str]]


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


def has_muon(index: Index) -> bool:
    return any(f"{_BY_KEY}momentum_buffer." in key for key in index)


def algorithms_in(index: Index) -> set[str]:
    """Tell the optimizers that saved a checkpoint by the names of their state tensors."""
    parts = {part for key in index if "optimizer." in key for part in key.split(".")}
    scalar = {"adam"} if "exp_avg_sq" in parts else {"lion"} if "exp_avg" in parts else set()
    return scalar | {"muon"} if has_muon(index) else scalar


def plan_by_position(index: Index, chain: ChainedOptimizer, chunks: Sequence[Any]) -> dict[int, Any]:
    """Return what to load from `dp_reshardable` or `dp_zero_gather_scatter`, by section."""
    # By section, then by the model-parallel rank that saved it, then by the rest of the key.
    keys: dict[int, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_BY_POSITION.fullmatch, index)):
        keys[int(match[1] or 0)][int(match[2])][match[3]] = match[0]
    plan = {}
    for number, (section, by_rank) in enumerate(_with_sections(keys, index, chain, chunks)):
        group = _model_parallel_group(chunks[0], section)
        if len(by_rank) != group.size():
            raise misfit(f"it was saved by {len(by_rank)} model-parallel rank(s), not {group.size()}")
        own = by_rank[group.rank()]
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
    prefixes = {key.partition(_BY_KEY)[0] for key in index or () if _BY_KEY in key}
    plan = {}
    for number, section in enumerate(sections):
        own = ["" if prefixes == {""} or len(sections) == 1 else f"chained_{number}."]
        if index is not None and has_muon(index):  # Megatron chains Muon's optimizers in another order
            own = sorted(prefixes)
        plan[number] = {
            "param_state": {
                entry.name: _by_key(entry, model_space.template_of(entry, templates), own, index)
                for entry in section.entries
            }
        }
    return plan


def _with_sections(
    keys: Mapping[int, _KeysByRank], index: Index, chain: ChainedOptimizer, chunks: Sequence[Any]
) -> Iterator[tuple[Section, _KeysByRank]]:
    """Beside layer-wise Muon, only the other parameters are saved by position."""
    if not has_muon(index):
        return ((s, keys[n]) for n, s in enumerate(saved_sections(chain, chunks, max(keys) + 1)))
    sections = only_of(sections_of(chain, chunks, first_is_apart=False), muon=False)
    if len(sections) != len(keys):
        raise misfit(f"it has {len(keys)} optimizer(s) beside Muon, and this job has {len(sections)}")
    return zip(sections, (keys[number] for number in sorted(keys)), strict=True)


def require_same_rules(index: Index, sections: Sequence[Section], templates: Mapping[int, Any]) -> None:
    """Raise if a parameter was saved with the state of another algorithm than it has now."""
    prefixes = ["", *(f"chained_{number}." for number in range(len(sections)))]
    for entry in entries_of(sections):
        find = partial(_find, entry, model_space.template_of(entry, templates), prefixes, index)
        if find("param") is not None and any(find(slot) is None for slot in entry.shard.slots):
            raise ConfigError(
                f"'{entry.name}' has Muon in only one of the saved run and this one. Keep the saved run's "
                f"--moe-router-skip-muon (in Bridge, model.moe_router_skip_muon), or {START_AFRESH}."
            )


def _find(entry: Entry, template: Any, prefixes: Sequence[str], index: Index | None, *keys: str) -> Any:
    for prefix, key in itertools.product(prefixes, keys):
        wanted = model_space.tensor_to_load(entry, template, f"{prefix}{_BY_KEY}{key}.")
        boxes = [leaf for leaf in nested_values(wanted) if isinstance(leaf, ShardedTensor)]
        if index is None or all(box.key in index for box in boxes):
            return wanted
    return None


def _by_key(entry: Entry, template: Any, prefixes: Sequence[str], index: Index | None) -> dict[str, Any]:
    find = partial(_find, entry, template, prefixes, index)
    found = {"param": find("param", "fp32_param")} | {slot: find(slot) for slot in entry.shard.slots}
    if found["param"] is None and entry.param.dtype == torch.float32:  # such a weight is its own master
        found["param"] = LocalNonpersistentObject(None)
    if missing := [key for key, wanted in found.items() if wanted is None]:
        raise ConfigError(
            f"The checkpoint has no {missing[0]!r} for '{entry.name}'. Load one that the same optimizer "
            f"saved for the same model, or {START_AFRESH}."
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
                key: _range(entry, in_order[bucket] + key, offset, index) for key in entry.state_keys
            }
    return tensors


def _range(entry: Entry, key: str, offset: int, index: Index) -> dict[Any, Any]:
    if key not in index:
        raise ConfigError(
            f"The checkpoint has no '{key}'. Load one that the same optimizer saved, or {START_AFRESH}."
        )
    shard, shape, saved = entry.shard, entry.param.shape, index[key]
    dtype = torch.int16 if saved.properties.dtype == torch.int16 else torch.float32
    if shard.strides != contiguous_strides(shape):  # Megatron's buffers are in row-major order
        whole = box_to_load(key, dtype, (shape.numel(),), saved.size, (offset,))
        return whole_entry(whole, lambda flat: flat.view(shape))
    box = box_to_load(key, dtype, (shard.numel,), saved.size, (offset + shard.elements.start,))
    return {(0, (shard.numel,), (1,)): box} if shard.numel else {}
