"""Call the optimizer in the way that NeMo 1.x does.

Run with `python examples/with_nemo.py`, or with `torchrun --nproc-per-node 2` in place of `python`.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

# from nemo.core.optim.distributed_adam import MegatronDistributedFusedAdam
from fp8_distopt.integrations.nemo import MegatronDistributedFusedAdam

if "RANK" in os.environ:
    dist.init_process_group("gloo")
rank = int(os.environ.get("RANK", 0))

model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)).bfloat16()
model[0].weight._with_fp32_optimizer = True  # NeMo sets this on embeddings, for FP32 gradients
optimizer = MegatronDistributedFusedAdam(
    model.parameters(), lr=1e-2, grad_sync_dtype="bf16", contiguous_grad_buffer=True, bucket_cap_mb=0.02
)
for layer in (model[2], model[0]):  # in the order of the backward pass
    optimizer.init_params_bucket(layer.parameters())
optimizer.init_param_buffer()

torch.manual_seed(rank)
for step in range(61):
    optimizer.zero_grad()
    with optimizer.no_sync():
        x = torch.randn(128, 32)
        loss = nn.functional.mse_loss(model(x.bfloat16()).float(), x.flip(1).sin())
        loss.backward()
    optimizer.try_grad_sync(model.parameters())
    norm = optimizer.clip_grad_norm(1.0)
    optimizer.step()
    if step % 20 == 0 and rank == 0:
        print(f"step {step:2}  loss {loss.item():.4f}  norm {norm.item():.4f}")

optimizer.wait_for_params()
if dist.is_initialized():
    dist.destroy_process_group()
