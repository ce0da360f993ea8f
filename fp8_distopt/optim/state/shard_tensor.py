"""`ShardTensor`: one rank's shard of a state tensor, which `torch.distributed.checkpoint` (DCP) can reshard.

A DTensor cannot describe it, because a shard is a range of the flattened tensor and may start within a row.
DCP sees that range as a few rectangular chunks of a floating-point tensor in the parameter's shape, so the
saved tensor does not depend on the layout, the memory order or the format that held it. For a DTensor
parameter, that shape is the global one, and the range is of the local tensor.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.wrapper_tensor import WrapperTensor
from fp8_distopt.optim.state.boxes import boxes_in_range, element_offset
from fp8_distopt.optim.state.parts import Parts, decode, in_chunks
from fp8_distopt.optim.state.regions import Overlap, Region
from fp8_distopt.runtime.torch_private import (
    TO_COPY_OP,
    make_wrapper_tensor,
    mutated_arguments,
    tree_leaves,
    tree_map_only,
)

LABEL_PREFIX = "shard "
_SINGLE_SHARD = f"{LABEL_PREFIX}0 of 1"

aten = torch.ops.aten
_BLANK_OPS = (aten.new_empty, aten.empty_like, aten.zeros_like)
_LOCAL_OPS = (aten.copy_, aten.fill_, aten.zero_, aten.ones_like, aten.full_like)
_LOCAL_TESTS = (aten.equal.default, aten.allclose.default, aten.all.default, aten.any.default)


@dataclass
class StateShard:
    """Elements `start` to `stop` of one state key, counted in the order of `strides`."""

    key: str
    label: str  # such as "shard 0 of 2"
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    stop: int
    parts: Parts  # in the optimizer's format, until something needs the values
    region: Region | None = None  # if `shape` is that of a tensor-parallel shard
    is_copy: bool = False  # another tensor-parallel rank saves these elements, perhaps in other ranges

    @property
    def global_shape(self) -> tuple[int, ...]:
        return self.shape if self.region is None else self.region.shape

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == math.prod(self.global_shape)

    @property
    def is_encoded(self) -> bool:
        return self.parts.keys() != {self.key}

    def values(self) -> torch.Tensor:
        """Return the flat values. From now on they replace the encoded parts, so writes to them count."""
        if self.is_encoded:
            self.parts = {
                self.key: decode(self.key, in_chunks(self.parts)).view(-1)[: self.stop - self.start]
            }
        return self.parts[self.key]

    def view(self, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
        first = element_offset(offsets, self.strides)
        return self.values()[first - self.start :].as_strided(sizes, self.strides)

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """Return the elements of a whole tensor that this shard covers."""
        flat = whole.new_empty(math.prod(self.shape))
        flat.as_strided(self.shape, self.strides).copy_(self.region.take(whole) if self.region else whole)
        return flat[self.start : self.stop]

    def boxes(self) -> list[Overlap]:
        """Return its boxes, where `theirs` are the offsets in the global shape."""
        whole, local = (
            Region.whole(self.global_shape),
            boxes_in_range(self.shape, self.strides, self.start, self.stop),
        )
        return [each for box in local for each in (self.region or whole).overlaps(whole, box)]

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> StateShard:
        return replace(self, parts={name: function(part) for name, part in self.parts.items()})


class ShardTensor(WrapperTensor):
    """Has the whole tensor's shape. Copies, comparisons and elementwise operations act on the shard."""

    shard: StateShard

    @staticmethod
    def __new__(cls, shard: StateShard) -> ShardTensor:
        part = next(iter(shard.parts.values()))
        dtype = torch.float32 if shard.is_encoded else part.dtype
        tensor = make_wrapper_tensor(cls, shard.global_shape, dtype=dtype, device=part.device)
        tensor.shard = shard
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardTensor({self.shard.label}, shape={self.shard.global_shape}, dtype={self.dtype})"

    def data_ptr(self) -> int:
        """DCP's asynchronous saves recognize a tensor without memory by this."""
        return 0

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardTensor:
        return ShardTensor(copy.deepcopy(self.shard, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if (label := self.shard.label) != _SINGLE_SHARD:
            warnings.warn(
                f"state_dict() is only this rank's part of the state ({label}), so every rank must save its "
                "own. For all of it, call save_checkpoint() or full_state_dict() on every rank.",
                stacklevel=1,
            )
        return OrderedDict, (), None, None, iter(self.as_plain_data().items())

    def as_plain_data(self) -> dict[str, Any]:
        """Return what a file holds in its place, which `torch.load(weights_only=True)` can read."""
        fields = dict(vars(self.shard))
        del fields["is_copy"]
        if (region := fields.pop("region")) is not None:
            fields["region"] = tuple(region)
        # The label is a key, so that a tool which merges the ranks' dicts cannot take one shard for another.
        return {fields.pop("label"): fields}

    # DCP's protocol for sharded tensors. It is imported late, because that takes a second.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [
            ChunkStorageMetadata(torch.Size(box.theirs), torch.Size(box.sizes)) for box in self.shard.boxes()
        ]

    def __create_write_items__(self, fqn: str, _tensor: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in ([] if self.shard.is_copy else self.__create_chunk_list__())
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        box = next(box for box in self.shard.boxes() if box.theirs == tuple(index.offset))
        return self.shard.view(box.ours, box.sizes)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        tensor, *others = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, ShardTensor))
        shard, keeps_dtype = tensor.shard, kwargs.get("dtype") in (None, tensor.dtype)
        if op.overloadpacket in (aten.detach, aten.alias):
            return cls(shard)
        # DCP's asynchronous saves stage a tensor with these two steps: they make a blank one, and fill it.
        if op.overloadpacket in _BLANK_OPS and keeps_dtype and args[1:] in ((), (list(tensor.shape),)):
            return cls(shard.map(lambda part: torch.zeros_like(part, device=kwargs.get("device"))))
        if op in (aten.clone.default, TO_COPY_OP) and keeps_dtype:
            return cls(shard.map(lambda part: part.to(kwargs.get("device"), copy=True)))

        def unwrap(arg: torch.Tensor) -> torch.Tensor:
            if is_whole:
                return arg.shard.view([0] * arg.dim(), arg.shape) if isinstance(arg, ShardTensor) else arg
            if isinstance(arg, ShardTensor):
                return arg.shard.values()
            return shard.take(arg) if arg.dim() else arg

        is_whole = all(each.shard.is_whole for each in (tensor, *others))
        written = [args[at] if at < len(args) else kwargs[name] for at, name in mutated_arguments(op)]
        is_elementwise = torch.Tag.pointwise in op.tags or op.overloadpacket in _LOCAL_OPS or op is TO_COPY_OP
        if not is_whole and not (
            (is_elementwise or op in _LOCAL_TESTS)
            and all(_place(other.shard) == _place(shard) for other in others)
            and all(isinstance(target, ShardTensor) for target in written)
        ):
            raise UsageError(
                f"{op} needs a whole tensor, but this state dict is {shard.label}. "
                "Call full_state_dict() on every rank."
            )
        inner_args, inner_kwargs = tree_map_only(torch.Tensor, unwrap, (args, kwargs))
        result = op(*inner_args, **inner_kwargs)
        if len(written) == 1:
            return written[0]
        if is_whole or op in _LOCAL_TESTS:
            return result
        return tree_map_only(torch.Tensor, lambda flat: cls(replace(shard, parts={shard.key: flat})), result)


# A save in another process, as `dcp.async_save` can start, must get a ShardTensor and not the plain data.
ForkingPickler.register(ShardTensor, lambda tensor: (ShardTensor, (tensor.shard,)))


def _place(shard: StateShard) -> tuple[object, ...]:
    return shard.shape, shard.strides, shard.start, shard.stop, shard.region
