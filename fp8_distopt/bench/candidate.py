"""The optimizer setups that the distributed benchmarks compare: this package's, and the baselines."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from fp8_distopt.bench.tasks import MAX_GRAD_NORM, WEIGHT_DECAY, Linears, Task
from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.optim.optimizer import DistributedOptimizer
from fp8_distopt.runtime import devices

Settings = Mapping[str, Any]


class TrainLoop(NamedTuple):
    """`iterate(batch)` runs forward, backward, clipping and step. It returns the loss and gradient norm."""

    iterate: Callable[[torch.Tensor], tuple[torch.Tensor, Any]]
    wait: Callable[[], object] = lambda: None  # waits for communication that is still in flight
    sum_gradients: Callable[[torch.Tensor], object] | None = None  # forward and backward, with no step


@dataclass(frozen=True)
class Candidate:
    """An optimizer setup, with the settings to try for it. Each list starts with the likely best."""

    name: str
    build: Callable[..., TrainLoop]  # called on each rank as build(task, device, **settings); must pickle
    speed_settings: Sequence[Settings]
    memory_settings: Sequence[Settings]
    low_precision: bool = False  # its losses get a wider tolerance against the reference
    package: str | None = None
    needs_gpu: bool = False
    compiles: bool = False
    is_ours: bool = False

    def skip_reason(self, device: torch.device) -> str | None:
        if self.needs_gpu and devices.is_host(device):
            return "needs a GPU"
        try:
            found = self.package is None or importlib.util.find_spec(self.package) is not None
        except ImportError:
            found = False
        fix = "; install the bench extra" if self.package in ("torchao", "deepspeed", "megatron.core") else ""
        return None if found else f"{self.package} is not installed{fix}"


def ours(name: str, recipe: str | None = None, tuned: bool = True, **options: Any) -> Candidate:
    """Return our optimizer as a candidate, with FP8 weights if there is a `recipe`."""
    settings = [{}, *({"bucket_cap_mb": size} for size in (4, 8, 32) if tuned)]
    low_precision = recipe is not None or options.get("precision", "full") != "full"
    build = partial(_build_ours, recipe=recipe, **options)
    return Candidate(name, build, settings, settings[:2], low_precision, compiles=True, is_ours=True)


def ours_with_shard_params(name: str) -> Candidate:
    """`keep_for_backward` is the counterpart of FSDP2's `reshard_after_forward=False`.

    An emulated matmul takes either orientation, so on a CPU the transposes only cost time and memory.
    """
    lean: Settings = {"transpose_cache": False}
    kept = [{**lean, "keep_for_backward": True, "bucket_cap_mb": size} for size in (16, 8)]
    return replace(
        ours(name, "current", precision="compact", shard_params=True),
        speed_settings=[{**lean, "bucket_cap_mb": 32}, *kept, {}],
        memory_settings=[{**each, "from_meta": True} for each in ({**lean, "bucket_cap_mb": 4}, {})],
    )


def _build_ours(
    task: Task,
    device: torch.device,
    recipe: str | None,
    optimizer_class: Callable[..., DistributedOptimizer] = DistributedAdam,
    from_meta: bool = False,
    transpose_cache: bool = True,
    **options: Any,
) -> TrainLoop:
    if from_meta:
        model = cast(Linears, task).on_meta()
        options |= {"init_fn": Linears.initialize, "device": device}
    else:
        model = task.model(device)
    if recipe:
        convert_to_fp8(model, recipe, transpose_cache=transpose_cache)
    options |= {"weight_decay": WEIGHT_DECAY, "max_grad_norm": MAX_GRAD_NORM}
    optimizer = optimizer_class(model.parameters(), task.lr, model=model, **options)

    def iterate(batch: torch.Tensor) -> tuple[torch.Tensor, Any]:
        loss = task.loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss, optimizer.grad_norm

    def sum_gradients(batch: torch.Tensor) -> None:
        task.loss(model, batch).backward()
        torch.nn.utils.get_total_norm([param.grad for param in model.parameters() if param.grad is not None])
        optimizer.zero_grad()

    return TrainLoop(iterate, optimizer.wait_for_params, sum_gradients)
