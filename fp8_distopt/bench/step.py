"""The whole FP8 step on one rank, against bare fused AdamW and against stock operations."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import torch
from torch import nn

from fp8_distopt import devices
from fp8_distopt.bench.stock import MAX_GRAD_NORM, StockStep
from fp8_distopt.bench.timing import Contender, format_times, time_in_turns
from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.optim.adam import DistributedAdam

OURS = "fp8_distopt, whole FP8 step"
ADAMW = "AdamW(fused=True), FP32 only"
STOCK = "stock operations, whole FP8 step"
COMPILED = "torch.compile, whole FP8 step"
COPY = "copy of the gradients"

# Per parameter: the norm reads 4, Adam reads 16 and writes 13, and the transpose reads 1 and writes 1.
_BYTES_MOVED = 35
_BYTES_HELD = 56  # by all contenders together


class OurStep:
    def __init__(self, weights: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> None:
        self.model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in weights))
        for layer, weight in zip(self.model, weights, strict=True):
            layer.weight = nn.Parameter(weight.clone())
        self._params, self._grads = list(convert_to_fp8(self.model).parameters()), grads
        self.optimizer = DistributedAdam(self._params, model=self.model, max_grad_norm=MAX_GRAD_NORM)

    def deliver_gradients(self) -> None:
        """Through autograd, so that the step finds them where a backward leaves them."""
        torch.autograd.backward(self._params, self._grads)

    def __call__(self) -> None:
        self.optimizer.step()
        self.optimizer.wait_for_params()


def make_matrices(device: torch.device, count: int, side: int, std: float) -> list[torch.Tensor]:
    return [torch.randn(side, side, device=device) * std for _ in range(count)]


def run(device: torch.device, millions: float | None, rounds: int, with_compile: bool) -> str:
    free = devices.free_bytes(device)
    side, default = (1024, 25e6) if free is None else (4096, min(1e9, free / _BYTES_HELD))
    count = math.ceil((millions * 1e6 if millions else default) / side**2)
    torch.manual_seed(0)
    weights, grads = make_matrices(device, count, side, 0.02), make_matrices(device, count, side, 0.01)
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
    our_rate = _BYTES_MOVED * source.numel() / statistics.median(seconds[OURS])
    return (
        f"Optimizer step: {source.numel() / 1e6:.1f}M parameters in {count} matrices, {rounds} rounds\n"
        f"{format_times(seconds, baseline=ADAMW)}\n"
        f"fp8_distopt moves {our_rate / 1e9:,.1f} GB/s, "
        f"{our_rate / copy_rate:.0%} of a copy's {copy_rate / 1e9:,.1f} GB/s"
    )
