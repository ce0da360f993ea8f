"""The optimizer of one model chunk on one data-parallel group, in a model-parallel job."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.buffers.attributes import BucketGroup, ParamAttributes
from fp8_distopt.optim.buffers.param_table import Groups
from fp8_distopt.optim.engine import Engine, Options, Stage
from fp8_distopt.optim.rules.rule import UpdateRule
from fp8_distopt.precision import Precision


class ChunkParam(NamedTuple):
    param: torch.Tensor
    group: int  # its position in the job's parameter groups
    precision: Precision
    attributes: ParamAttributes


class ChunkOptimizer:
    """An engine whose parameter groups are shared with other chunks, and whose gradients are `main_grad`.

    A `ChainedOptimizer` takes its steps. Building it is collective.
    """

    def __init__(
        self,
        params: Sequence[ChunkParam],
        job_groups: Groups,
        rule: UpdateRule,
        model: nn.Module,
        process_group: dist.ProcessGroup | None,
        options: Options,
    ) -> None:
        by_settings = _split_by_settings(params)
        self.group_numbers = [number for number, _ in by_settings]
        groups = [
            {**job_groups[number], "params": own, "precision": precision}
            for (number, precision), own in by_settings.items()
        ]
        attributes = {id(each.param): _placed(each.attributes, options.shard_grads) for each in params}
        # The rest of the model may differ between these ranks, as experts do, so it is not broadcast.
        options = replace(
            options, broadcast_unmanaged=False, wait_after_backward=False, offer_main_grad=False
        )
        self.engine = engine = Engine(groups, lambda _group: rule, model, process_group, options, attributes)
        weakref.finalize(
            self, engine.release, "it was dropped, or the program is ending", launch_gathers=False
        )
        for info in engine.params:
            own = vars(info.param)
            own.pop("main_grad", None)
            own.pop("grad_added_to_main_grad", None)  # with it, a fused layer hands autograd garbage
            if info.attributes.main_grad or info.attributes.fused:
                own["main_grad"] = engine.grad_view(info, info.attributes.fused)

    @property
    def is_summed(self) -> bool:
        return self.engine.step_state.stage is Stage.SUMMED

    def zero_grad_buffer(self, only_if_used: bool = False) -> None:
        """Discard the gradients, and zero the `main_grad`s that fused kernels add to."""
        if not only_if_used or self.engine.step_state.stage is not Stage.EMPTY:
            self.engine.zero_grad()
            self.engine.open_grad_views()


def _split_by_settings(params: Sequence[ChunkParam]) -> dict[tuple[int, Precision], list[torch.Tensor]]:
    """Stochastic rounding is seeded by a parameter's index, so a tied one comes first on every rank."""
    if sum(each.attributes.tied for each in params) > 1:
        raise ConfigError("Only one parameter of a model chunk can be tied to another stage. Untie the rest.")
    split = defaultdict(list)
    for each in sorted(params, key=lambda each: not each.attributes.tied):
        split[each.group, each.precision].append(each.param)
    return split


def _placed(attributes: ParamAttributes, shard_grads: bool) -> ParamAttributes:
    """A tied parameter is alone in its bucket, so its copies have the same shard boundaries."""
    name, deferred = attributes.bucket_group[:2]
    stays_whole = shard_grads and (attributes.main_grad or attributes.fused)
    return replace(
        attributes, bucket_group=BucketGroup("tied" if attributes.tied else name, deferred or stays_whole)
    )
