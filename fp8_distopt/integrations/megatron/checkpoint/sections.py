"""A job's parameters, divided as Megatron divides them among its chained optimizers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fp8_distopt import errors
from fp8_distopt.integrations.megatron.algorithms import algorithm_of
from fp8_distopt.integrations.megatron.attributes import is_expert
from fp8_distopt.optim.chain import ChainedOptimizer
from fp8_distopt.optim.state.param_shard import ParamShard

START_AFRESH = "start with a new optimizer state: --no-load-optim, or checkpoint.load_optim=False in Bridge"

Group = dict[str, Any]


class Entry(NamedTuple):
    """A trainable parameter. Its name begins with the number of its model chunk."""

    name: str
    chunk: int
    param: torch.Tensor
    shard: ParamShard

    @property
    def state_keys(self) -> dict[str, str]:
        """Maps Megatron's name of each state tensor to ours."""
        return {"param": "master"} | {slot: slot for slot in self.shard.slots}


@dataclass
class Section:
    """One numbered entry of a state dict: what one of Megatron's chained optimizers would hold."""

    groups: list[Group]
    data_parallel_group: Any
    has_experts: bool = False
    entries: list[Entry] = field(default_factory=list)


def sections_of(chain: ChainedOptimizer, chunks: Sequence[Any], first_is_apart: bool) -> list[Section]:
    """With `overlap_param_gather_with_optimizer_step`, the first chunk is apart. Experts come last."""
    dense, expert = (
        [group for group in chain.param_groups if group["is_expert_parallel"] == flag]
        for flag in (False, True)
    )
    sections = [Section(dense, chunks[0].dp_cp_group) for _ in range(1 + first_is_apart)]
    sections += [Section(expert, chunks[0].expt_dp_group, has_experts=True)] if expert else []
    for number, chunk in enumerate(chunks):
        for name, param in chunk.named_parameters():
            if param.requires_grad:
                section = sections[-1] if is_expert(param) else sections[first_is_apart and number > 0]
                entry = Entry(f"{number}.{unwrapped(name)}", number, param, chain.shard_of(param))
                section.entries.append(entry)
    return sections


def saved_sections(chain: ChainedOptimizer, chunks: Sequence[Any], count: int) -> list[Section]:
    """Divide the parameters as a run did that saved `count` sections."""
    for first_is_apart in (False, True) if len(chunks) > 1 else (False,):
        if len(sections := sections_of(chain, chunks, first_is_apart)) == count:
            return sections
    raise misfit(f"it has the state of {count} chained optimizer(s), and this job has {len(sections)}")


def only_of(sections: Sequence[Section], muon: bool) -> list[Section]:
    """Keep Muon's groups and entries, or else all others. Sections that then have no group are dropped."""
    kept = []
    for section in sections:
        if groups := [group for group in section.groups if (algorithm_of(group) == "muon") == muon]:
            members = {id(param) for group in groups for param in group["params"]}
            entries = [entry for entry in section.entries if id(entry.param) in members]
            kept.append(replace(section, groups=groups, entries=entries))
    return kept


def entries_of(sections: Sequence[Section]) -> list[Entry]:
    return [entry for section in sections for entry in section.entries]


def unwrapped(name: str) -> str:
    while name.startswith("module."):
        name = name.removeprefix("module.")
    return name


def misfit(reason: str) -> errors.ConfigError:
    """Return the error for state that was saved by position, and so fits only the run that saved it."""
    return errors.ConfigError(
        f"The saved optimizer state does not fit this job: {reason}. This kind of checkpoint needs the "
        "model, the frozen parameters, and the tensor, pipeline and expert parallel sizes of the run that "
        "saved it. Resume with those and save once as torch_dist, after which they can change. Or "
        f"{START_AFRESH}."
    )


@contextmanager
def failing_together(chain: ChainedOptimizer) -> Iterator[None]:
    """Collective. Raise on all ranks of the job if the block raises on any. It must not communicate."""
    try:
        yield
    except Exception as error:
        chain.gather_objects((type(error).__name__, str(error)))
        raise
    if failure := next(filter(None, chain.gather_objects(None)), None):
        kind, message = failure
        raise getattr(errors, kind, errors.CheckpointError)(f"{message} (Found by another rank.)")
