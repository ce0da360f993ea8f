"""The state of delayed scaling that a model's own state dict lacks. It fits only one parallel layout.

"layers"    By parameter, the scale that an FP8 weight was cast with, and its amax history if this package
            keeps that. A saved weight is dequantized, and Transformer Engine has moved on to a new scale.
"pending"   By Transformer Engine layer, the amaxes that it has recorded and not yet all-reduced: those of
            the step's cast and of an evaluation. They differ between ranks, and Megatron saves one rank's.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedObject

from fp8_distopt.integrations.megatron.checkpoint.sections import Entry, unwrapped
from fp8_distopt.optim.chain import ChainedOptimizer
from fp8_distopt.optim.state.parts import Parts, on_host

KEY = "fp8_distopt_amax_histories"  # in the state dict, and in the metadata with the layout as its value
_SIZES = ("tensor_model", "pipeline_model", "virtual_pipeline_model", "expert_model", "expert_tensor")


def scaling_states(entries: Iterable[Entry]) -> dict[str, Parts]:
    return {entry.name: found for entry in entries if (found := entry.shard.scaling())}


def pending_of_replicas(chunks: Sequence[Any]) -> Parts:
    """Collective. For a file that serves all data-parallel ranks, take the maximum that they would take."""
    group = chunks[0].dp_cp_group
    each: list[Any] = [None] * group.size()
    dist.all_gather_object(each, on_host(_pending(chunks)), group=group)
    largest: Parts = {}
    for name, amaxes in (item for pending in each for item in pending.items()):
        largest[name] = largest.get(name, amaxes).maximum(amaxes)
    return largest


def sharded_histories(
    chain: ChainedOptimizer,
    chunks: Sequence[Any],
    entries: Sequence[Entry],
    is_loading: bool,
    metadata: dict[str, Any],
) -> dict[str, Any]:
    """Collective. Wrap this rank's state in a ShardedObject. Empty without any, or in another layout."""
    config, own = chunks[0].config, {}
    layout = [dist.get_world_size(), *(getattr(config, f"{name}_parallel_size") for name in _SIZES)]
    if not is_loading:
        own = {"layers": scaling_states(entries), "pending": on_host(_pending(chunks))}
        metadata.pop(KEY, None)
        if chain.on_any_rank(any(own.values())):
            metadata[KEY] = layout
    if metadata.get(KEY) != layout:
        return {}
    data = own | {"place": _place(chunks[0])}
    return {KEY: ShardedObject(f"optimizer.{KEY}", data, (dist.get_world_size(),), (dist.get_rank(),))}


class LoadedHistories:
    """What the sections hold under `KEY`, unless the ranks are now in another order."""

    def __init__(self, chunks: Sequence[Any], sections: Iterable[Mapping[Any, Any]]) -> None:
        self._chunks = chunks
        self._layers: dict[str, Parts] = {}
        self._pending: Parts = {}
        for saved in filter(None, (section.get(KEY) for section in sections)):
            if saved.get("place") in (None, _place(chunks[0])):
                self._layers |= saved["layers"]
                self._pending |= saved.get("pending", {})

    def parts_of(self, entry: Entry) -> Parts:
        """Return a weight's scale and history, if it still has the same kind of delayed scaling."""
        found = self._layers.get(entry.name)
        return found if found and found.keys() == entry.shard.scaling().keys() else {}

    def restore_pending(self) -> None:
        for name, amaxes in _pending(self._chunks).items():
            if (saved := self._pending.get(name)) is not None and saved.shape == amaxes.shape:
                amaxes.copy_(saved)


def _pending(chunks: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Return views of the newest row of each layer's history. Each backward all-reduces its own amaxes."""
    found = {}
    for number, chunk in enumerate(chunks):
        for name, module in chunk.named_modules():
            state = vars(module).get("fp8_meta", {}).get("scaling_fwd")
            if (history := getattr(state, "amax_history", None)) is not None:
                found[f"{number}.{unwrapped(name)}"] = history[0]
    return found


def _place(chunk: Any) -> list[int]:
    return [group.rank() for group in (chunk.tp_group, chunk.pp_group, chunk.ep_group)]
