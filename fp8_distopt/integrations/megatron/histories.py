"""Delayed scaling's amax histories in a checkpoint. They belong to shards, so they fit only one layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedObject

if TYPE_CHECKING:
    from fp8_distopt.integrations.megatron.optimizer import MegatronOptimizer

KEY = "fp8_distopt_amax_histories"  # in the state dict, and in the metadata with the layout as its value
_SIZES = ("tensor_model", "pipeline_model", "virtual_pipeline_model", "expert_model", "expert_tensor")


def sharded_histories(
    optimizer: MegatronOptimizer,
    params: Mapping[str, torch.Tensor],
    is_loading: bool,
    metadata: dict[str, Any],
) -> dict[str, Any]:
    """Collective. Empty if there are none to save, or none that this layout can load."""
    adam, config, own = optimizer.optimizer, optimizer.model_chunks[0].config, {}
    layout = [dist.get_world_size(), *(getattr(config, f"{name}_parallel_size") for name in _SIZES)]
    if not is_loading:
        own = {name: found for name, p in params.items() if (found := adam.part_of(p).scaling_state(p))}
        metadata.pop(KEY, None)
        if adam.anywhere(bool(own)):
            metadata[KEY] = layout
    if metadata.get(KEY) != layout:
        return {}
    data = {"place": _place(optimizer), "layers": own}
    return {KEY: ShardedObject(f"optimizer.{KEY}", data, (dist.get_world_size(),), (dist.get_rank(),))}


def loaded_histories(optimizer: MegatronOptimizer, section: Mapping[str, Any]) -> dict[str, Any]:
    """By parameter name. None fit if the ranks are now in another order."""
    saved = section.get(KEY)
    return saved["layers"] if saved and saved["place"] == _place(optimizer) else {}


def _place(optimizer: MegatronOptimizer) -> list[int]:
    chunk = optimizer.model_chunks[0]
    return [group.rank() for group in (chunk.tp_group, chunk.pp_group, chunk.ep_group)]
