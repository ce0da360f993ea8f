"""Run a training loop that was written for Apex, with only the import changed.

Run with `python examples/with_apex.py`, or with `torchrun --nproc-per-node 2` in place of `python`.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

# from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from fp8_distopt.integrations.apex import DistributedFusedAdam

if "RANK" in os.environ:
    dist.init_process_group("gloo")
rank = int(os.environ.get("RANK", 0))

model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)).bfloat16()
optimizer = DistributedFusedAdam(
    model.parameters(),
    lr=1e-2,
    param_sync_dtype=torch.bfloat16,
    store_params=False,
    store_param_remainders=True,
    bucket_cap_mb=0.02,
)


def loss_of_a_batch() -> torch.Tensor:
    x = torch.randn(64, 32)
    return nn.functional.mse_loss(model(x.bfloat16()).float(), x.flip(1).sin())


torch.manual_seed(rank)
for step in range(61):
    optimizer.zero_grad()
    with optimizer.no_sync():
        loss_of_a_batch().backward()
    loss = loss_of_a_batch()
    loss.backward()
    norm = optimizer.clip_grad_norm(1.0)
    optimizer.step()
    if step % 20 == 0 and rank == 0:
        print(f"step {step:2}  loss {loss.item():.4f}  norm {norm.item():.4f}")

state = optimizer.state_dict()  # the full state on every rank, in Apex's format 2
optimizer.load_state_dict(state)

if dist.is_initialized():
    dist.destroy_process_group()
