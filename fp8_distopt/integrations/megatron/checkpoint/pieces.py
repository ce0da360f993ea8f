"""One state tensor's entry in a sharded state dict, and this rank's elements in it after a load.

The entry is a dict in one of these forms:
    {(start, sizes, strides): box, ...}   Each box is that strided view of this rank's elements.
    {"whole": ..., "merge": function}     `merge(whole)` gives the tensor in the parameter's shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor

from fp8_distopt.optim.state.param_shard import ParamShard

Place = tuple[int, tuple[int, ...], tuple[int, ...]]


class LoadedBox(ShardedTensor):
    """A box to load, off the regular grid. Megatron can prepend an axis, to load a GPT into a hybrid model.

    For that it extends `axis_fragmentations`, which therefore cannot be None here.
    """

    has_regular_grid = False

    def validate_metadata_integrity(self) -> None:
        pass

    @property
    def prepend_axis_num(self) -> int:
        """Before 0.20, Megatron reads no such axes off the grid, so they become part of the data."""
        return 0

    @prepend_axis_num.setter
    def prepend_axis_num(self, count: int) -> None:
        self.local_shape: tuple[int, ...] = (1,) * count + self.local_shape
        self.data: Any = self.data.view(self.local_shape) if count else self.data


def box_to_load(
    key: str, dtype: torch.dtype, sizes: tuple[int, ...], shape: Any, offsets: Any, padded: bool = False
) -> ShardedTensor:
    """It holds zeros, which stay wherever a `padded` tensor, such as the vocabulary, was saved smaller."""
    data = torch.zeros(sizes, dtype=dtype, device="cpu")
    return LoadedBox(key, data, dtype, sizes, tuple(shape), tuple(offsets), (), allow_shape_mismatch=padded)


def whole_entry(whole: Any, merge: Callable[[Any], torch.Tensor]) -> dict[str, Any]:
    return {"whole": whole, "merge": LocalNonpersistentObject(merge)}


def is_complete(loaded: Any, shard: ParamShard) -> bool:
    """A load with a lenient `strict` setting drops the boxes whose keys the checkpoint lacks."""
    if torch.is_tensor(loaded):
        shard.require_shape(loaded)
        return True
    if "merge" in loaded:
        return "whole" in loaded
    is_loaded = all(map(torch.is_tensor, loaded.values()))
    return is_loaded and sum(math.prod(sizes) for _, sizes, _ in loaded) == shard.numel


def own_elements(loaded: torch.Tensor | Mapping[Any, Any], shard: ParamShard) -> torch.Tensor:
    """Return this rank's elements, flat. `loaded` may also be a tensor in the parameter's shape."""
    if isinstance(loaded, torch.Tensor):
        return shard.take(loaded)
    if "merge" in loaded:
        whole = loaded["merge"](loaded["whole"])
        return shard.take(whole).to(whole.dtype)
    dtype = next((box.dtype for box in loaded.values()), torch.float32)
    flat = torch.empty(shard.numel, dtype=dtype, device="cpu")
    for (start, sizes, strides), box in loaded.items():
        flat.as_strided(sizes, strides, start).copy_(box.reshape(sizes))
    return flat
