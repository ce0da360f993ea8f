"""A small model with every tensor-parallel style, and a loop that trains it beside one process."""

import copy
from contextlib import nullcontext
from functools import cache

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import fp8_distopt as fd

WIDTH, LENGTH = 32, 8
ADAM = {"lr": 1e-2, "eps": 1e-4}


class Net(nn.Module):
    """`gain` and `mix` stay plain. `norm` becomes replicated DTensors, whose gradients are Partial."""

    def __init__(self, hidden=64, tokens=48):
        super().__init__()
        self.embed, self.mix = nn.Embedding(tokens, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.norm = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.head = nn.Linear(WIDTH, tokens, bias=False)

    def forward(self, tokens):
        x = self.mix(self.embed(tokens)) * self.gain
        if isinstance(weight := self.norm[1].weight, DTensor):
            x = DTensor.from_local(x, weight.device_mesh, [Replicate()], run_check=False)
        logits = self.head(self.down(F.gelu(self.up(self.norm(x)))))
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def mesh_of(**sizes):
    return _mesh(dist.group.WORLD, tuple(sizes.items()))


@cache
def _mesh(_job, sizes):
    names, shape = zip(*sizes, strict=True)
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def parallelize(model, mesh):
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "norm.*": SequenceParallel(sequence_dim=0),
        "up": ColwiseParallel(input_layouts=Shard(0), use_local_output=False),
        "down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
        "head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    return parallelize_module(model, mesh["tp"], plan)


def twins(mesh, **sizes):
    """Return a parallel model, and the same one whole."""
    torch.manual_seed(0)
    whole = Net(**sizes)
    return parallelize(copy.deepcopy(whole), mesh), whole


def adam(model, mesh, **options):
    options = {"process_group": mesh["dp"].get_group(), "bucket_cap_mb": 0.01} | options
    return fd.DistributedAdam(model.parameters(), **ADAM, model=model, kernels="torch", **options)


def batch(step, rank):
    return torch.randint(40, (4, LENGTH), generator=torch.Generator().manual_seed(100 * step + rank))


def backward(model, tokens, scale=1.0):
    with loss_parallel() if isinstance(model.head.weight, DTensor) else nullcontext():
        (loss := model(tokens)).mul(scale).backward()
    return full(loss)


def both_backward(model, whole, mesh, step):
    ranks = mesh["dp"].size()
    backward(model, batch(step, mesh["dp"].get_local_rank()))
    for rank in range(ranks):
        backward(whole, batch(step, rank), 1 / ranks)


def full(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()


def assert_follows(model, whole, tolerance=2e-5):
    ours, theirs = ({name: full(p) for name, p in each.named_parameters()} for each in (model, whole))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
