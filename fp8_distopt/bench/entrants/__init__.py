"""Us and the peers: how each trains a task, and the settings that are tried for it."""

from __future__ import annotations

from fp8_distopt.bench.entrants import deepspeed, nvidia, pytorch
from fp8_distopt.bench.entrants.entrant import Entrant

PEERS: dict[str, Entrant] = {
    "ddp": pytorch.DDP,
    "ddp-bf16": pytorch.DDP_BF16,
    "zero": pytorch.ZERO,
    "fsdp2": pytorch.FSDP2,
    "fsdp2-float8": pytorch.FSDP2_FLOAT8,
    "torchao": pytorch.TORCHAO,
    "deepspeed": deepspeed.ZERO2,
    "megatron": nvidia.MEGATRON,
    "apex": nvidia.APEX,
}
