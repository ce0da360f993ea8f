"""Dicts that adapt to the checkpoint which `dcp.load` is about to read into them.

`dcp.load` fills a state dict in place, and fails on any key that the checkpoint lacks. A checkpoint of AdamW
has no masters, one of another recipe has other FP8 scales, and one of release 0.1.0 has other keys.
DCP has no hook for that, so these dicts look at its metadata when its planner lists their items.
"""

from __future__ import annotations

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

import torch

from fp8_distopt.errors import CheckpointError
from fp8_distopt.optim.state.parts import OWN_KEY, REPLICATED
from fp8_distopt.optim.state.shard_tensor import ShardTensor
from fp8_distopt.runtime.torch_private import (
    dcp_helper_is_copying,
    dcp_saved_entries,
    register_dict_subclass,
    tree_map_only,
)

Lookup = Callable[[str], Any]  # DCP's metadata for one of the dict's keys, or None


class Template(dict[str, Any]):
    """Drops its `optional` keys if the checkpoint lacks them. It is pickled as an `OrderedDict`."""

    def __init__(self, items: Any = (), optional: Collection[str] = ()) -> None:
        super().__init__(items)
        self.optional = optional

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`cpu_offload` and `full_state_dict` rebuild each dict as a plain one, but pass bytes through."""
        return bytes if dcp_helper_is_copying() else type(self)

    def items(self) -> Any:
        if (saved := dcp_saved_entries(self)) is not None:
            self._adapt(saved)
        return super().items()

    def _adapt(self, saved: Lookup) -> None:
        for key in self.optional:
            if not isinstance(self.get(key), dict) and saved(key) is None:
                self.pop(key, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Template:
        clone = type(self)(copy.deepcopy(dict(self), memo))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, (), None, None, iter(super().items())


class RecordTemplate(Template):
    """One parameter's state. `labelled` is the same state, with the keys that release 0.1.0 saved.

    It takes those of `fp8_keys` that the checkpoint has, in their saved sizes.
    """

    def __init__(
        self,
        items: Any = (),
        optional: Collection[str] = (),
        labelled: dict[str, Any] | None = None,
        fp8_keys: Collection[str] = REPLICATED,
    ) -> None:
        super().__init__(items, optional)
        self.labelled, self.fp8_keys = labelled or {}, fp8_keys

    def _adapt(self, saved: Lookup) -> None:
        if any(saved(f"{label}.start") is not None for label in self.labelled):
            self.clear()
            self.update(tree_map_only(torch.Tensor, _allocated, self.labelled))
            for label in self.labelled:  # other buckets gave this rank another shard
                parts = self[label]["parts"]
                for name, part in parts.items():
                    if (entry := saved(f"{label}.parts.{name}")) is not None and entry.size != part.shape:
                        parts[name] = part.new_empty(entry.size)
            return
        if all(saved(key) is None for key in self):
            return  # DCP reports the missing keys, unless the load may be partial
        super()._adapt(saved)
        if OWN_KEY in self:  # a header that torch's optimizer has cast must not come back as FP64
            self[OWN_KEY] = self[OWN_KEY].to(saved(OWN_KEY).properties.dtype)
        for name in self.fp8_keys:
            self.pop(name, None)
            if (entry := saved(name)) is not None:
                self[name] = torch.zeros(entry.size, dtype=entry.properties.dtype, device="cpu")
        for key, value in dict(self).items():
            if not isinstance(value, torch.Tensor) or (entry := saved(key)) is None:
                continue
            if value.numel() == 1 == math.prod(entry.size) and value.shape != entry.size:  # a 0-d parameter
                self[key] = torch.zeros(entry.size, dtype=value.dtype, device="cpu")
            elif value.shape == entry.size:
                _require_saved(key, value, entry)


def _allocated(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor


def _require_saved(key: str, tensor: torch.Tensor, entry: Any) -> None:
    """DCP would leave the elements that no rank has saved as they are."""
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    if isinstance(tensor, ShardTensor):
        reads = create_read_items_for_chunk_list(key, entry, tensor.__create_chunk_list__())
        count, needed = sum(math.prod(r.lengths) for r in reads), tensor.shard.stop - tensor.shard.start
    else:
        count, needed = sum(math.prod(chunk.sizes) for chunk in entry.chunks), tensor.numel()
    if count < needed:
        raise CheckpointError(
            f"The checkpoint holds only part of a parameter's {key!r}, because not all of the optimizer's "
            "ranks took part in dcp.save(). Load another checkpoint."
        )


for _kind in (Template, RecordTemplate):
    register_dict_subclass(_kind)
