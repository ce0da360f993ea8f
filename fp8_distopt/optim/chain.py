"""A model-parallel job: an engine for each model chunk, and a chain that steps them with one norm."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.optim.buffers.attributes import BucketGroup, ParamAttributes
from fp8_distopt.optim.buffers.param_table import Groups, ParamInfo
from fp8_distopt.optim.engine import CollectiveCall, Engine, Stage
from fp8_distopt.optim.memory import MemoryReport, sum_reports
from fp8_distopt.optim.options import Options
from fp8_distopt.optim.rules.rule import UpdateRule
from fp8_distopt.optim.state import parts
from fp8_distopt.optim.state.restore import restore_whole_tensors
from fp8_distopt.precision import Precision

ValuesOf = Callable[[torch.Tensor], Mapping[str, torch.Tensor]]


class ModelChunkParam(NamedTuple):
    param: torch.Tensor
    group: int  # its position in the job's parameter groups
    precision: Precision
    attributes: ParamAttributes


class ModelChunkOptimizer:
    """An engine whose parameter groups are shared with other chunks, and whose gradients are `main_grad`.

    A `ChainedOptimizer` takes its steps. Building it is collective.
    """

    def __init__(
        self,
        params: Sequence[ModelChunkParam],
        param_groups: Groups,
        rule: UpdateRule,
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
            options, broadcast_unmanaged=False, wait_after_backward=False, provide_te_main_grad=False
        )
        self.engine = engine = Engine(groups, lambda _group: rule, model, process_group, options, attributes)
        weakref.finalize(self, engine.release, "it was dropped, or the program is ending", collective=False)
        for info in engine.params:
            own = vars(info.param)
            own.pop("main_grad", None)
            # If this attribute exists, a fused layer returns a dummy gradient, which we would accumulate.
            own.pop("grad_added_to_main_grad", None)
            if info.attributes.main_grad or info.attributes.fused_wgrad:
                own["main_grad"] = engine.grad_view(info, info.attributes.fused_wgrad)

    @property
    def is_summed(self) -> bool:
        return self.engine.step_state.stage is Stage.SUMMED

    def zero_grad_buffer(self, only_if_used: bool = False) -> None:
        """Discard the gradients, and zero the `main_grad`s that fused kernels add to."""
        if not only_if_used or self.engine.step_state.stage is not Stage.EMPTY:
            self.engine.zero_grad()
            self.engine.prepare_main_grads()


class ChainedOptimizer:
    """Steps all chunks of a model-parallel job together. Every rank must take part in each step.

    Args:
        chunks: This rank's, of which there may be none.
        param_groups: The hyperparameters that the chunks share.
        norm_groups: The norm is all-reduced over these in turn. Together they must span all ranks.
    """

    def __init__(
        self,
        chunks: Sequence[ModelChunkOptimizer],
        param_groups: list[dict[str, Any]],
        norm_groups: Sequence[dist.ProcessGroup],
        device: torch.device,
    ) -> None:
        self.chunks, self.param_groups, self.device = chunks, param_groups, device
        self._norm_groups = norm_groups
        self.steps = self.skipped_steps = 0  # on the host, because a rank may have no engine
        self._engines = [chunk.engine for chunk in chunks]
        self._engine_of = {key: engine for engine in self._engines for key in engine.params.by_id}
        self._factor: torch.Tensor | None = None
        self._norm: torch.Tensor | None = None

    def finish_grad_sync(self) -> None:
        for engine in self._engines:
            engine.finish_grad_sync()

    @torch.no_grad()
    def grad_norm(self) -> torch.Tensor:
        """Return the job's norm, with all factors so far. It is finite only if every gradient is."""
        self.finish_grad_sync()
        self._norm = self._sum((e.local_squared_norm() for e in self._engines), torch.float32).sqrt()
        return self._norm if self._factor is None else self._norm * self._factor

    def scale_grads(self, factor: torch.Tensor) -> None:
        """Multiply all gradients. It applies after the square root, since its square could underflow."""
        self._factor = factor if self._factor is None else self._factor * factor

    @torch.no_grad()
    def update(self) -> bool:
        """Update every parameter, or skip the step if the norm is not finite. Returns whether it updated."""
        norm = self.grad_norm() if self._norm is None else self._norm
        factor, self._factor = self._factor, None  # a failure below must not leave it to the next step
        if not norm.isfinite():
            self.skip_step()
            return False
        for chunk in self.chunks:  # all checks come before any chunk has changed
            chunk.engine.prepare_step([self.param_groups[number] for number in chunk.group_numbers])
        for engine in self._engines:
            engine.scale_grads(1 if factor is None else factor)
            engine.update(norm)
        self.steps += 1
        self._end_step()
        return True

    @torch.no_grad()
    def start_param_sync(self) -> None:
        for engine in self._engines:
            engine.start_param_sync()

    def skip_step(self) -> None:
        self.skipped_steps += 1
        self._end_step()

    def zero_grad(self) -> None:
        self._factor = self._norm = None
        for chunk in self.chunks:
            chunk.zero_grad_buffer(only_if_used=True)

    def count_zeros(self) -> torch.Tensor:
        self.finish_grad_sync()
        return self._sum((engine.local_zero_count() for engine in self._engines), torch.int64)

    def on_any_rank(self, flag: bool) -> bool:
        return bool(self._sum([int(flag)], torch.int64))

    def memory_report(self) -> MemoryReport:
        return sum_reports([engine.memory_report() for engine in self._engines])

    def data_parallel_rank(self, param: torch.Tensor) -> int:
        return self._find(param)[0].state.mesh.world.rank

    def full_state(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """Collective over the parameter's data-parallel group only."""
        engine, info = self._find(param)
        engine.rendezvous(CollectiveCall.FULL_STATE)
        return engine.state.full_state(info, alone=True)

    def scaling_state(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """Copy a weight's scale and amax history to the host. Empty unless its scaling is delayed."""
        engine, info = self._find(param)
        found = engine.state.replicated_parts(info)
        return parts.on_host(found) if parts.AMAX_HISTORY in found else {}

    @torch.no_grad()
    def load(self, values_of: ValuesOf, step: int | None) -> None:
        """Load tensors as `full_state` and `scaling_state` return them. What is not given stays as it is."""
        for info in (info for engine in self._engines for info in engine.params):
            for state_key, values in values_of(info.param).items():
                if state_key not in parts.REPLICATED and values.shape != info.param.shape:
                    raise ConfigError(
                        f"'{info.name}' has shape {tuple(info.param.shape)}, but its saved {state_key} has "
                        f"{tuple(values.shape)}. Load the state of the same model."
                    )
        self.steps = self.steps if step is None else step
        for engine in self._engines:
            engine.rendezvous(CollectiveCall.LOAD_STATE_DICT)
            with engine.release_on_error():
                restore_whole_tensors(engine.state, values_of, self.steps)

    def _find(self, param: torch.Tensor) -> tuple[Engine, ParamInfo]:
        if (engine := self._engine_of.get(id(param))) is None:
            raise UsageError("This tensor is not one of the optimizer's parameters, or it is frozen.")
        return engine, engine.params.by_id[id(param)]

    def _end_step(self) -> None:
        self._factor = self._norm = None
        for engine in self._engines:
            engine.zero_grad()

    def _sum(self, terms: Iterable[torch.Tensor | int], dtype: torch.dtype) -> torch.Tensor:
        total = torch.zeros((), dtype=dtype, device=self.device)
        for term in terms:
            total += term
        for group in self._norm_groups:
            dist.all_reduce(total, group=group)
        return total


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
