"""The distributed optimizers of Megatron and Apex, as peers."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from fp8_distopt.bench.entrants.entrant import Entrant, Settings, Training
from fp8_distopt.bench.tasks import MAX_GRAD_NORM, WEIGHT_DECAY, Task

_APEX = "apex.contrib.optimizers.distributed_fused_adam"


def _megatron(task: Task, device: torch.device, **options: Any) -> Training:
    from megatron.core import distributed, parallel_state, transformer
    from megatron.core import optimizer as optimizers

    from fp8_distopt.integrations.megatron.cpu import run_on_cpu

    run_on_cpu()
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel()
    module, config = (
        task.model(device),
        transformer.TransformerConfig(num_layers=1, hidden_size=1, num_attention_heads=1),
    )
    vars(module)["config"] = config
    sharing = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True, **options)
    model = distributed.DistributedDataParallel(config, sharing, module)
    settings = optimizers.OptimizerConfig(
        lr=task.lr,
        weight_decay=WEIGHT_DECAY,
        clip_grad=MAX_GRAD_NORM,
        use_distributed_optimizer=True,
        overlap_param_gather=sharing.overlap_param_gather,
    )
    optimizer = optimizers.get_megatron_optimizer(settings, [model])
    if isinstance(optimizer.optimizer, torch.optim.AdamW):  # its fallback, which it leaves unfused
        for group in optimizer.param_groups:
            group["fused"] = True

    def iterate(batch: torch.Tensor) -> tuple[torch.Tensor, Any]:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = task.loss(model, batch)
        loss.backward()
        model.finish_grad_sync()
        return loss, optimizer.step()[1]

    return Training(iterate)  # it starts its gathers in forward, so none outlasts an iteration


def _apex(task: Task, device: torch.device, **options: Any) -> Training:
    model = task.model(device)
    optimizer = importlib.import_module(_APEX).DistributedFusedAdam(
        model.parameters(), lr=task.lr, weight_decay=WEIGHT_DECAY, contiguous_grad_buffer=True, **options
    )

    def iterate(batch: torch.Tensor) -> tuple[torch.Tensor, Any]:
        loss = task.loss(model, batch)
        loss.backward()
        norm = optimizer.clip_grad_norm(MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm

    return Training(iterate)


_MEGATRON_FAST: list[Settings] = [
    {"overlap_grad_reduce": True, "overlap_param_gather": False, "bucket_size": 2**21},
    {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 2**21},
    {"overlap_grad_reduce": True, "overlap_param_gather": False, "bucket_size": 2**23},
    {"overlap_grad_reduce": False, "overlap_param_gather": False},
]
_APEX_FAST: list[Settings] = [
    {"bucket_cap_mb": size, "overlap_param_sync": overlap} for size in (100, 25) for overlap in (True, False)
]
MEGATRON = Entrant(
    "Megatron's optimizer", _megatron, _MEGATRON_FAST, _MEGATRON_FAST[:1], package="megatron.core"
)
APEX = Entrant("Apex DistributedFusedAdam", _apex, _APEX_FAST, _APEX_FAST[2:3], package=_APEX, needs_gpu=True)
