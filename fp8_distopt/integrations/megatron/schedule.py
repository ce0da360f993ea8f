"""Translates how Megatron will run forward and backward, CUDA graphs included, into a `Schedule`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.transformer import cuda_graphs
from torch import nn

from fp8_distopt.errors import ConfigError
from fp8_distopt.optim.chunk import ModelChunkParam
from fp8_distopt.optim.options import Schedule

_LARGE_GRAD_RATIO = 10  # to the largest norm of the first iterations, as in Megatron


class Graphs(Enum):
    """What the model's CUDA graphs hold."""

    NONE = auto()
    LOCAL_LAYERS = auto()  # made by Megatron. From 0.19 they add every gradient to `main_grad` themselves.
    TE_LAYERS = auto()  # made by Transformer Engine. Only fused layers add to `main_grad`.
    ITERATION = auto()

    @property
    def per_layer(self) -> bool:
        return self in (Graphs.LOCAL_LAYERS, Graphs.TE_LAYERS)


_IMPLS = {
    "none": Graphs.NONE,
    "local": Graphs.LOCAL_LAYERS,
    "transformer_engine": Graphs.TE_LAYERS,
    "full_iteration": Graphs.ITERATION,
}


def graphs_of(config: Any) -> Graphs:
    """Read a model config. Megatron has translated `enable_cuda_graph` and `external_cuda_graph` by then."""
    if (graphs := _IMPLS.get(config.cuda_graph_impl)) is None:
        raise ConfigError(
            f"cuda_graph_impl={config.cuda_graph_impl!r} (--cuda-graph-impl) is not supported. "
            f"Choose from: {', '.join(_IMPLS)}."
        )
    scope = getattr(config, "cuda_graph_scope", None) or ()  # up to 0.17, the iteration is a scope of "local"
    names = {getattr(each, "name", each) for each in (scope if isinstance(scope, list | tuple) else [scope])}
    return Graphs.ITERATION if graphs is Graphs.LOCAL_LAYERS and "full_iteration" in names else graphs


def is_delayed(param: torch.Tensor) -> bool:
    """Whether Transformer Engine computes this parameter's gradient in `backward_dw`."""
    return getattr(param, "skip_backward_post_hook", False)


def schedule_of(config: Any, ddp_config: Any, module: nn.Module) -> Schedule:
    graphs = graphs_of(config)
    return Schedule(
        piecewise_backward=is_piecewise(config, module),
        replays_backward=graphs is not Graphs.NONE,
        captures_gathers=graphs is Graphs.ITERATION,
        is_capturing_layers=cuda_graphs.is_graph_capturing if graphs.per_layer else lambda: False,
        inspect_grads=_check_for_large_grads if ddp_config.check_for_large_grads else None,
    )


def is_piecewise(config: Any, module: nn.Module) -> bool:
    runs_backward_in_forward = getattr(config, "mtp_loss_early_backward", False)
    return (
        runs_backward_in_forward
        or config.overlap_moe_expert_parallel_comm
        or any(map(is_delayed, module.parameters()))
    )


def warn_of_whole_gradients(config: Any, params: Sequence[ModelChunkParam]) -> None:
    """Say how much of a chunk `shard_grads` cannot shard, because the graphs of its layers add to it."""
    whole = sum(p.param.numel() for p in params if p.attributes.in_layer_graph and p.attributes.fused_wgrad)
    if whole:
        warnings.warn(
            f"shard_grads=True cannot shard {whole / sum(p.param.numel() for p in params):.0%} of the "
            f"gradients, because with cuda_graph_impl={config.cuda_graph_impl!r} (--cuda-graph-impl) the "
            "layers' graphs add to a main_grad that must never move. Those stay whole, and are reduced after "
            "backward. Capture the full iteration instead, or turn shard_grads off.",
            stacklevel=3,
        )


def _check_for_large_grads(bucket: int, grads: torch.Tensor) -> None:
    """Report a spike to Megatron's rerun state machine, before the sum hides which rank it came from."""
    machine = get_rerun_state_machine()
    machine.validate_result(
        result=torch.linalg.vector_norm(grads, dtype=torch.promote_types(grads.dtype, torch.float32)),
        rejection_func=partial(machine.is_unexpectedly_large, threshold=_LARGE_GRAD_RATIO, context="grads"),
        message=f"unexpectedly large gradients in bucket {bucket}, before they were summed over the ranks",
        tolerance=1e-3,  # attention's backward is not deterministic
        fatal=False,
    )
