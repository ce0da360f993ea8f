"""What training scripts do around a tensor-parallel model."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import fp8_distopt as fd
from tests.optim.parallel.dtensor_models import adam, full, mesh_of

pytestmark = pytest.mark.slow


def mlp(mesh=None):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Linear(32, 32))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return model if mesh is None else parallelize_module(model, mesh["tp"], plan)


def run(habit, mesh):
    torch.manual_seed(0)
    model = fd.convert_to_fp8(mlp(mesh))
    optimizer = adam(model, mesh)
    scaler = torch.amp.GradScaler("cpu", enabled=habit == "scaler")
    forward = torch.compile(model, backend="aot_eager") if habit == "compile" else model
    for step in range(2):
        x = torch.randn(16, 32, requires_grad=True)
        y = checkpoint(model, x, use_reentrant=bool(step)) if habit == "checkpoint" else forward(x)
        scaler.scale(y.square().mean()).backward()
        with implicit_replication() if habit == "scaler" else nullcontext():
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=habit != "zeros")
        if habit == "to":
            model.to("cpu")  # which swaps each DTensor for another
    return [full(optimizer.full_state(param)["master"]) for param in model.parameters()]


def check_habits(habits):
    mesh = mesh_of(dp=dist.get_world_size() // 2, tp=2)
    expected = run(None, mesh)
    for habit in habits:
        torch.testing.assert_close(run(habit, mesh), expected, msg=f"{habit} changes the result")


def test_habits_leave_the_result_as_it_is(ranks):
    ranks.run(4, check_habits, habits=["scaler", "checkpoint", "zeros", "to"])


def test_compiling_leaves_the_result_as_it_is(ranks):
    ranks.run(2, check_habits, habits=["compile"])


def check_zero_bubble():
    from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

    mesh = mesh_of(pp=2, dp=1, tp=2)
    own, group = range(mesh["pp"].get_local_rank(), 4, 2), mesh["pp"].get_group()
    torch.manual_seed(0)
    whole = fd.convert_to_fp8(nn.Sequential(*(mlp() for _ in range(4))), "mxfp8")
    torch.manual_seed(0)
    model = fd.convert_to_fp8(nn.ModuleList([mlp(mesh) for _ in range(4)][own.start :: 2]), "mxfp8")
    stages = [
        PipelineStage(m, n, 4, torch.device("cpu"), group=group) for m, n in zip(model, own, strict=True)
    ]
    schedule = ScheduleInterleavedZeroBubble(stages, 2, loss_fn=nn.functional.mse_loss)
    optimizer, (x, target) = adam(model, mesh, pipeline_group=group), torch.randn(2, 64, 32)
    schedule.step(x) if own.start == 0 else schedule.step(target=target)
    for part in zip(x.chunk(2), target.chunk(2), strict=True):
        (nn.functional.mse_loss(whole(part[0]), part[1]) / 2).backward()
    expected = [param.grad for param in whole[own.start :: 2].parameters()]
    torch.testing.assert_close([full(param.grad) for param in model.parameters()], expected)
    optimizer.step()
    torch.testing.assert_close(
        optimizer.grad_norm, nn.utils.get_total_norm([p.grad for p in whole.parameters()])
    )


def test_a_zero_bubble_schedule_adds_to_the_gradients_of_dtensors(ranks):
    ranks.run(4, check_zero_bubble)
