"""The baselines from other libraries: DeepSpeed's ZeRO-2, and Megatron's and Apex's optimizers."""

import importlib
import os
from typing import Any

import torch

from fp8_distopt.bench.baselines.pytorch import train_loop
from fp8_distopt.bench.candidate import Candidate, Settings, TrainLoop
from fp8_distopt.bench.tasks import MAX_GRAD_NORM, WEIGHT_DECAY, Task, fused_adamw

_APEX = "apex.contrib.optimizers.distributed_fused_adam"


def _deepspeed(task: Task, device: torch.device, bucket_size: int, **options: Any) -> TrainLoop:
    os.environ["DS_ACCELERATOR"] = device.type
    model = task.model(device)
    sizes = {"reduce_bucket_size": bucket_size, "allgather_bucket_size": bucket_size}
    config = {
        "train_micro_batch_size_per_gpu": 1,  # required, but used only for logging
        "gradient_clipping": MAX_GRAD_NORM,
        "zero_optimization": {"stage": 2, **sizes, **options},
    }
    engine, *_ = importlib.import_module("deepspeed").initialize(
        model=model, optimizer=fused_adamw(model, task), config=config, dist_init_required=False
    )

    def iterate(batch: torch.Tensor) -> tuple[torch.Tensor, Any]:
        loss = task.loss(engine, batch)
        engine.backward(loss)
        engine.step()
        return loss, engine.get_global_grad_norm()

    return TrainLoop(iterate)


def _megatron(task: Task, device: torch.device, **options: Any) -> TrainLoop:
    from megatron.core import distributed, parallel_state, transformer
    from megatron.core import optimizer as optimizers

    from fp8_distopt.integrations.megatron.cpu import run_on_cpu

    run_on_cpu()
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel()
    module = task.model(device)
    config = transformer.TransformerConfig(num_layers=1, hidden_size=1, num_attention_heads=1)
    vars(module)["config"] = config
    ddp_config = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True, **options)
    model = distributed.DistributedDataParallel(config, ddp_config, module)
    settings = optimizers.OptimizerConfig(
        lr=task.lr,
        weight_decay=WEIGHT_DECAY,
        clip_grad=MAX_GRAD_NORM,
        use_distributed_optimizer=True,
        overlap_param_gather=ddp_config.overlap_param_gather,
    )
    optimizer = optimizers.get_megatron_optimizer(settings, [model])
    if isinstance(optimizer.optimizer, torch.optim.AdamW):  # Megatron's fallback, which is unfused
        for group in optimizer.param_groups:
            group["fused"] = True

    def iterate(batch: torch.Tensor) -> tuple[torch.Tensor, Any]:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = task.loss(model, batch)
        loss.backward()
        model.finish_grad_sync()
        return loss, optimizer.step()[1]

    return TrainLoop(iterate)  # its all-gathers start in forward, so none is in flight after a step


def _apex(task: Task, device: torch.device, **options: Any) -> TrainLoop:
    model = task.model(device)
    optimizer = importlib.import_module(_APEX).DistributedFusedAdam(
        model.parameters(), lr=task.lr, weight_decay=WEIGHT_DECAY, contiguous_grad_buffer=True, **options
    )
    return train_loop(task, model, optimizer, optimizer.clip_grad_norm)


_ZERO2_SPEED = [
    {"bucket_size": 2**21, "overlap_comm": False},
    {"bucket_size": 2**21, "overlap_comm": True},
    {"bucket_size": 2**21, "overlap_comm": False, "reduce_scatter": False},
    {"bucket_size": 2**21, "overlap_comm": False, "contiguous_gradients": False},
    {"bucket_size": 2**25, "overlap_comm": False},
]
_MEGATRON_SPEED: list[Settings] = [
    {"overlap_grad_reduce": True, "overlap_param_gather": False, "bucket_size": 2**21},
    {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 2**21},
    {"overlap_grad_reduce": True, "overlap_param_gather": False, "bucket_size": 2**23},
    {"overlap_grad_reduce": False, "overlap_param_gather": False},
]
_APEX_SPEED: list[Settings] = [
    {"bucket_cap_mb": size, "overlap_param_sync": overlap} for size in (100, 25) for overlap in (True, False)
]
DEEPSPEED = Candidate(
    "DeepSpeed ZeRO-2", _deepspeed, _ZERO2_SPEED, _ZERO2_SPEED[:1], package="deepspeed", compiles=True
)
MEGATRON = Candidate(
    "Megatron's optimizer", _megatron, _MEGATRON_SPEED, _MEGATRON_SPEED[:1], package="megatron.core"
)
APEX = Candidate(
    "Apex DistributedFusedAdam", _apex, _APEX_SPEED, _APEX_SPEED[2:3], package=_APEX, needs_gpu=True
)
