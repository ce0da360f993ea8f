"""Translates Megatron's parameter attributes and settings into `ParamAttributes`."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import VocabParallelEmbedding
from torch import nn

from fp8_distopt.errors import ConfigError
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.integrations.megatron.linear import PARALLEL_LINEARS
from fp8_distopt.integrations.megatron.schedule import Graphs, graphs_of, is_delayed, is_piecewise
from fp8_distopt.optim.buffers.attributes import BucketGroup, ParamAttributes


def is_expert(param: torch.Tensor) -> bool:
    """Whether the parameter belongs to the expert data-parallel group."""
    return not getattr(param, "allreduce", True)


def is_tied(param: torch.Tensor) -> bool:
    """Whether another pipeline stage has a copy of the parameter."""
    return getattr(param, "shared_embedding", False)


def is_embedding(param: torch.Tensor) -> bool:
    """Whether the parameter is the word embedding or the output layer's weight."""
    return getattr(param, "is_embedding_or_output_parameter", False) or is_tied(param)


class AttributeReader:
    """Reads the attributes of the parameters in one wrapped model chunk."""

    def __init__(self, chunk: Any, expert_tp_group: dist.ProcessGroup, shard_grads: bool) -> None:
        self._config, self._shard_grads = chunk.config, shard_grads
        self._tp_group, self._expert_tp_group = chunk.tp_group, expert_tp_group
        # megatron-core 0.16 sets no `tensor_model_parallel` on weights that it does not initialize.
        layer_types = (*PARALLEL_LINEARS, VocabParallelEmbedding)
        self._tp_sharded = {id(m.weight) for m in chunk.module.modules() if isinstance(m, layer_types)}
        self._bucket_groups = _bucket_groups(chunk.module)
        self._graphs, self._is_piecewise = graphs_of(chunk.config), is_piecewise(chunk.config, chunk.module)
        uses = Counter(id(param) for _, param in chunk.module.named_parameters(remove_duplicate=False))
        self._reused = {key for key, count in uses.items() if count > 1}
        self._is_tied_here = any(
            getattr(module, "share_embeddings_and_output_weights", False) for module in chunk.module.modules()
        )

    def needs_finalize(self, name: str, param: torch.Tensor) -> bool:
        """Whether `finalize_model_grads` reduces the `main_grad` over tensor- or pipeline-parallel ranks."""
        config = self._config
        reduced_over_tp = (
            getattr(param, "average_gradients_across_tp_domain", False)
            or getattr(param, "sum_gradients_across_tp_domain", False)
            or (config.sequence_parallel and getattr(param, "sequence_parallel", False))
            or (config.qk_layernorm and ("q_layernorm" in name or "k_layernorm" in name))
        )
        return is_tied(param) or (reduced_over_tp and self._tp_group.size() > 1)

    def attributes(self, name: str, param: torch.Tensor) -> ParamAttributes:
        config = self._config
        if (norm_group := getattr(param, "grad_norm_group", None)) not in (None, "mtp"):
            raise ConfigError(
                f"'{name}' has grad_norm_group={norm_group!r}, but only 'mtp' has a norm of its own. "
                "Remove that attribute."
            )
        is_ours = isinstance(param, Fp8Weight)
        fused = config.gradient_accumulation_fusion and not is_ours
        # A graph holds the address that it adds to, so that cannot be a leased buffer.
        fused |= self._graphs is Graphs.LOCAL_LAYERS or (self._graphs is Graphs.TE_LAYERS and is_ours)
        return ParamAttributes(
            BucketGroup(self._bucket_groups.get(id(param), ""), self._is_deferred(name, param, fused)),
            in_norm=self._counts_in_norm(param),
            tied_across_stages=is_tied(param),
            main_grad=self.needs_finalize(name, param) or not self._shard_grads,
            fused_wgrad=fused,
            delayed_wgrad=is_delayed(param),
            in_layer_graph=self._graphs.per_layer,
            separate_norm=norm_group is not None,
            fp4_via_dtype=True,  # with so few codes, any other rounding shows in the loss
        )

    def _is_deferred(self, name: str, param: torch.Tensor, fused: bool) -> bool:
        """Whether the parameter may get more gradient after its autograd hook has run."""
        if is_embedding(param) and (
            self._config.defer_embedding_wgrad_compute or self._config.mtp_num_layers
        ):
            return fused or self._is_piecewise
        is_reused = id(param) in self._reused or (is_embedding(param) and self._is_tied_here)
        return self._is_piecewise and (is_reused or "mtp" in name.split("."))

    def _counts_in_norm(self, param: torch.Tensor) -> bool:
        is_sharded = getattr(param, "tensor_model_parallel", False) or id(param) in self._tp_sharded
        group = self._expert_tp_group if is_expert(param) else self._tp_group
        return (is_sharded or group.rank() == 0) and not getattr(param, "shared", False)


def _bucket_groups(chunk: nn.Module) -> dict[int, str]:
    """Give the embedding and the first layer their own buckets, since no compute overlaps their traffic."""
    first = next((module for module in chunk.modules() if hasattr(module, "layer_number")), None)
    if first is None or not (inside := {id(param) for param in first.parameters()}):
        return {}
    before = itertools.takewhile(lambda key: key not in inside, map(id, chunk.parameters()))
    return dict.fromkeys(before, "embedding") | dict.fromkeys(inside, "first layer")
