"""Train a small MLP with FP8 weights.

Run with `python examples/quickstart.py`, or with `torchrun --nproc-per-node 2 examples/quickstart.py`.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd

if "RANK" in os.environ:
    dist.init_process_group("gloo")

model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
model = fd.convert_to_fp8(model)
optimizer = fd.DistributedAdam(model.parameters(), lr=3e-3, model=model, max_grad_norm=1.0)

torch.manual_seed(int(os.environ.get("RANK", 0)))  # each rank draws its own batches
for step in range(201):
    x = torch.randn(128, 64)
    loss = nn.functional.mse_loss(model(x), x.flip(1).sin())
    loss.backward()  # gradient reduce-scatters overlap the backward pass
    optimizer.step()  # clips, updates and casts to FP8; the all-gather overlaps the next forward pass
    optimizer.zero_grad()
    if step % 50 == 0 and os.environ.get("RANK", "0") == "0":
        print(f"step {step:3}  loss {loss.item():.4f}")

if dist.is_initialized():
    dist.destroy_process_group()
