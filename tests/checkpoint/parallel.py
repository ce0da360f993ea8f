"""A model for any data, tensor and pipeline size, whose gradients do not depend on the layout."""

import functools
import zlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fp8_distopt as fd
from fp8_distopt.runtime.dtensors import local_tensor
from tests.oracle import assert_same_bits, rank_count

COLUMNS = {"a.weight": Shard(0), "a.bias": Shard(0), "b.weight": Shard(1), "b.bias": Replicate()}
ROWS = {"a.weight": Shard(1), "a.bias": Replicate(), "b.weight": _StridedShard(0, split_factor=2)}
ODD = {"odd": Shard(0), "single": Shard(0), "cube": Shard(1), "frozen": Shard(1), "statistic": Shard(0)}
TIED = ("embed.weight", "head.weight")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(64, 128), nn.Linear(128, 64)
        self.odd, self.single = nn.Parameter(torch.randn(37, 19)), nn.Parameter(torch.randn(1, 5))
        self.cube, self.plain = nn.Parameter(torch.randn(3, 7, 33)), nn.Parameter(torch.randn(700))
        self.frozen = nn.Parameter(torch.randn(9, 5), requires_grad=False)
        self.register_buffer("statistic", torch.randn(5))
        self.note = int(torch.randint(1000, ()))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def whole_model(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict(
        {"embed": nn.Embedding(11, 64), "0": Block(), "1": Block(), "head": nn.Embedding(11, 64)}
    )
    model["head"].weight = model["embed"].weight
    model.shared = nn.Parameter(torch.randn(300))  # which every stage has, under one name
    return model


def stage_of(model, stage):
    for name in ("1", "head") if stage == 0 else ("embed", "0"):
        del model[name]
    return model


@functools.cache
def _mesh(_world, pp, tp):
    return init_device_mesh("cpu", (pp, rank_count() // pp // tp, tp), mesh_dim_names=("pp", "dp", "tp"))


def mesh_of(pp=1, tp=1):
    return _mesh(dist.group.WORLD, pp, tp)


def distribute(model, mesh, plan):
    for block in (module for module in model.modules() if isinstance(module, Block)):
        for name, placement in (plan | ODD).items():
            path, _, leaf = name.rpartition(".")
            old = getattr(module := block.get_submodule(path), leaf)
            new = distribute_tensor(old.detach(), mesh, [placement], src_data_rank=None)
            setattr(
                module, leaf, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            )


def groups_of(model):
    """The stages have different numbers of groups, with different settings."""
    rates = {"0": 0.01, "1": 0.02}
    groups = {}
    for name, param in model.named_parameters():
        lr = rates.get(name[0], 0.03) / (2 if name == "0.plain" else 1)
        groups.setdefault(lr, []).append(param)
    return [{"params": params, "lr": lr} for lr, params in groups.items()]


def build(seed=0, pp=1, tp=1, plan=COLUMNS, recipe=None, kind=fd.DistributedAdam, **options):
    model = whole_model(seed)
    if pp * tp > 1:
        mesh = mesh_of(pp, tp)
        options = {"process_group": mesh["dp"].get_group(), **options}
    if pp > 1:
        options = {"pipeline_group": mesh["pp"].get_group(), **options}
        stage_of(model, mesh["pp"].get_local_rank())
    if tp > 1:
        distribute(model, mesh["tp"], plan)
    if recipe is not None:
        fd.convert_to_fp8(model, recipe)
        assert sum(isinstance(local_tensor(param), fd.Fp8Weight) for param in model.parameters()) == 4 // pp
    groups = groups_of(model)
    for group in groups if seed else ():
        group["lr"] = 1.0  # a load must set it
    return model, kind(groups, model=model, kernels="torch", **{"bucket_cap_mb": 0.02} | options)


def gradient(name, shape, step):
    seed = zlib.crc32(f"{TIED[0] if name in TIED else name} {step}".encode())
    return torch.randint(-64, 64, shape, generator=torch.Generator().manual_seed(seed)) / 64


def train(model, optimizer, steps):
    for step in steps:
        for name, param in model.named_parameters():
            if param.requires_grad:
                grad = gradient(name, param.shape, step)
                if isinstance(param, DTensor):
                    grad = distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)
                param.backward(grad)
        optimizer.step()
        optimizer.zero_grad()


def adamw_after(steps):
    """The oracle: the whole model in one process, under torch's optimizer."""
    model = whole_model(0)
    optimizer = torch.optim.AdamW(groups_of(model))
    train(model, optimizer, range(steps))
    return model, optimizer


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def state_by_name(model, optimizer):
    """Collective. Every master, moment and other tensor of this stage, in its global shape."""
    names = {id(param): name for name, param in model.named_parameters()}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    is_ours = hasattr(optimizer, "full_state_dict")
    state = (optimizer.full_state_dict() if is_ours else optimizer.state_dict())["state"]
    found = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) in names and value.requires_grad:
            record = state[next(number for number, param in enumerate(params) if param is value)]
            found |= {f"{name}/{key}": t for key, t in {"master": value.detach(), **record}.items()}
        else:
            found[name] = whole(torch.as_tensor(value).detach())
    return found


def assert_follows_adamw(model, optimizer, steps):
    expected = state_by_name(*adamw_after(steps))
    for name, actual in state_by_name(model, optimizer).items():
        torch.testing.assert_close(actual, expected[name], rtol=1e-5, atol=1e-6, msg=f"{name}: {{}}".format)


def assert_same_state(actual, expected):
    """`expected` may have other stages' names too."""
    for name, value in actual.items():
        assert_same_bits(value, expected[name])


def local_bits(model, optimizer):
    """What this rank computes with, besides its state: weights, FP8 codes and scales, and amax histories."""
    optimizer.wait_for_params()
    found = {}
    for name, param in model.named_parameters():
        local = local_tensor(param)
        inner = ("codes", "scale", "delayed_scales") if isinstance(local, fd.Fp8Weight) else ("data",)
        found |= {f"{name}/{key}": t.clone() for key in inner if (t := getattr(local, key)) is not None}
    for number, fp8 in optimizer.full_state_dict()["fp8_distopt"]["fp8"].items():
        found |= {f"{number}/{name}": part for name, part in fp8["parts"].items()}
    return found
