"""DeepSpeed's ZeRO stage 2, as a peer."""

from __future__ import annotations

import importlib
import os
from typing import Any

import torch

from fp8_distopt.bench.entrants.entrant import Entrant, Training
from fp8_distopt.bench.entrants.pytorch import fused_adamw
from fp8_distopt.bench.tasks import MAX_GRAD_NORM, Task


def _build(task: Task, device: torch.device, bucket_size: int, **options: Any) -> Training:
    os.environ["DS_ACCELERATOR"] = device.type
    model = task.model(device)
    sizes = {"reduce_bucket_size": bucket_size, "allgather_bucket_size": bucket_size}
    config = {
        "train_micro_batch_size_per_gpu": 1,  # only for its log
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

    return Training(iterate)


_FAST = [
    {"bucket_size": 2**21, "overlap_comm": False},
    {"bucket_size": 2**21, "overlap_comm": True},
    {"bucket_size": 2**21, "overlap_comm": False, "reduce_scatter": False},
    {"bucket_size": 2**21, "overlap_comm": False, "contiguous_gradients": False},
    {"bucket_size": 2**25, "overlap_comm": False},
]
ZERO2 = Entrant("DeepSpeed ZeRO-2", _build, _FAST, _FAST[:1], package="deepspeed", compiles=True)
