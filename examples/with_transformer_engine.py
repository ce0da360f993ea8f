"""Train Transformer Engine layers whose weights are stored in FP8. Needs a GPU with FP8 tensor cores.

Run with `python examples/with_transformer_engine.py [delayed|current|blockwise|mxfp8]`, or under `torchrun`.
"""

import os
import sys

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from torch import nn
from transformer_engine.common import recipe as recipes

import fp8_distopt as fd

recipe = {
    "delayed": recipes.DelayedScaling,
    "current": recipes.Float8CurrentScaling,
    "blockwise": recipes.Float8BlockScaling,
    "mxfp8": recipes.MXFP8BlockScaling,
}[sys.argv[1] if len(sys.argv) > 1 else "current"]()

if "RANK" in os.environ:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
rank = dist.get_rank() if dist.is_initialized() else 0

options = {"params_dtype": torch.bfloat16, "fuse_wgrad_accumulation": True}
with te.fp8_model_init(recipe=recipe, preserve_high_precision_init_val=True):
    model = nn.Sequential(te.Linear(128, 256, **options), nn.GELU(), te.Linear(256, 128, **options))
optimizer = fd.DistributedAdam(model.parameters(), lr=5e-3, model=model, max_grad_norm=1.0)

torch.manual_seed(rank)  # each rank draws its own batches
for step in range(41):
    x = torch.randn(128, 128).to(model[0].bias)
    with te.fp8_autocast(fp8_recipe=recipe):
        loss = nn.functional.mse_loss(model(x).float(), x.flip(1).float())
    loss.backward()  # the weight-gradient matmuls accumulate directly into the buckets
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 and rank == 0:
        print(f"step {step:2}  loss {loss.item():.4f}")

if "RANK" in os.environ:
    dist.destroy_process_group()
