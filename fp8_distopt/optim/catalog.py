"""The optimizer's parameters: their names, their kinds, and the checks they must pass."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.fp8.foreign import ForeignStorage
from fp8_distopt.fp8.lookup import foreign_obstacle, foreign_storage_of
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.transformer_engine import mark_obstacle
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim.marks import Section
from fp8_distopt.precision import FLOAT_FORMATS, Format, Formats, resolve_precision
from fp8_distopt.recipes import MX_BLOCK, Block, Fp8Format, Recipe
from fp8_distopt.runtime.tensors import (
    contiguous_strides,
    is_dense,
    is_ordinary,
    overlapping_pairs,
    with_strides,
)

TRAINABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class Kind:
    """What the parameters of one bucket have in common."""

    dtype: torch.dtype  # as stored: uint8 for FP8
    formats: Formats | None  # None if frozen
    fp8_format: Fp8Format | None = None
    block: Block | None = None
    own_scales: bool = False  # no block crosses a chunk, so each rank scales its shard alone
    section: Section = field(default_factory=Section)
    foreign: bool = False  # another library's FP8 tensors

    @property
    def trainable(self) -> bool:
        return self.formats is not None

    def __str__(self) -> str:
        stored = self.fp8_format.name if self.fp8_format else str(self.dtype).removeprefix("torch.")
        return stored if self.trainable else f"frozen {stored}"


@dataclass(frozen=True, eq=False)
class Entry:
    """`index` counts through the groups, as in a torch optimizer's state dict."""

    index: int
    name: str
    param: torch.Tensor
    group: int
    kind: Kind
    strides: tuple[int, ...]
    form: tuple[torch.dtype, tuple[int, ...], torch.device]
    foreign: ForeignStorage | None = None

    @property
    def fp8(self) -> Fp8Storage | None:
        return self.param.fp8 if isinstance(self.param, Fp8Weight) else self.foreign

    @property
    def recipe(self) -> Recipe | None:
        return None if self.fp8 is None else self.fp8.recipe

    def require_unchanged(self) -> None:
        if (now := _form(self.param)) != self.form:
            was, became = (f"{dtype} {shape} on {device}" for dtype, shape, device in (self.form, now))
            raise UsageError(
                f"'{self.name}' was {was} when the optimizer was built, and is now {became}. "
                "Convert the model first and build the optimizer afterwards."
            )

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        """`flat`, which has one element for each of the parameter's, in the parameter's shape."""
        return with_strides(flat, self.param.shape, self.strides)


def list_entries(
    groups: Sequence[dict[str, Any]],
    model: nn.Module | None,
    stateful: Collection[int] = (),
    sections: Mapping[int, Section] | None = None,
) -> list[Entry]:
    """Parameters whose ids are in `stateful` get state even if they are frozen. `sections` is by id too."""
    names = {id(param): name for name, param in model.named_parameters()} if model is not None else {}
    entries: list[Entry] = []
    for number, group in enumerate(groups):
        for param, given in zip(
            group["params"], group.get("param_names", itertools.repeat("")), strict=False
        ):
            name = names.get(id(param)) or given or f"parameter {len(entries)}"
            foreign = foreign_storage_of(param)
            kind = _kind(param, foreign, group, param.requires_grad or id(param) in stateful)
            if sections:
                kind = replace(kind, section=sections[id(param)])
            entries.append(
                Entry(len(entries), name, param, number, kind, _dense_strides(param), _form(param), foreign)
            )
    return entries


def arrival_order(entries: Sequence[Entry], model: nn.Module | None) -> list[int]:
    """Gradients mostly arrive in the reverse of the order in which a model defines its parameters."""
    position = {id(param): i for i, param in enumerate(model.parameters())} if model is not None else {}
    return sorted(
        range(len(entries)), key=lambda i: (position.get(id(entries[i].param), -1), i), reverse=True
    )


def check_entries(entries: Sequence[Entry], model: nn.Module | None) -> None:
    if model is not None and any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules()):
        raise ConfigError(
            "The model is wrapped in DistributedDataParallel, which would reduce the gradients a second "
            "time. Remove the wrapper: DistributedAdam does its work."
        )
    seen: set[int] = set()
    for entry in entries:
        if problem := _problem(entry, entries[0], seen):
            raise ConfigError(f"'{entry.name}' {problem}")
        seen.add(id(entry.param))
    # Packing would silently untie them.
    for first, second in overlapping_pairs([entry.param for entry in entries]):
        raise ConfigError(
            f"'{entries[first].name}' and '{entries[second].name}' are different parameters on the same "
            "memory. To tie them, assign one Parameter to both places."
        )


def describe(entry: Entry) -> str:
    recipe = f", {entry.recipe}" if entry.recipe else ""
    shape = f"shape {entry.form[1]}, strides {entry.strides}"
    section = f", {entry.kind.section}" if any(entry.kind.section) else ""
    return f"'{entry.name}' ({entry.kind}, {shape}, group {entry.group}{recipe}{section})"


def _kind(
    param: torch.Tensor, foreign: ForeignStorage | None, group: dict[str, Any], trainable: bool
) -> Kind:
    fp8 = param.fp8 if isinstance(param, Fp8Weight) else foreign
    stored = param.dtype if fp8 is None else torch.uint8
    formats = (
        resolve_precision(group["precision"]).formats(
            Format.FP8 if fp8 else FLOAT_FORMATS.get(stored, Format.FP32)
        )
        if trainable
        else None
    )
    if fp8 is None:
        return Kind(stored, formats)
    recipe = fp8.recipe
    own_scales = recipe.weight_block == MX_BLOCK and param.shape[1] % MX_BLOCK.columns == 0
    return Kind(stored, formats, recipe.weight, recipe.weight_block, own_scales, foreign=foreign is not None)


def _problem(entry: Entry, first: Entry, seen: set[int]) -> str | None:
    param = entry.param
    if id(param) in seen:
        return "is listed twice. List each parameter once."
    if nn.parameter.is_lazy(param) or param.is_meta:
        return "has no values yet. Initialize or load the model before building the optimizer."
    if obstacle := foreign_obstacle(param) or (mark_obstacle(param) if entry.kind.trainable else None):
        return obstacle
    if entry.fp8 is None and not is_ordinary(param):
        return (
            f"is a {type(param).__name__} with layout {param.layout}, which cannot be packed into a bucket. "
            "Leave it out of this optimizer."
        )
    if param.device != first.param.device:
        return (
            f"is on {param.device}, but '{first.name}' is on {first.param.device}. "
            "Use one optimizer for each device."
        )
    if entry.kind.trainable and param.dtype not in TRAINABLE_DTYPES:
        return (
            f"is a trainable {param.dtype} tensor. Train FP32, BF16, FP16 or FP64 parameters, "
            "and get FP8 weights from convert_to_fp8(model)."
        )
    return None


def _form(param: torch.Tensor) -> tuple[torch.dtype, tuple[int, ...], torch.device]:
    return param.dtype, () if nn.parameter.is_lazy(param) else tuple(param.shape), param.device


def _dense_strides(param: torch.Tensor) -> tuple[int, ...]:
    """The parameter's own strides if it has no gaps or overlaps, so that channels_last survives."""
    if nn.parameter.is_lazy(param) or param.layout != torch.strided or param.is_nested:
        return ()
    if is_dense(param):
        return tuple(param.stride())
    return contiguous_strides(param.shape)
