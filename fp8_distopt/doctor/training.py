"""Takes a step of a small model with the real optimizer, and saves and loads it."""

from __future__ import annotations

import secrets
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp8_distopt.checkpoint.load import load_checkpoint
from fp8_distopt.checkpoint.save import save_checkpoint
from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.errors import CheckpointError
from fp8_distopt.optim.adam import DistributedAdam

# The optimizer's keywords, the weights' dtype, and the allowed error relative to a tensor's norm.
SETTINGS: dict[str, tuple[dict[str, Any], torch.dtype, float]] = {
    "full": ({}, torch.float32, 1e-4),
    "compact": ({"precision": "compact", "shard_grads": True}, torch.bfloat16, 0.1),
}
_SHAPES = (512, 512), (300, 77), (1000,)
_BETA = 0.9


def check_step(name: str, control: ControlGroup, device: torch.device, grid: dict[str, Any]) -> str | None:
    """Collective. Return what is wrong after one step, in which the mean gradient is known."""
    _, dtype, tolerance = SETTINGS[name]
    model, optimizer = _stepped(name, control, device, grid)
    mean_weight = sum(map(_weight_of, range(control.size))) / control.size
    problem = None
    for number, param in enumerate(model.parameters()):
        expected = (1 - _BETA) * (_random(number, 1) + mean_weight * _random(number, 2))
        state = {key: value.cpu() for key, value in optimizer.full_state(param).items()}
        if not (error := float((state["exp_avg"] - expected).norm() / expected.norm())) <= tolerance:
            problem = f"the ranks' mean gradient is off by {error:.2%}"
        # Within one rounding, since a 16-bit master has its own.
        elif not torch.allclose(param.detach().cpu().float(), state["master"], torch.finfo(dtype).eps, 1e-8):
            problem = "the gathered weights differ from their masters"
    return problem


def check_folder(
    folder: Path, control: ControlGroup, device: torch.device, grid: dict[str, Any]
) -> tuple[str, str | None]:
    """Collective. Save and load in a new part of `folder`. Return the times, and what is wrong."""
    own = folder / f"fp8-distopt-doctor-{control.broadcast_text(0, secrets.token_hex(4))}"
    saved, loaded = _stepped("full", control, device, grid), _build("full", device, grid, seed=3)
    try:
        with fail_together(control):
            if not folder.is_dir():
                raise CheckpointError(f"{folder} is not a folder. Create it, or mount it on every node.")
        began = time.perf_counter()
        save_checkpoint(own / "checkpoint", *saved)
        middle = time.perf_counter()
        load_checkpoint(own / "checkpoint", *loaded)
        times = f"saved in {middle - began:.2f} s, loaded in {time.perf_counter() - middle:.2f} s"
    except CheckpointError as error:
        return "", str(error)
    finally:
        if control.rank == 0:
            shutil.rmtree(own, ignore_errors=True)
    pairs = list(zip(_all_state(*saved), _all_state(*loaded), strict=True))
    return times, None if all(
        torch.equal(*pair) for pair in pairs
    ) else "what was loaded is not what was saved"


def _build(
    name: str, device: torch.device, grid: dict[str, Any], seed: int
) -> tuple[nn.Module, DistributedAdam]:
    options, dtype, _ = SETTINGS[name]
    model = nn.ParameterList(_random(number, seed).to(device, dtype) for number in range(len(_SHAPES)))
    return model, DistributedAdam(model.parameters(), 0.1, (_BETA, 0.999), model=model, **options, **grid)


def _stepped(
    name: str, control: ControlGroup, device: torch.device, grid: dict[str, Any]
) -> tuple[nn.Module, DistributedAdam]:
    model, optimizer = _build(name, device, grid, seed=0)
    grads = [_random(n, 1) + _weight_of(control.rank) * _random(n, 2) for n in range(len(_SHAPES))]
    params = list(model.parameters())
    torch.autograd.backward([param * 1 for param in params], [grad.to(params[0]) for grad in grads])
    optimizer.step()
    optimizer.wait_for_params()
    return model, optimizer


def _weight_of(rank: int) -> float:
    return rank % 4 / 2


def _random(number: int, seed: int) -> torch.Tensor:
    return torch.randn(_SHAPES[number], generator=torch.Generator().manual_seed(10 * seed + number))


def _all_state(model: nn.Module, optimizer: DistributedAdam) -> list[torch.Tensor]:
    return [
        t.detach() for param in model.parameters() for t in (param, *optimizer.full_state(param).values())
    ]
