"""Delayed scaling's scales and amaxes in a checkpoint. They belong to shards, so they fit only one layout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedObject

from fp8_distopt.integrations.megatron.checkpoint.sections import Entry
from fp8_distopt.optim.chain import ChainedOptimizer
from fp8_distopt.optim.state.parts import Parts

KEY = "fp8_distopt_amax_histories"  # in the state dict, and in the metadata with the layout as its value
_SIZES = ("tensor_model", "pipeline_model", "virtual_pipeline_model", "expert_model", "expert_tensor")


def scaling_states(entries: Iterable[Entry]) -> dict[str, Parts]:
    return {entry.name: found for entry in entries if (found := entry.shard.scaling())}


def sharded_histories(
    chain: ChainedOptimizer, chunk: Any, entries: Sequence[Entry], is_loading: bool, metadata: dict[str, Any]
) -> dict[str, Any]:
    """Collective. Wrap the histories in a ShardedObject. Empty if there are none, or the layout changed."""
    config, own = chunk.config, {}
    layout = [dist.get_world_size(), *(getattr(config, f"{name}_parallel_size") for name in _SIZES)]
    if not is_loading:
        own = scaling_states(entries)
        metadata.pop(KEY, None)
        if chain.on_any_rank(bool(own)):
            metadata[KEY] = layout
    if metadata.get(KEY) != layout:
        return {}
    data = {"place": _place(chunk), "layers": own}
    return {KEY: ShardedObject(f"optimizer.{KEY}", data, (dist.get_world_size(),), (dist.get_rank(),))}


def loaded_histories(chunk: Any, section: Mapping[str, Any]) -> dict[str, Parts]:
    """Return them by parameter name, or nothing if the ranks are now in another order."""
    saved = section.get(KEY)
    return saved["layers"] if saved and saved.get("place") in (None, _place(chunk)) else {}


def usable(entry: Entry, saved: Mapping[str, Parts]) -> Parts:
    """Return a weight's saved scale and history, if it still has the same kind of delayed scaling."""
    found = saved.get(entry.name)
    return found if found and found.keys() == entry.shard.scaling().keys() else {}


def _place(chunk: Any) -> list[int]:
    return [group.rank() for group in (chunk.tp_group, chunk.pp_group, chunk.ep_group)]
