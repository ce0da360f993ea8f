"""The optimizer's own buffers, laid out on the meta device, so that no formula for bytes can go stale."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from fp8_distopt.optim.buffers.attributes import ParamAttributes
from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer, Sharding
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.components import allocate
from fp8_distopt.optim.rules.adamw import AdamW
from fp8_distopt.optim.weights.fp8_scales import Fp8Scales
from fp8_distopt.precision import Precision
from fp8_distopt.pretrain.config import TrainConfig

Allocation = tuple[ParamAndGradBuffer, Fp8Scales]


def table_of(
    model: nn.Module,
    params: Iterable[torch.Tensor],
    precision: str | Precision,
    attributes: Mapping[int, ParamAttributes] | None = None,
) -> ParamTable:
    return ParamTable([{"params": list(params), "precision": precision}], [AdamW()], model, attributes)


def lay_out(model: nn.Module, config: TrainConfig, ranks: int, device: torch.device) -> Allocation:
    """Allocate rank 0's buffers for a meta model. It leaves out gloo's staging and 100 bytes per tensor."""
    shards = config.shard_size or ranks
    sharding = Sharding(0, shards, ranks // shards, shards > 1, config.shard_grads and shards > 1)
    return allocate(
        table_of(model, model.parameters(), config.precision), sharding, config.bucket_cap_mb, device
    )
