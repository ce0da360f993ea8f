"""The baselines from PyTorch and torchao: DDP, ZeroRedundancyOptimizer and FSDP2."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fp8_distopt.bench.candidate import Candidate, Settings, TrainLoop
from fp8_distopt.bench.tasks import MAX_GRAD_NORM, WEIGHT_DECAY, Linears, Task, fused_adamw


def _of_task(model: nn.Module, task: Task) -> torch.optim.Optimizer:
    return task.optimizer(model)


def _zero_redundancy(model: nn.Module, task: Task, **options: Any) -> torch.optim.Optimizer:
    """`overlap_with_ddp` stays off: it steps before the norm is known, so it cannot clip."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, lr=task.lr, weight_decay=WEIGHT_DECAY, fused=True, **options
    )


def _adamw_8bit(model: nn.Module, task: Task) -> torch.optim.Optimizer:
    optim = importlib.import_module("torchao.optim")
    return optim.AdamW8bit(model.parameters(), task.lr, weight_decay=WEIGHT_DECAY)


def train_loop(
    task: Task, model: nn.Module, optimizer: torch.optim.Optimizer, clip: Callable[[float], Any] | None = None
) -> TrainLoop:
    """Return the standard PyTorch loop. `clip(max_norm)` defaults to `clip_grad_norm_`."""
    clip = clip or partial(nn.utils.clip_grad_norm_, list(model.parameters()))

    def iterate(batch: torch.Tensor) -> tuple[torch.Tensor, Any]:
        loss = task.loss(model, batch)
        loss.backward()
        norm = clip(MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm

    return TrainLoop(iterate)


def _ddp(
    task: Task,
    device: torch.device,
    make_optimizer: Callable[..., torch.optim.Optimizer] = _of_task,
    compress: bool = False,
    parameters_as_bucket_view: bool = False,
    **options: Any,
) -> TrainLoop:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    model = task.model(device)
    if parameters_as_bucket_view:
        make_optimizer = partial(make_optimizer, parameters_as_bucket_view=True)
    optimizer = make_optimizer(model, task)
    wrapped = nn.parallel.DistributedDataParallel(model, **options)
    if compress:  # the lambda avoids DDP's check that rejects this hook on gloo, which can sum BF16
        wrapped.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))
    return train_loop(task, wrapped, optimizer)


class _Fp32Products(torch.autograd.Function):
    """A BF16 linear function that multiplies in FP32, for processors that are slow in BF16.

    It saves the weight itself, which FSDP2 can free, and not its copy in FP32.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x.float(), weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        (x, weight), grad = ctx.saved_tensors, grad.float()
        grad_x = (grad @ weight.float()).to(x.dtype) if ctx.needs_input_grad[0] else None
        return grad_x, (grad.flatten(0, -2).t() @ x.flatten(0, -2).float()).to(weight.dtype)


class _LinearInFp32(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        product = _Fp32Products.apply(input, self.weight)
        return product if self.bias is None else product + self.bias


def _initialize_shards(model: nn.Module, task: Linears, device: torch.device) -> None:
    """Give a sharded meta model the task's values, with one layer whole at a time."""
    from torch.distributed.tensor import distribute_tensor

    model.to_empty(device=device)
    for block, whole in zip(task.blocks(model), task.blocks(task.on_meta()), strict=True):
        task.initialize(whole.to_empty(device=device))
        for name, values in whole.state_dict().items():
            param: Any = block.get_parameter(name).detach()
            param.copy_(distribute_tensor(values, param.device_mesh, param.placements, src_data_rank=None))
        whole.to("meta")


def _fsdp2(
    task: Task,
    device: torch.device,
    layers_per_group: int,
    reshard_after_forward: bool,
    float8: bool = False,
    bf16: bool = False,
    fp32_products: bool = False,
    from_meta: bool = False,
) -> TrainLoop:
    """`layers_per_group=0` shards the whole model as one unit."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = cast(Linears, task).on_meta() if from_meta else task.model(device)
    options: dict[str, Any] = {"mesh": init_device_mesh(device.type, (dist.get_world_size(),))}
    if float8:
        ao = importlib.import_module("torchao.float8")
        config = ao.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
        ao.convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "head")
    if float8 or bf16:
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for layer in model.modules() if fp32_products else ():
        if type(layer) is nn.Linear:
            layer.__class__ = _LinearInFp32
    blocks = task.blocks(model)
    for block in blocks if float8 else ():
        block.compile()  # torchao's casts are slow unless the compiler fuses them
    for first in range(0, len(blocks), layers_per_group) if layers_per_group else ():
        group = blocks[first : first + layers_per_group]
        fully_shard(group, reshard_after_forward=reshard_after_forward, **options)
    fully_shard(model, reshard_after_forward=False, **options)
    if from_meta:
        _initialize_shards(model, cast(Linears, task), device)
    optimizer = fused_adamw(model, task)
    if float8:
        optimizer.register_step_post_hook(lambda *_: ao.precompute_float8_dynamic_scale_for_fsdp(model))
    return train_loop(task, model, optimizer)


_VIEW = {"gradient_as_bucket_view": True}
_DDP_SPEED: list[Settings] = [
    *({**_VIEW, "bucket_cap_mb": size} for size in (8, 4, 25, 100)),
    {**_VIEW, "bucket_cap_mb": 8, "static_graph": True},
    {"gradient_as_bucket_view": False},
]
_DDP_MEMORY: list[Settings] = [_VIEW, {**_VIEW, "bucket_cap_mb": 4}]
_FSDP2_SPEED = [
    *({"layers_per_group": count, "reshard_after_forward": False} for count in (1, 4, 0)),
    {"layers_per_group": 1, "reshard_after_forward": True},
]
_FSDP2_FROM_META = [{**_FSDP2_SPEED[-1], "from_meta": True}]

DDP = Candidate("DDP, fused AdamW", _ddp, _DDP_SPEED, _DDP_MEMORY)
DDP_BF16 = Candidate(
    "DDP, BF16 hook", partial(_ddp, compress=True), _DDP_SPEED[:3], [_VIEW], low_precision=True
)
ZERO = Candidate(
    "ZeroRedundancyOptimizer",
    partial(_ddp, make_optimizer=_zero_redundancy),
    [{**each, "parameters_as_bucket_view": view} for each in _DDP_SPEED[:3:2] for view in (True, False)],
    _DDP_MEMORY,
)
TORCHAO = Candidate(
    "DDP, torchao 8-bit AdamW",
    partial(_ddp, make_optimizer=_adamw_8bit),
    _DDP_SPEED[:3:2],
    [_VIEW],
    low_precision=True,
    package="torchao",
    compiles=True,
)
FSDP2 = Candidate("FSDP2, fused AdamW", _fsdp2, _FSDP2_SPEED, _FSDP2_SPEED[-1:])
FSDP2_BF16 = Candidate(
    "FSDP2, BF16", partial(_fsdp2, bf16=True), _FSDP2_SPEED, _FSDP2_FROM_META, low_precision=True
)
FSDP2_BF16_GATHER = Candidate(
    "FSDP2, BF16, FP32 products",
    partial(_fsdp2, bf16=True, fp32_products=True),
    _FSDP2_SPEED,
    _FSDP2_FROM_META,
    low_precision=True,
)
FSDP2_FLOAT8 = Candidate(
    "FSDP2, torchao float8",
    partial(_fsdp2, float8=True),
    _FSDP2_SPEED,
    _FSDP2_SPEED[-1:],
    low_precision=True,
    package="torchao",
    compiles=True,
    needs_gpu=True,
)
