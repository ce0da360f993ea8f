"""A parameter's state outside the buckets: named flat parts, in the formats that held it, with no padding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fp8_distopt.fp8.foreign import ForeignScaling
from fp8_distopt.kernels import formats
from fp8_distopt.kernels.interface import Shard
from fp8_distopt.kernels.reference import state
from fp8_distopt.layout import CHUNK
from fp8_distopt.precision import SCALED_FORMATS
from fp8_distopt.recipes import DelayedScaling, Recipe
from fp8_distopt.runtime.bits import bitcast

Parts = dict[str, torch.Tensor]

# The parts that may hold each quantity. "value" is a tensor that has no state.
QUANTITIES = {
    "master": ("master", "master_scales", "weight", "remainder", "value"),
    "exp_avg": ("exp_avg", "exp_avg_scales"),
    "exp_avg_sq": ("exp_avg_sq", "exp_avg_sq_scales"),
}
# Every rank holds these whole.
FP8_SCALE, AMAX_HISTORY = REPLICATED = ("fp8_scale", "amax_history")

_SCALE_COLUMNS = {"master": formats.MASTER, "exp_avg": formats.EXP_AVG, "exp_avg_sq": formats.EXP_AVG_SQ}
_TO_NEAREST = -(2**31)  # the noise that stands for one half


class Piece(NamedTuple):
    """Some of a part's `total` elements. `get` may have to compute them, so it is called late."""

    span: slice
    total: int
    dtype: torch.dtype
    get: Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Saved:
    """One tensor's saved state. Its parts list the elements in the order that `strides` gives."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    step: int
    scaling: dict[str, Any] | None
    dtypes: Mapping[str, torch.dtype]
    read: Callable[[Mapping[str, slice]], Parts]

    @classmethod
    def of(cls, parts: Parts, start: int = 0, **fields: Any) -> Saved:
        """From parts in memory, which begin at element `start`."""

        def read(wanted: Mapping[str, slice]) -> Parts:
            found = {}
            for name, span in wanted.items():
                first = span_of(name, slice(start, start)).start
                shifted = span if name in REPLICATED else slice(span.start - first, span.stop - first)
                found[name] = parts[name].reshape(-1)[shifted]
            return found

        return cls(dtypes={name: part.dtype for name, part in parts.items()}, read=read, **fields)

    @property
    def everything(self) -> slice:
        return slice(0, math.prod(self.shape))

    def has(self, quantity: str) -> bool:
        return any(name in self.dtypes for name in QUANTITIES[quantity])

    def is_ordered_as(self, strides: tuple[int, ...]) -> bool:
        dimensions = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or ours == theirs for size, ours, theirs in dimensions)

    def spans(self, names: Iterable[str], elements: slice) -> dict[str, slice]:
        return {name: span_of(name, elements) for name in names if name in self.dtypes}

    def whole(self, quantity: str) -> torch.Tensor:
        """Decoded, in the tensor's shape."""
        flat = self.read(self.spans(QUANTITIES[quantity], self.everything))
        values = flat["value"] if "value" in flat else decode(quantity, in_chunks(flat)).view(-1)
        return values.as_strided(self.shape, self.strides)


def span_of(name: str, elements: slice) -> slice:
    """The stretch of a part that belongs to these elements, which start on a chunk."""
    if name in REPLICATED:
        return slice(None)
    return slice(elements.start // CHUNK, -(-elements.stop // CHUNK)) if _is_scales(name) else elements


def describe_scaling(recipe: Recipe | None) -> dict[str, Any] | None:
    """All that an FP8 weight's scale depends on."""
    if recipe is None:
        return None
    block = recipe.weight_block and list(recipe.weight_block)
    scaling = {"format": recipe.weight.name, "block": block, "delayed": isinstance(recipe, DelayedScaling)}
    if isinstance(recipe, ForeignScaling) and not recipe.is_like_ours:
        rule = {"power_of_two": recipe.power_of_two, "least_amax": recipe.least_amax}
        return scaling | rule | {"delayed": recipe.dictated}
    return scaling


def stored_parts(shard: Shard, chunks: slice) -> Parts:
    """Views of a shard, with one row per chunk."""
    parts = {"exp_avg": shard.state[0][chunks], "exp_avg_sq": shard.state[1][chunks]}
    if shard.master.dtype == torch.int16 and shard.fp8_format is None:
        parts |= {"weight": shard.weight[chunks], "remainder": shard.master[chunks]}
    else:
        parts["master"] = shard.master[chunks]
    for name, column in _SCALE_COLUMNS.items():
        if name in parts and not parts[name].is_floating_point():
            parts[f"{name}_scales"] = shard.state_scales[chunks, column : column + 1]
    return parts


def on_host(parts: Parts) -> Parts:
    return {name: part.to("cpu", copy=True) for name, part in parts.items()}


def in_chunks(flat: Parts) -> Parts:
    return {
        name: part.view(-1, 1) if _is_scales(name) else F.pad(part, (0, -len(part) % CHUNK)).view(-1, CHUNK)
        for name, part in flat.items()
    }


def decode(quantity: str, parts: Parts) -> torch.Tensor:
    """In FP32 or FP64, from that quantity's parts in chunks."""
    if "remainder" in parts:
        return state.join(parts["weight"], parts["remainder"])
    values = parts["value"] if "value" in parts else parts[quantity]
    if (scales := parts.get(f"{quantity}_scales")) is not None:
        return state.decode_scaled(SCALED_FORMATS[values.dtype], values, scales)
    return values.to(torch.promote_types(values.dtype, torch.float32))


def encode(quantity: str, values: torch.Tensor, like: Parts) -> Parts:
    """Rounds chunks to nearest, into the format of that quantity's parts `like`."""
    if "remainder" in like:
        weight, remainder = state.split(state.step_off_ties(values.float()))
        return {"weight": weight, "remainder": remainder}
    if like[quantity].is_floating_point():
        return {quantity: values.to(like[quantity].dtype)}
    codes, scales = state.encode_scaled(
        SCALED_FORMATS[like[quantity].dtype],
        values.float(),
        values.new_full((), _TO_NEAREST, dtype=torch.int32),
    )
    return {quantity: codes, f"{quantity}_scales": _exact_scales(codes, scales, values)}


def _exact_scales(codes: torch.Tensor, scales: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Values that were decoded from this format give their scale back only to within two ulps."""
    bits = bitcast(scales, torch.int32)
    for ulps in (2, -2, 1, -1, 0):
        candidates = bitcast(bits + ulps, torch.float32)
        is_exact = (state.decode_scaled(SCALED_FORMATS[codes.dtype], codes, candidates) == values).all(
            dim=1, keepdim=True
        )
        scales = torch.where(is_exact, candidates, scales)
    return scales


def _is_scales(name: str) -> bool:
    return name.endswith("_scales")
