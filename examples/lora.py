"""Train LoRA adapters on top of a frozen FP8 base model.

Run with `python examples/lora.py`, or with `torchrun --nproc-per-node 2 examples/lora.py`.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd


class Lora(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


rank = int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    dist.init_process_group("gloo")

torch.manual_seed(0)
pretrained = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
# The fine-tuning task is to imitate a slightly modified copy of the base model.
teacher = copy.deepcopy(pretrained).requires_grad_(False)
teacher[2].weight += 0.05 * torch.randn(128, 2) @ torch.randn(2, 256)

model = nn.Sequential(Lora(pretrained[0]), nn.GELU(), Lora(pretrained[2]))
fd.convert_to_fp8(model, frozen=True)  # converts the frozen base; the adapters stay in FP32
optimizer = fd.DistributedAdam(model.parameters(), lr=1e-2, model=model)  # only the adapters get state

torch.manual_seed(1 + rank)  # each rank draws its own batches
for step in range(101):
    x = torch.randn(64, 128)
    loss = nn.functional.mse_loss(model(x), teacher(x))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 25 == 0 and rank == 0:
        print(f"step {step:3}  loss {loss.item():.4f}")

if dist.is_initialized():
    dist.destroy_process_group()
