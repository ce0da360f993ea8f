"""Which weights are sharded, and which the `keep_` options or the program's own needs leave whole."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from fp8_distopt import ownership
from fp8_distopt.errors import ConfigError
from fp8_distopt.fp8.weight import Fp8Weight, is_whole
from fp8_distopt.optim.buffers.param_table import ParamInfo, ParamTable
from fp8_distopt.optim.options import Selection, as_selection
from fp8_distopt.optim.sharded.param import ShardedParam
from fp8_distopt.runtime.dtensors import local_parameter
from fp8_distopt.runtime.tensors import is_plain, overlapping_pairs

Named = Mapping[str, torch.Tensor]


def named_params(table: ParamTable, model: nn.Module | None) -> Named:
    """Return the optimizer's parameters and the model's, under every name that they have."""
    in_model = dict(model.named_parameters(remove_duplicate=False)) if model is not None else {}
    return {info.name: info.model_param for info in table} | in_model


def select(keyword: str, selection: Selection, named: Named) -> set[int]:
    """Return the ids of the selected parameters. A name may be a module's, and may have wildcards."""
    every = set(map(id, named.values()))
    if isinstance(items := as_selection(keyword, selection), bool):
        return every if items else set()
    selected: set[int] = set()
    for item in items:
        found = every & {id(item)}
        if isinstance(item, str):
            found = {id(p) for n, p in named.items() if fnmatchcase(n, item) or fnmatchcase(n, f"{item}.*")}
        if not found:
            what = repr(item) if isinstance(item, str) else f"a tensor of shape {tuple(item.shape)}"
            raise ConfigError(
                f"{keyword} has {what}, which is none of the optimizer's or the model's parameters. Pass "
                "modules, parameters, or names from model.named_parameters()."
            )
        selected |= found
    return selected


@dataclass(frozen=True)
class Kept:
    """The ids of the parameters in `keep_for_backward` and in `keep_until_step`. Each keeps its bucket."""

    for_backward: frozenset[int] = frozenset()
    until_step: frozenset[int] = frozenset()

    def leaves_whole(self, members: Iterable[ParamInfo]) -> bool:
        """Norms and biases alone are small, and are read throughout the model."""
        members = list(members)
        is_kept = any(id(i.model_param) in self.until_step or not can_shard(i.param) for i in members)
        return is_kept or all(info.param.dim() < 2 for info in members)


def can_shard(param: torch.Tensor) -> bool:
    """Another library's tensor class, such as Transformer Engine's, has readers that would not gather."""
    return type(param) in (nn.Parameter, ShardedParam, Fp8Weight)


def frozen_outside(model: nn.Module | None, table: ParamTable, kept: Kept) -> list[torch.Tensor]:
    """Return the frozen weights to shard that the optimizer was not given, such as the base under LoRA."""
    every = [] if model is None else list(model.parameters())
    tied = {id(every[position]) for pair in overlapping_pairs(every) for position in pair}
    return [
        held
        for held, param in zip(every, map(local_parameter, every), strict=True)
        if id(held) not in table.by_id and id(held) not in kept.until_step and id(held) not in tied
        if not param.requires_grad and param.dim() > 1 and param.device == table.device
        if ownership.owner_of(param) is None and can_shard(param)
        if (is_whole(param) if isinstance(param, Fp8Weight) else is_plain(param))
    ]
