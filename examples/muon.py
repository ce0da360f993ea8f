"""Train a small language model with FP8 weights and Muon, to count in steps of seven.

Run with `python examples/muon.py`, or with `torchrun --nproc-per-node 2 examples/muon.py`.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd

if "RANK" in os.environ:
    dist.init_process_group("gloo")
rank = int(os.environ.get("RANK", 0))

mlp = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
model = nn.Sequential(nn.Embedding(100, 64), fd.convert_to_fp8(mlp), nn.Linear(64, 100))

# The two hidden matrices get Muon. The embedding, the head, the norm and the biases get AdamW.
optimizer = fd.DistributedMuon(
    model.parameters(),
    lr=1e-2,
    adjust_lr_fn="match_rms_adamw",  # scales Muon's updates like AdamW's, so one rate serves both
    model=model,
    max_grad_norm=1.0,
    precision="compact",
)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 41)

torch.manual_seed(rank)  # each rank draws its own batches
for step in range(41):
    tokens = torch.randint(100, (128,))
    loss = nn.functional.cross_entropy(model(tokens), (tokens + 7) % 100)
    loss.backward()  # each matrix's gradient is summed on the rank that owns it
    optimizer.step()  # that rank orthogonalizes the update, and sends the new weight in FP8
    optimizer.zero_grad()
    scheduler.step()
    if step % 10 == 0 and rank == 0:
        print(f"step {step:2}  loss {loss.item():.4f}")

if dist.is_initialized():
    dist.destroy_process_group()
