"""Train a small FP8 language model with data, tensor and pipeline parallelism, to count in steps of seven.

    torchrun --nproc-per-node 8 examples/parallel.py --shard-params
    torchrun --nproc-per-node 2 examples/parallel.py --tp 1 --steps 40

The ranks that `--pp` and `--tp` leave are data-parallel. A run resumes from the checkpoint of the last one,
whatever sizes that had.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8_distopt as fd

VOCABULARY, WIDTH, BLOCKS = 100, 64, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


parser = argparse.ArgumentParser()
parser.add_argument("--pp", type=int, default=2, help="pipeline stages")
parser.add_argument("--tp", type=int, default=2, help="tensor-parallel ranks")
parser.add_argument("--shard-params", action="store_true", help="shard weights over the data-parallel ranks")
parser.add_argument("--steps", type=int, default=20, help="the step to stop at")
parser.add_argument("--checkpoint", type=Path, default="runs/parallel")
args = parser.parse_args()

dist.init_process_group("gloo")
shape = args.pp, dist.get_world_size() // (args.pp * args.tp), args.tp
mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "tp"))

torch.manual_seed(0)
blocks = [Block() for _ in range(BLOCKS)]
whole = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))

# A slice keeps the whole model's names, so the checkpoint fits any other number of stages.
number = mesh["pp"].get_local_rank()
model = whole[len(whole) * number // args.pp : len(whole) * (number + 1) // args.pp]
for layer in model:
    if isinstance(layer, Block):
        parallelize_module(layer, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fd.convert_to_fp8(layer)

stage = PipelineStage(model, number, args.pp, torch.device("cpu"), group=mesh["pp"].get_group())
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.cross_entropy)
optimizer = fd.DistributedAdam(
    model.parameters(),
    lr=3e-3,
    model=model,
    process_group=mesh["dp"].get_group(),
    pipeline_group=mesh["pp"].get_group(),  # the stages share the norm, and skip a step together
    max_grad_norm=1.0,
    shard_params=args.shard_params,
)
start = fd.load_checkpoint(args.checkpoint, model, optimizer)["step"] if args.checkpoint.exists() else 0

for step in range(start, args.steps):
    torch.manual_seed(step * shape[1] + mesh["dp"].get_local_rank())  # each replica draws its own batches
    tokens, losses = torch.randint(VOCABULARY, (128,)), []
    inputs = [tokens] if stage.is_first else []
    schedule.step(*inputs, target=(tokens + 7) % VOCABULARY, losses=losses)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == dist.get_world_size() - 1:  # only the last stage has the losses
        print(f"step {step:2}  norm {optimizer.grad_norm:.4f}  loss {torch.stack(losses).mean():.4f}")

fd.save_checkpoint(args.checkpoint, model, optimizer, {"step": max(start, args.steps)})
dist.destroy_process_group()
