"""A small model cut into pipeline stages, and the same model trained whole in one process."""

import contextlib
import functools
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining

import fp8_distopt as fd
from fp8_distopt.comm.sends import SendTransport

WIDTH, BLOCKS, MICROBATCHES, ROWS = 32, 4, 4, 4
SINGLE = ["GPipe", "1F1B"]
LOOPED = ["Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble"]
V_SHAPED = ["ZBVZeroBubble", "DualPipeV"]
SCHEDULES = SINGLE + LOOPED + V_SHAPED
ADAMW = {"lr": 1e-2, "eps": 1e-4}  # with a smaller eps, Adam amplifies the order of sums
MAX_NORM = 0.2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def whole_model(recipe=None, block=Block, blocks=BLOCKS):
    torch.manual_seed(0)
    model = nn.Sequential(*(block() for _ in range(blocks)))
    return fd.convert_to_fp8(model, recipe) if recipe else model


def device_of(model):
    return next(model.parameters()).device


def batch(step, replica):
    generator = torch.Generator().manual_seed(100 * step + replica)
    return torch.randn(2, MICROBATCHES * ROWS, WIDTH, generator=generator) * (1 + step % 3)


@functools.cache
def _groups(_world):
    """Two stages, and as many replicas as that leaves. The last group holds this rank alone."""
    grid = torch.arange(dist.get_world_size()).view(2, -1)
    parts = grid.t(), grid, grid.view(-1, 1)
    return [dist.new_subgroups_by_enumeration(part.tolist())[0] for part in parts]


def groups():
    return _groups(dist.group.WORLD)


class Pipeline:
    """This rank's stages of `model` under a schedule. `modules` keeps the parameters' names."""

    def __init__(self, name, model, loss_fn=F.mse_loss, **settings):
        self.pp, self.dp, _ = groups()
        rank, self.model = self.pp.rank(), model
        numbers = [rank] if name in SINGLE else [rank, rank + 2] if name in LOOPED else [rank, 3 - rank]
        count = 2 * len(numbers)
        size = len(model) // count
        self.modules = nn.ModuleList(model[size * n : size * (n + 1)] for n in numbers)
        stages = [
            pipelining.PipelineStage(module, number, count, device_of(model), group=self.pp)
            for module, number in zip(self.modules, numbers, strict=True)
        ]
        self.is_first, self.is_last = 0 in numbers, count - 1 in numbers
        self.stages, kind = stages, getattr(pipelining, f"Schedule{name}")
        self.schedule = kind(stages[0] if name in SINGLE else stages, MICROBATCHES, loss_fn, **settings)

    def optimizer(self, kind=fd.DistributedAdam, model=None, **options):
        model = self.modules if model is None else model
        defaults = {"pipeline_group": self.pp, "max_grad_norm": MAX_NORM, "bucket_cap_mb": 0.005}
        options = ADAMW | defaults | options
        return kind(model.parameters(), model=model, process_group=self.dp, kernels="torch", **options)

    def run(self, step, method="step"):
        (x, target), losses = batch(step, self.dp.rank()).to(device_of(self.model)), []
        inputs, labels = [x] * self.is_first, {"target": target, "losses": losses} if self.is_last else {}
        getattr(self.schedule, method)(*inputs, **labels)
        return losses

    def named_parameters(self):
        own = set(map(id, self.modules.parameters()))
        return [(name, p) for name, p in self.model.named_parameters() if id(p) in own and p.requires_grad]


def backward_in_one_process(model, step, divisor=MICROBATCHES):
    """As a schedule does it: add the micro-batches of all replicas, and then divide all that has gathered."""
    for replica in range(groups()[1].size()):
        for block in model:
            block.replica = replica
        inputs, targets = batch(step, replica).to(device_of(model))
        for x, target in zip(inputs.chunk(MICROBATCHES), targets.chunk(MICROBATCHES), strict=True):
            F.mse_loss(model(x), target).backward()
    divide_grads(model, divisor)


def divide_grads(model, divisor):
    for param in model.parameters():
        if param.grad is not None:
            param.grad.div_(divisor)


class Reference:
    """The whole model in one process: under `torch.optim.AdamW`, or under an optimizer of this package."""

    def __init__(self, model, kind=None, max_norm=MAX_NORM):
        self.model, self.kind, self.max_norm = model, kind, max_norm
        alone = {"model": model, "process_group": groups()[2], "kernels": "torch"} if kind else {}
        self.optimizer = (kind or torch.optim.AdamW)(model.parameters(), **ADAMW, **alone)

    def step(self, *batches, **options):
        for number in batches:
            backward_in_one_process(self.model, number, **options)
        divide_grads(self.model, groups()[1].size())
        self.norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def check(self, pipeline, *optimizers, tolerance=1e-4, norm=True):
        """The moments too, because both optimizers hide a constant factor on the gradient."""
        owner = {id(p): each for each in optimizers for group in each.param_groups for p in group["params"]}
        for optimizer in optimizers if norm else ():
            torch.testing.assert_close(optimizer.grad_norm, self.norm, rtol=tolerance, atol=0)
        for name, param in pipeline.named_parameters():
            actual, twin = owner[id(param)].full_state(param), self.model.get_parameter(name)
            state = self.optimizer.full_state(twin) if self.kind else self.optimizer.state[twin]
            for key, expected in ({"master": twin} | state).items():
                atol = tolerance * expected.abs().max().item()
                message = f"{name}/{key}: {{}}".format
                found = actual[key].cpu() if key == "step" else actual[key]  # AdamW counts on the host
                wanted = expected.cpu() if key == "step" else expected.detach()
                torch.testing.assert_close(found, wanted, rtol=0, atol=atol, msg=message, check_dtype=False)
            if getattr(param, "delayed_scales", None) is not None:
                assert param.delayed_scales.all() and torch.equal(param.delayed_scales, twin.delayed_scales)


@contextlib.contextmanager
def counted_elements():
    """Counts the elements that the CPU's transport is given, by collective."""
    counts = Counter()

    def counting(name):
        real = getattr(SendTransport, name)

        def call(self, tensor, *rest):
            counts[name] += tensor.numel()
            return real(self, tensor, *rest)

        return mock.patch.object(SendTransport, name, call)

    with counting("reduce_scatter"), counting("all_reduce"):
        yield counts
