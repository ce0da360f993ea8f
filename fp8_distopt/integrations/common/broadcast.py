"""Gives every rank the first rank's model, as wrapping it in DDP would."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt import ownership
from fp8_distopt.errors import RankMismatchError
from fp8_distopt.fp8.weight import Fp8Weight


@torch.no_grad()
def broadcast_model(model: nn.Module, device: torch.device) -> None:
    """Collective. Leaves out the parameters that a `DistributedAdam` keeps alike already."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    tensors = {
        name: tensor
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if ownership.owner_of(tensor) is None and tensor.device.type == device.type
    }
    _require_same([f"'{name}' ({t.dtype}, shape {tuple(t.shape)})" for name, t in tensors.items()])
    for tensor in tensors.values():
        values = (tensor.dequantize() if isinstance(tensor, Fp8Weight) else tensor).contiguous()
        if values.numel():
            dist.broadcast(values.reshape(-1).view(torch.uint8), src=0)  # gloo refuses some dtypes
        if values is not tensor and dist.get_rank() != 0:
            tensor.copy_(values)


def _require_same(lines: list[str]) -> None:
    every: list[list[str]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(every, lines)
    for rank, theirs in enumerate(every):
        for first, other in zip([*every[0], "nothing more"], [*theirs, "nothing more"], strict=False):
            if first != other:
                raise RankMismatchError(
                    f"Rank 0 has {first}, where rank {rank} has {other}. Build the same model on every rank."
                )
