"""The whole FP8 step on one rank, against bare fused AdamW and against stock operations."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import nn

from fp8_distopt import devices
from fp8_distopt.bench.timing import Contender, format_times, time_in_turns
from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.kernels import resolve_kernels
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.recipes import E4M3, scale_from_amax

OURS = "fp8_distopt, whole FP8 step"
ADAMW = "AdamW(fused=True), FP32 only"
STOCK = "stock operations, whole FP8 step"
MAX_GRAD_NORM = 1.0


class StockStep:
    """Norm, clip, fused AdamW, amax, cast and transpose, as one would write them in torch."""

    def __init__(self, weights: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> None:
        self.masters = [weight.clone() for weight in weights]
        for master, grad in zip(self.masters, grads, strict=True):
            master.grad = grad.clone()
        self._grads = grads
        self._adamw = torch.optim.AdamW(self.masters, fused=True)
        self.codes = [torch.empty_like(weight, dtype=E4M3.dtype) for weight in weights]
        self.transposes = [codes.t().contiguous() for codes in self.codes]
        self.scales = weights[0].new_ones(len(weights))

    def restore_gradients(self) -> None:
        for master, grad in zip(self.masters, self._grads, strict=True):
            assert master.grad is not None
            master.grad.copy_(grad)

    def adamw_only(self) -> None:
        self._adamw.step()

    def __call__(self) -> None:
        nn.utils.clip_grad_norm_(self.masters, MAX_GRAD_NORM)
        self._adamw.step()
        amax = torch.stack([master.abs().amax() for master in self.masters])
        self.scales.copy_(scale_from_amax(amax, E4M3.max_exponent))
        for number, master in enumerate(self.masters):
            self.codes[number].copy_(master / self.scales[number])
            self.transposes[number].view(torch.uint8).copy_(self.codes[number].view(torch.uint8).t())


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


def run(device: torch.device, millions: float, rounds: int) -> str:
    side = 1024
    count = math.ceil(millions * 1e6 / side**2)
    torch.manual_seed(0)
    weights, grads = make_matrices(device, count, side, 0.02), make_matrices(device, count, side, 0.01)
    ours, bare, stock = OurStep(weights, grads), StockStep(weights, grads), StockStep(weights, grads)
    contenders = [
        Contender(ADAMW, bare.adamw_only, bare.restore_gradients),
        Contender(OURS, ours, ours.deliver_gradients),
        Contender(STOCK, stock, stock.restore_gradients),
    ]
    seconds = time_in_turns(contenders, device, rounds)
    return (
        f"Optimizer step: {count * side**2 / 1e6:.1f}M parameters in {count} matrices, {rounds} rounds\n"
        f"{devices.describe(device)}, {resolve_kernels('auto', device)} kernels, torch {torch.__version__}\n"
        + format_times(seconds, baseline=ADAMW)
    )
