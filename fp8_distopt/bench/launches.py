"""The `launches` benchmark: what the host does in a GPU's `step()` and `zero_grad()`, as buckets multiply.

It needs no GPU. The Triton backend runs on CPU tensors, with its kernels counted and not run.
"""

import gc
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from fp8_distopt.bench.growth import one_rank_of
from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.kernels import select_kernels
from fp8_distopt.layout import MIB
from fp8_distopt.optim.adam import DistributedAdam

_LAYERS, _WIDTH = 32, 96
_CASES = (("current", "full"), ("blockwise", "full"), ("mxfp8", "compact"))


class Counts(NamedTuple):
    buckets: int
    kernels: int  # Triton's launches
    operations: int  # torch's, other than views, allocations and collectives
    collectives: int
    calls: int  # of Python functions, without those of Triton's launcher


def count(layers_per_bucket: int, recipe: str = "current", layers: int = _LAYERS, **options: Any) -> Counts:
    """Count the third step of linear layers with biases, on the default process group if there is one."""
    linears = (nn.Linear(_WIDTH, _WIDTH, device="cpu") for _ in range(layers))
    model = convert_to_fp8(nn.Sequential(*linears).bfloat16(), recipe)
    params = list(model.parameters())
    grad_bytes = 4 if options.get("precision", "full") == "full" else 2
    cap_mb = layers_per_bucket * _WIDTH**2 * grad_bytes / MIB

    def backward() -> None:
        optimizer.wait_for_params()  # as forward would
        torch.stack([param.sum() for param in params]).sum().backward()

    def step() -> None:
        optimizer.step()
        optimizer.zero_grad()

    with _counted_kernels() as launched:
        optimizer = DistributedAdam(
            params, model=model, max_grad_norm=1.0, bucket_cap_mb=cap_mb, kernels="triton", **options
        )
        backward()
        step()
        backward()
        operations = _operations(step)
        backward()
        launched.clear()
        calls, kernels = _python_calls(step), len(launched)
        optimizer.wait_for_params()
    buckets = len(optimizer._engine.state.buffer.buckets)
    return Counts(buckets, kernels, operations["aten"], operations["c10d"], calls)


def run() -> str:
    lines = [f"Launches in step() and zero_grad(), for {_LAYERS} linear layers with biases"]
    headings = ("buckets", "Triton kernels", "torch operations", "collectives", "Python calls")
    lines.append(f"{'ranks':>5}  {'recipe':<10}{'precision':<9}" + "".join(f"{h:>18}" for h in headings))
    for ranks in (1, 8):
        for recipe, precision in _CASES:
            for layers_per_bucket in (8, 1):
                with one_rank_of(ranks) if ranks > 1 else nullcontext():
                    counts = count(
                        layers_per_bucket,
                        recipe,
                        precision=precision,
                        transport="native" if ranks > 1 else "auto",
                    )
                lines.append(f"{ranks:>5}  {recipe:<10}{precision:<9}" + "".join(f"{n:>18,}" for n in counts))
    lines.append("On 8 ranks, the next forward also makes each FP8 bucket's transposes, in one launch.")
    return "\n".join(lines)


@contextmanager
def _counted_kernels() -> Iterator[list[object]]:
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        launched: list[object] = []
        backend = select_kernels("triton", torch.device("cpu"))
        with mock.patch.object(backend, "run", lambda kernel, *_, **__: launched.append(kernel)):
            yield launched


def _operations(phase: Callable[[], None]) -> Counter[str]:
    """Count the outermost operations that do work, by namespace."""
    with torch.autograd.profiler.profile() as profile:
        phase()
    counts, events = Counter[str](), [event for event in profile.function_events if event.cpu_parent is None]
    while events:
        namespace, _, name = (event := events.pop()).name.partition("::")
        if namespace == "c10d" or (namespace == "aten" and "empty" not in name and not _may_be_view(name)):
            counts[namespace] += 1
        else:
            events += event.cpu_children
    return counts


def _may_be_view(name: str) -> bool:
    operator = getattr(torch.ops.aten, name)
    return any(getattr(operator, overload).is_view for overload in operator.overloads())


def _python_calls(phase: Callable[[], None]) -> int:
    events, earlier = Counter[str](), sys.getprofile()
    gc.collect()  # so that no finalizer of something else runs in the phase
    sys.setprofile(lambda _frame, event, _argument: events.update((event,)))
    try:
        phase()
    finally:
        sys.setprofile(earlier)
    return events["call"]
