"""Carries state and gradients over to a new layout, as after `add_param_group` or unfreezing."""

import torch

from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim.buffers.param_table import ParamInfo, ParamTable
from fp8_distopt.optim.grads.collective_calls import CollectiveCall
from fp8_distopt.optim.grads.hooks import GradHooks
from fp8_distopt.optim.grads.step_state import Stage
from fp8_distopt.optim.state.parts import MASTER, SavedState, on_host, part_names, saved_fields
from fp8_distopt.optim.state.restore import restore
from fp8_distopt.optim.state.sharded_state import ShardedState


class Carryover:
    """A copy of this rank's shards in host memory, by parameter index. Making one is collective.

    It keeps no reference to the old buffers, so they can be freed before the new ones are allocated.
    """

    def __init__(self, state: ShardedState, hooks: GradHooks, new_table: ParamTable) -> None:
        state.sync_user_writes()
        used = hooks.finish(CollectiveCall.STEP)
        if hooks.step.stage in (Stage.SUMMED, Stage.CONSUMED):  # both depend on the old buffers
            hooks.step.reset()
        has_gradient = state.control.all_reduce_max([info.index in used for info in state.params])
        self._zeroed, self._with_grad = hooks.zeroed, hooks.with_grad
        self._steps, self._counters = state.steps.tolist(), state.counters()
        pairs = zip(state.params, new_table, strict=False)
        self._replaced = {old.index for old, new in pairs if old.tensor_id != new.tensor_id}
        self._pieces, self._replicated, self._gradients, self._input_amaxes = {}, {}, {}, {}
        for info in state.params.stateful:
            index, (bucket, fragment) = info.index, state.buffer.locate(info.index)
            pieces = state.own_pieces(info).items()
            self._pieces[index] = {name: (_to_host(p.get()), p.span, p.total) for name, p in pieces}
            self._replicated[index] = on_host(state.replicated_parts(info))
            if has_gradient[index]:
                summed = _to_host(bucket.shard.grad.view(-1)[fragment.in_shard])
                self._gradients[index] = summed, fragment.in_param
            if (amaxes := _delayed_amaxes(info)) is not None:
                self._input_amaxes[index] = _to_host(amaxes)

    def restore(self, state: ShardedState, hooks: GradHooks) -> None:
        """Collective. Write it all into the new layout, one parameter at a time."""
        device = state.params.device

        def saved_of(info: ParamInfo) -> SavedState:
            if info.index not in self._pieces:
                return SavedState.of({}, **saved_fields(info, 0))
            # A parameter that has replaced another keeps its own values, and inherits only the moments.
            left_out = part_names(MASTER) if info.index in self._replaced else ()
            wholes = {
                name: state.gather(values.to(device), span, total)
                for name, (values, span, total) in self._pieces[info.index].items()
                if name not in left_out
            }
            fields = saved_fields(info, self._steps[info.index])
            return SavedState.of(wholes | self._replicated[info.index], **fields)

        def gradient_of(info: ParamInfo) -> torch.Tensor | None:
            """Each rank contributes its old shard of the sum, so the next reduction gives that sum again."""
            if info.index not in self._gradients:
                return None
            summed, elements = self._gradients[info.index]
            whole = summed.new_zeros(info.param.numel(), device=device)
            if state.mesh.replicas.rank == 0:
                whole[elements] = summed
            return info.view(whole)

        state.restore_counters(self._counters)
        restore(state, saved_of, communicates=True)
        indices = [index for bucket in state.buffer.buckets for index in bucket.members if self._gradients]
        hooks.restore_after_rebuild(indices, gradient_of, self._zeroed, self._with_grad)
        for index, saved in self._input_amaxes.items():
            if (amaxes := _delayed_amaxes(state.params[index])) is not None:
                amaxes.copy_(saved)


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)


def _delayed_amaxes(info: ParamInfo) -> torch.Tensor | None:
    return info.param.fp8.delayed_amaxes if isinstance(info.param, Fp8Weight) else None
