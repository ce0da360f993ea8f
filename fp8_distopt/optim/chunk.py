"""The engine of one model chunk in a model-parallel job."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.buffers.attributes import BucketGroup, ParamAttributes
from fp8_distopt.optim.buffers.param_table import Groups
from fp8_distopt.optim.engine import Engine, Stage
from fp8_distopt.optim.options import Options
from fp8_distopt.optim.rules.rule import UpdateRule
from fp8_distopt.precision import Precision


class ModelChunkParam(NamedTuple):
    param: torch.Tensor
    group: int  # its position in the job's parameter groups
    precision: Precision
    attributes: ParamAttributes


class ModelChunkOptimizer:
    """An engine whose parameter groups are shared with other chunks, and whose gradients are `main_grad`.

    A `ChainedOptimizer` takes its steps. Building it is collective. `rule` may be a function of the group.

    The sum and the step may each be eager or a CUDA graph's replay. One tensor carries the gradients' factor
    from the one to the other. It is zero until the gradients are summed, which shows whether a replay ran.
    """

    def __init__(
        self,
        params: Sequence[ModelChunkParam],
        param_groups: Groups,
        rule: UpdateRule | Callable[[Mapping[str, Any]], UpdateRule],
        model: nn.Module,
        process_group: dist.ProcessGroup | None,
        options: Options,
    ) -> None:
        by_settings = _split_by_settings(params)
        self.group_numbers = [number for number, _ in by_settings]
        groups = [
            {**param_groups[number], "params": own, "precision": precision}
            for (number, precision), own in by_settings.items()
        ]
        attributes = {id(p.param): _with_bucket_group(p.attributes, options.shard_grads) for p in params}
        # The rest of the model may differ between these ranks, as experts do, so it is not broadcast.
        options = replace(
            options,
            broadcast_unmanaged=False,
            forward_pre_hooks=False,
            wait_after_backward=False,
            provide_te_main_grad=False,
            schedule=replace(options.schedule, sums_before_step=True),
        )
        rule_of = (lambda _group: rule) if isinstance(rule, UpdateRule) else rule
        self.engine = engine = Engine(groups, rule_of, model, process_group, options, attributes)
        weakref.finalize(self, engine.release, "it was dropped, or the program is ending", collective=False)
        for info in engine.params:
            own = vars(info.param)
            own.pop("main_grad", None)
            # If this attribute exists, a fused layer returns a dummy gradient. Only a graph needs one.
            own.pop("grad_added_to_main_grad", None)
            if info.attributes.in_layer_graph:
                own["grad_added_to_main_grad"] = False
            if info.attributes.main_grad or info.attributes.fused_wgrad:
                own["main_grad"] = engine.grad_view(info, info.attributes.fused_wgrad)
        self._factor = torch.zeros((), dtype=torch.float32, device=engine.device)
        separate = [info.attributes.separate_norm for info in engine.params]
        self.has_separate_norm = any(separate)
        # For each parameter, the number of the chain's norm that it counts in.
        self.norm_numbers = torch.tensor(separate, dtype=torch.int64, device=engine.device)
        self._norm_members: list[frozenset[int] | None] = [None]
        if self.has_separate_norm:
            self._norm_members = [frozenset(n for n, s in enumerate(separate) if s == own) for own in (0, 1)]
            self.local_squared_norms()  # it caches masks, which a graph capture cannot make

    @property
    def is_summed(self) -> bool:
        return self.engine.step_state.stage is Stage.SUMMED

    def local_squared_norms(self) -> torch.Tensor:
        return self.engine.local_squared_norms(self._norm_members)

    def follow_replay(self, in_step: bool = False) -> None:
        """If a captured iteration has been replayed, take up its state. Finding out waits for the device.

        A step that is being captured cannot find out, and is taken to follow a replay.
        """
        engine, graphs = self.engine, self.engine.cuda_graphs
        may_have_replayed = graphs.sum_was_captured and engine.step_state.stage is Stage.EMPTY
        if may_have_replayed and (in_step if graphs.is_capturing else bool(self._factor)):
            engine.resume_after_replay(self._factor)

    def start_grad_sync(self) -> None:
        self.follow_replay()
        self.engine.start_grad_sync()

    def finish_grad_sync(self, in_step: bool = False) -> None:
        self.follow_replay(in_step)
        if not self.is_summed:
            self.engine.finish_grad_sync()
            self.engine.step_state.keep_factor_in(self._factor)
            self.engine.wait_for_params()  # for those that nothing has read: no gather may outlast a graph

    def scale_grads(self, factor: float | torch.Tensor) -> None:
        self.follow_replay()
        if self.is_summed:
            self._factor.mul_(factor.reshape(()) if isinstance(factor, torch.Tensor) else factor)
        else:
            self.engine.scale_grads(factor)

    def collect_grad(self, param: torch.Tensor) -> None:
        """Take the gradient of a parameter with `delayed_wgrad`, which has now been computed."""
        self.engine.grad_hooks.collect_grad(self.engine.params.by_id[id(param)])

    def zero_grad(self) -> None:
        self.engine.zero_grad()
        self._factor.zero_()

    def zero_grad_buffer(self, only_if_used: bool = False) -> None:
        """Discard the gradients, and zero the `main_grad`s that fused kernels add to."""
        if only_if_used:
            self.follow_replay()
        if not only_if_used or self.engine.step_state.stage is not Stage.EMPTY:
            self.zero_grad()
            self.engine.prepare_main_grads()


def _split_by_settings(params: Sequence[ModelChunkParam]) -> dict[tuple[int, Precision], list[torch.Tensor]]:
    """Stochastic rounding is seeded by a parameter's index, so a tied one comes first on every rank."""
    if sum(each.attributes.tied_across_stages for each in params) > 1:
        raise ConfigError("Only one parameter of a model chunk can be tied to another stage. Untie the rest.")
    split = defaultdict(list)
    for each in sorted(params, key=lambda each: not each.attributes.tied_across_stages):
        split[each.group, each.precision].append(each.param)
    return split


def _with_bucket_group(attributes: ParamAttributes, shard_grads: bool) -> ParamAttributes:
    """A tied parameter is alone in its bucket, so its copies have the same shard boundaries."""
    name, deferred = attributes.bucket_group[:2]
    stays_whole = shard_grads and (attributes.main_grad or attributes.fused_wgrad)
    return replace(
        attributes,
        bucket_group=BucketGroup("tied" if attributes.tied_across_stages else name, deferred or stays_whole),
    )
