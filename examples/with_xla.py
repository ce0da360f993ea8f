"""Train with FP8 weights, with one replica on each XLA device.

Without a TPU, run `PJRT_DEVICE=CPU CPU_NUM_DEVICES=2 python examples/with_xla.py`.
"""

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.runtime as xr
from torch import nn

import fp8_distopt as fd


def train(ordinal: int) -> None:
    if xr.process_count() > 1:  # replicas that are threads of one process need no process group
        dist.init_process_group("gloo", init_method="xla://")
    device = torch_xla.device()
    model = fd.convert_to_fp8(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)).to(device))
    optimizer = fd.DistributedAdam(model.parameters(), lr=1e-2, model=model, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
    generator = torch.Generator().manual_seed(ordinal)

    for step in range(50):
        x = torch.randn(32, 32, generator=generator).to(device)
        loss = (model(x) - x[:, :16]).square().mean()
        loss.backward()
        optimizer.step()  # also ends the traced graph, so torch_xla.sync() is not needed
        optimizer.zero_grad()
        scheduler.step()
        if ordinal == 0 and step % 7 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    torch_xla.launch(train)
