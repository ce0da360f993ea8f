"""What Megatron's attributes and settings mean for each parameter."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import VocabParallelEmbedding
from torch import nn

from fp8_distopt.errors import ConfigError
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.integrations.megatron.linear import PARALLEL_LINEARS
from fp8_distopt.optim.buffers.attributes import BucketGroup, ParamAttributes


def is_expert(param: torch.Tensor) -> bool:
    """Whether it is replicated over the experts' data-parallel group, and not over the whole one."""
    return not getattr(param, "allreduce", True)


def is_tied(param: torch.Tensor) -> bool:
    """Whether another pipeline stage has a copy."""
    return getattr(param, "shared_embedding", False)


class AttributeReader:
    """Translates the parameters of one model chunk."""

    def __init__(
        self,
        module: nn.Module,
        config: Any,
        tp_group: dist.ProcessGroup,
        expert_tp_group: dist.ProcessGroup,
        shard_grads: bool,
    ) -> None:
        self._config, self._shard_grads = config, shard_grads
        self._tp_group, self._expert_tp_group = tp_group, expert_tp_group
        modules: list[Any] = list(module.modules())
        # megatron-core 0.16 leaves these unmarked if it does not initialize them.
        self._split = {
            id(m.weight) for m in modules if isinstance(m, (*PARALLEL_LINEARS, VocabParallelEmbedding))
        }
        self._bucket_names = _bucket_names(module)

    def is_summed_again(self, name: str, param: torch.Tensor) -> bool:
        """Whether `finalize_model_grads` reduces its `main_grad` over other ranks."""
        config = self._config
        across_tensor_ranks = (
            getattr(param, "average_gradients_across_tp_domain", False)
            or (config.sequence_parallel and getattr(param, "sequence_parallel", False))
            or (config.qk_layernorm and ("q_layernorm" in name or "k_layernorm" in name))
        )
        return is_tied(param) or (across_tensor_ranks and self._tp_group.size() > 1)

    def attributes(self, name: str, param: torch.Tensor) -> ParamAttributes:
        config = self._config
        if group := getattr(param, "grad_norm_group", None):
            raise ConfigError(
                f"'{name}' has grad_norm_group={group!r}, which is not supported: there is one norm. "
                "Turn mtp_detach_heads off."
            )
        fused = config.gradient_accumulation_fusion and not isinstance(param, Fp8Weight)
        # Deferred gradients, and those of multi-token prediction, are added after autograd has reported.
        adds_late = config.defer_embedding_wgrad_compute or config.mtp_num_layers
        is_embedding = getattr(param, "is_embedding_or_output_parameter", False) or is_tied(param)
        return ParamAttributes(
            BucketGroup(
                self._bucket_names.get(id(param), ""), deferred=bool(fused and adds_late and is_embedding)
            ),
            in_norm=self._counts_in_norm(param),
            tied=is_tied(param),
            main_grad=self.is_summed_again(name, param) or not self._shard_grads,
            fused=fused,
        )

    def _counts_in_norm(self, param: torch.Tensor) -> bool:
        is_split = getattr(param, "tensor_model_parallel", False) or id(param) in self._split
        group = self._expert_tp_group if is_expert(param) else self._tp_group
        return (is_split or group.rank() == 0) and not getattr(param, "shared", False)


def _bucket_names(chunk: nn.Module) -> dict[int, str]:
    """Keep forward's first gather and backward's last reduction small, since nothing overlaps them."""
    first = next((module for module in chunk.modules() if hasattr(module, "layer_number")), None)
    if first is None or not (inside := {id(param) for param in first.parameters()}):
        return {}
    before = itertools.takewhile(lambda key: key not in inside, map(id, chunk.parameters()))
    return dict.fromkeys(before, "embedding") | dict.fromkeys(inside, "first layer")
