"""The whole FP8 step on one rank, against bare fused AdamW and against stock operations."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import torch
from torch import nn

from fp8_distopt.bench.report import Report, timed_rows
from fp8_distopt.bench.stock import MAX_GRAD_NORM, StockStep
from fp8_distopt.bench.timing import Contender, time_in_turns
from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.precision import PRESETS
from fp8_distopt.recipes import RECIPES
from fp8_distopt.runtime import devices

OURS = "fp8_distopt, whole FP8 step"
ADAMW = "AdamW(fused=True), FP32 only"
STOCK = "stock operations, whole FP8 step"
COMPILED = "torch.compile, whole FP8 step"
COPY = "copy of the gradients"
FORMATS = [("current", preset) for preset in PRESETS] + [(r, "full") for r in RECIPES if r != "current"]

# Per parameter: the norm reads 4, Adam reads 16 and writes 13, and the transpose reads 1 and writes 1.
_BYTES_MOVED = 35
_BYTES_MOVED_BY_ADAMW = 28
_TENSORS_PER_MILLION, _SMALL = 200, (64, 80)
_BYTES_HELD = 56  # by all contenders together
_BYTES_HELD_BY_ALL_FORMATS = 112


class OurStep:
    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        grads: Sequence[torch.Tensor],
        recipe: str = "current",
        precision: str = "full",
    ) -> None:
        self.model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in weights))
        for layer, weight in zip(self.model, weights, strict=True):
            layer.weight = nn.Parameter(weight.clone())
        self._params, self._grads = list(convert_to_fp8(self.model, recipe).parameters()), grads
        self.optimizer = DistributedAdam(
            self._params, model=self.model, max_grad_norm=MAX_GRAD_NORM, precision=precision
        )

    def deliver_gradients(self) -> None:
        """Through autograd, so that the step finds them where a backward leaves them."""
        torch.autograd.backward(self._params, self._grads)

    def __call__(self) -> None:
        self.optimizer.step()
        self.optimizer.wait_for_params()


def make_matrices(device: torch.device, millions: float | None, bytes_held: int) -> list[list[torch.Tensor]]:
    """Weights and gradients, as many as fit if the contenders hold `bytes_held` per parameter."""
    free = devices.free_bytes(device)
    side, default = (1024, 25e6) if free is None else (4096, min(1e9, free / bytes_held))
    count = math.ceil((millions * 1e6 if millions else default) / side**2)
    torch.manual_seed(0)
    return [[torch.randn(side, side, device=device) * std for _ in range(count)] for std in (0.02, 0.01)]


def describe(matrices: Sequence[torch.Tensor], rounds: int) -> str:
    millions = sum(matrix.numel() for matrix in matrices) / 1e6
    return f"{millions:.1f}M parameters in {len(matrices)} matrices, {rounds} rounds"


def run_formats(device: torch.device, millions: float | None, rounds: int) -> Report:
    weights, grads = make_matrices(device, millions, _BYTES_HELD_BY_ALL_FORMATS)
    steps = {", ".join(choice): OurStep(weights, grads, *choice) for choice in FORMATS}
    contenders = [Contender(name, step, step.deliver_gradients) for name, step in steps.items()]
    rows = timed_rows(time_in_turns(contenders, device, rounds), lambda name: True)
    return Report(f"Step by recipe and preset: {describe(grads, rounds)}", rows, contenders[0].name)


def run(device: torch.device, millions: float | None, rounds: int, with_compile: bool) -> Report:
    weights, grads = make_matrices(device, millions, _BYTES_HELD)
    ours, stock = OurStep(weights, grads), StockStep(weights, grads)
    del weights
    source = torch.cat([grad.view(-1) for grad in grads])
    target = torch.empty_like(source)
    contenders = [
        Contender(ADAMW, stock.adamw_only, stock.restore_gradients),
        Contender(OURS, ours, ours.deliver_gradients),
        Contender(STOCK, stock.eager, stock.restore_gradients),
        *([Contender(COMPILED, stock.compiled, stock.restore_gradients)] if with_compile else []),
        Contender(COPY, lambda: target.copy_(source)),
    ]
    seconds = time_in_turns(contenders, device, rounds)
    copy_rate = 2 * source.nbytes / statistics.median(seconds.pop(COPY))
    rows = timed_rows(seconds, lambda name: name == OURS)
    for row in rows:
        moved = (_BYTES_MOVED_BY_ADAMW if row.name == ADAMW else _BYTES_MOVED) * source.numel()
        row.bandwidth_share = moved / row.median / copy_rate
    report = Report(f"Optimizer step: {describe(grads, rounds)}", rows, ADAMW)
    rivals = ", and ".join(
        f"{report[name].median / report[OURS].median:.2f} times as fast as {name.split(',')[0]}"
        for name in (STOCK, COMPILED)
        if name in seconds
    )
    report.findings = [
        f"fp8_distopt is {rivals}",
        f"Bandwidth: the bytes that a step must move, against a copy's {copy_rate / 1e9:,.1f} GB/s",
    ]
    return report


def run_tensors(device: torch.device, millions: float | None, rounds: int) -> Report:
    """About the same parameters, cut into 200 tensors for each million."""
    weights, grads = make_matrices(device, millions or 25, _BYTES_HELD)
    count = math.ceil((millions or 25) * _TENSORS_PER_MILLION)
    small = [[torch.randn(_SMALL, device=device) * std for _ in range(count)] for std in (0.02, 0.01)]
    ours, theirs = [], []
    for matrices in ((weights, grads), small):
        step, stock, shape = OurStep(*matrices), StockStep(*matrices), f"{len(matrices[0]):,} tensors"
        ours.append(Contender(f"fp8_distopt, {shape}", step, step.deliver_gradients))
        theirs.append(Contender(f"AdamW(fused=True), {shape}", stock.adamw_only, stock.restore_gradients))
    rows = timed_rows(time_in_turns(ours + theirs, device, rounds), lambda name: "AdamW" not in name)
    title = f"Step by tensor count: {describe(grads, rounds)}, and {count * math.prod(_SMALL) / 1e6:.1f}M"
    return Report(f"{title} in small ones", rows, ours[0].name)
