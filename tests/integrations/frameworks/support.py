"""Runs a framework on the reused ranks, and leaves nothing of it behind."""

import contextlib
import functools
import os
import sys
import time
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fp8_distopt.optim.grads.store import GradStore
from tests.ranks import TIMEOUT_SECONDS

OPTIONS = {"kernels": "torch", "bucket_cap_mb": 0.002}
KERNELS = {"cpu": "torch", "cuda": "auto"}
GRADS, PARAMS = {"shard_grads": True}, {"shard_params": True}
KEPT = [PARAMS | {"keep_for_backward": True}, PARAMS | {"keep_until_step": True}]
# A larger eps keeps Adam from turning the rounding of a tiny gradient into a whole step.
ADAMW = {"lr": 1e-2, "eps": 1e-4, "betas": (0.8, 0.95)}
CLIP = 0.05


def device_type():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def ranks_per_node():
    """The frameworks take a local rank for a GPU's index, so ranks that share one pose as nodes."""
    size = dist.get_world_size()
    return min(size, torch.cuda.device_count()) if device_type() == "cuda" else size


def launched(function):
    """Run with the environment variables that torchrun would set. Ranks with GPUs take their own kernels."""

    @functools.wraps(function)
    def wrapper(**arguments):
        rank, local, kernels = dist.get_rank(), ranks_per_node(), KERNELS[device_type()]
        variables = {"RANK": rank, "LOCAL_RANK": rank % local, "GROUP_RANK": rank // local}
        variables |= {"WORLD_SIZE": dist.get_world_size(), "LOCAL_WORLD_SIZE": local}
        variables |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1, "FP8_DISTOPT_KERNELS": kernels}
        try:
            with (
                mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}),
                mock.patch.dict(OPTIONS, kernels=kernels),
            ):
                return function(**arguments)
        finally:
            reset_accelerate()

    return wrapper


def reset_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def make_layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 16))


def make_groups(model):
    matrices, vectors = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    return [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0, "lr": 3e-2}]


def make_loader(rows=80):
    """On two ranks, five batches each: the epoch's last step accumulates fewer than the others."""
    inputs = torch.randn(rows, 16, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(inputs, inputs.flip(1).sin()), batch_size=8)


@contextlib.contextmanager
def counted_reductions():
    """Yield a function that says how often each bucket was reduce-scattered."""
    with mock.patch.object(
        GradStore, "reduce_scatter", autospec=True, side_effect=GradStore.reduce_scatter
    ) as send:
        yield lambda: send.call_count / len({id(call.args[0]) for call in send.call_args_list})


@contextlib.contextmanager
def slow_saves():
    """Make rank 0's first `torch.save` outlast the default group's timeout."""
    save, delays = torch.save, iter([4.5] * (dist.get_rank() == 0))
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
    with mock.patch.object(torch, "save", lambda *a, **k: (time.sleep(next(delays, 0)), save(*a, **k))):
        yield
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT_SECONDS))


def assert_same_run(ours, stock, tolerance=1e-4):
    """Each has "norms", "weights" and the saved "optimizer", whose moments show a wrong constant factor."""
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, check_device=False)
    assert min(stock["norms"]) > CLIP, "the clipping must be active"
    close(torch.tensor(ours["norms"]), torch.tensor(stock["norms"][-len(ours["norms"]) :]), atol=0)
    close(ours["weights"], stock["weights"], atol=tolerance / 10)
    assert ours["optimizer"]["state"].keys() == stock["optimizer"]["state"].keys()
    for index, expected in stock["optimizer"]["state"].items():
        for key, value in expected.items():
            close(ours["optimizer"]["state"][index][key], value, atol=tolerance * float(value.abs().max()))
    for group, expected in zip(*(run["optimizer"]["param_groups"] for run in (ours, stock)), strict=True):
        own = "momentum" if "nesterov" in expected else "betas"
        assert all(group[key] == expected[key] for key in ("lr", own, "eps", "weight_decay"))


def assert_identical(run, other):
    torch.testing.assert_close(run["weights"], other["weights"], rtol=0, atol=0)
    torch.testing.assert_close(run["optimizer"]["state"], other["optimizer"]["state"], rtol=0, atol=0)


def assert_no_whole_copies(model):
    """An edit's record holds the weight in FP32, which a load under `shard_params` must not leave behind."""
    edits = [param.fp8.edit for param in model.parameters() if hasattr(param, "fp8")]
    assert edits and all(edit is None or (edit.values is None and not edit.origins) for edit in edits)


def assert_resumes(train, folder, saved, ours, stock):
    """Check an exact resume, and that each side resumes from the other. `saved` names a run's checkpoint."""
    assert_identical(train(True, folder / "resumed", resume=folder / "ours" / saved), ours)
    assert_same_run(train(True, folder / "switched", resume=folder / "stock" / saved), stock)
    assert_same_run(train(False, folder / "back", resume=folder / "ours" / saved), stock)


@launched
def resume_alone(train, folder, saved):
    runs = (train(n == "ours", folder / f"{n}-alone", resume=folder / n / saved) for n in ("ours", "stock"))
    assert_same_run(*runs)
