"""Broadcasts rank 0's model to every rank, as wrapping it in DDP would."""

from __future__ import annotations

from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt import ownership
from fp8_distopt.errors import ConfigError, RankMismatchError
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim.sharded.param import is_sharded


@torch.no_grad()
def broadcast_model(model: nn.Module, device: torch.device, with_buffers: bool = True) -> None:
    """Collective. Broadcast parameters and buffers, except those that a `DistributedAdam` keeps in sync."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    if getattr(model, "_ddp_params_and_buffers_to_ignore", None):
        raise ConfigError(
            "_ddp_params_and_buffers_to_ignore is not supported: every rank gets rank 0's tensors. "
            "Keep those that differ by rank outside the prepared model."
        )
    tensors = {
        name: tensor
        for name, tensor in (*model.named_parameters(), *(model.named_buffers() if with_buffers else ()))
        if ownership.owner_of(tensor) is None and not is_sharded(tensor) and tensor.device.type == device.type
    }
    _require_same(
        [f"'{name}' ({t.dtype}, shape {tuple(t.shape)})" for name, t in tensors.items()],
        "Build the same model on every rank.",
    )
    for tensor in tensors.values():
        values = (tensor.dequantize() if isinstance(tensor, Fp8Weight) else tensor).contiguous()
        if values.numel():
            dist.broadcast(values.reshape(-1).view(torch.uint8), src=0)  # gloo rejects some dtypes
        if values is not tensor and dist.get_rank() != 0:
            tensor.copy_(values)


def _require_same(lines: list[str], fix: str) -> None:
    """Compare over the default process group, since no optimizer has opened a control group yet."""
    by_rank: list[list[str]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(by_rank, lines)
    for rank, theirs in enumerate(by_rank):
        for first, other in zip_longest(by_rank[0], theirs, fillvalue="nothing more"):
            if first != other:
                raise RankMismatchError(f"Rank 0 has {first}, where rank {rank} has {other}. {fix}")
