"""The optimizer's own buffers, laid out on the meta device."""

from __future__ import annotations

import torch
from torch import nn

from fp8_distopt.optim import catalog
from fp8_distopt.optim.holdings import Holdings, Sharing, bucket_cap
from fp8_distopt.optim.memory import MemoryReport, memory_report
from fp8_distopt.pretrain.config import TrainConfig

# Megatron's published bytes per parameter: (held on each rank, held in shards, sent).
MEGATRON = {
    "Megatron": (6, 12, 6),
    "Megatron, FP8 gather": (6, 12, 5),
    "Megatron, lowest setting": (4, 4, 4),
}


def estimate(model: nn.Module, config: TrainConfig, ranks: int, device: torch.device) -> MemoryReport:
    """For a model on the meta device. It leaves out gloo's staging and about 100 bytes per tensor."""
    return memory_report(lay_out(model, config, ranks, device), backwards=config.micro_batches)


def lay_out(model: nn.Module, config: TrainConfig, ranks: int, device: torch.device) -> Holdings:
    entries = catalog.list_entries(
        [{"params": list(model.parameters()), "precision": config.precision}], model
    )
    shards = config.shard_size or ranks
    sharing = Sharing(0, shards, ranks // shards, shards > 1, config.shard_grads and shards > 1)
    cap_mb = bucket_cap(config.bucket_cap_mb, device, shards)
    return Holdings(entries, catalog.arrival_order(entries, model), sharing, cap_mb)
