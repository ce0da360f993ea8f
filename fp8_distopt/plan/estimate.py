"""The optimizer's own buffers, laid out on the meta device."""

from __future__ import annotations

import torch
from torch import nn

from fp8_distopt.optim import catalog
from fp8_distopt.optim.holdings import Holdings, Sharing, bucket_cap
from fp8_distopt.pretrain.config import TrainConfig


def lay_out(model: nn.Module, config: TrainConfig, ranks: int, device: torch.device) -> Holdings:
    """For a model on the meta device. It leaves out gloo's staging and about 100 bytes per tensor."""
    entries = catalog.list_entries(
        [{"params": list(model.parameters()), "precision": config.precision}], model
    )
    shards = config.shard_size or ranks
    cap_mb = bucket_cap(config.bucket_cap_mb, device, shards)
    sharing = Sharing(0, shards, ranks // shards, shards > 1, config.shard_grads and shards > 1)
    return Holdings(entries, catalog.arrival_order(entries, model), sharing, cap_mb)
