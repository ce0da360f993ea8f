"""The `step`, `formats` and `tensors` benchmarks: the optimizer step alone, on one rank."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fp8_distopt.bench.report import Report
from fp8_distopt.bench.tasks import MAX_GRAD_NORM
from fp8_distopt.bench.timing import Case, time_interleaved
from fp8_distopt.fp8.convert import convert_to_fp8
from fp8_distopt.kernels.scales import scale_from_amax
from fp8_distopt.optim.adam import DistributedAdam
from fp8_distopt.precision import PRESETS
from fp8_distopt.recipes import E4M3, RECIPES
from fp8_distopt.runtime import allocation, devices
from fp8_distopt.runtime.torch_private import foreach_copy_, foreach_norm

OURS = "fp8_distopt, whole FP8 step"
REPLAYED = "fp8_distopt, as a CUDA graph"
ADAMW = "AdamW(fused=True), FP32 only"
STOCK = "stock operations, whole FP8 step"
COMPILED = "torch.compile, whole FP8 step"
COPY = "copy of the gradients"
FORMATS = [("current", preset) for preset in PRESETS] + [(r, "full") for r in RECIPES if r != "current"]

# Bytes per parameter: the norm reads 4, Adam reads 16 and writes 13, and the transpose reads 1 and writes 1.
_BYTES_MOVED = 35
_BYTES_MOVED_BY_ADAMW = 28
_TENSORS_PER_MILLION, _SMALL = 200, (64, 80)
_BYTES_HELD = 56  # allocated per parameter, by all cases together
_BYTES_HELD_BY_ALL_FORMATS = 112


class OurStep:
    """The step of `DistributedAdam` on FP8 weights: norm, clip, Adam, amax, cast and transpose."""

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

    def set_gradients(self) -> None:
        """Pass the gradients through autograd, so that the optimizer's hooks run as in training."""
        self.optimizer.zero_grad()  # a replay cannot mark the last ones as consumed
        torch.autograd.backward(self._params, self._grads)

    def __call__(self) -> None:
        self.optimizer.step()
        self.optimizer.wait_for_params()

    def replayed(self, device: torch.device) -> Case:
        """Capture the step, and return a case that replays it."""
        self.set_gradients()
        devices.warm_up(self, device)
        self.set_gradients()
        return Case(REPLAYED, devices.capture(self, device)[0], self.set_gradients, is_ours=True)


class StockStep:
    """The baselines, written with stock PyTorch. All three share buffers, so that 1B parameters fit."""

    def __init__(self, weights: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> None:
        self.masters = [_copy_of(weight) for weight in weights]
        self._given_grads, self._grads = grads, [_copy_of(grad) for grad in grads]
        self._adamw = torch.optim.AdamW(self.masters, fused=True)
        for master, grad in zip(self.masters, self._grads, strict=True):
            master.grad = grad
            moments = {key: _copy_of(master).zero_() for key in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[master] = {"step": master.new_zeros(()), **moments}
        self.codes = [torch.empty_like(weight, dtype=E4M3.dtype) for weight in weights]
        self.transposes = [codes.view(torch.uint8).t().contiguous() for codes in self.codes]
        self.scales = [weight.new_ones(()) for weight in weights]

    def set_gradients(self) -> None:
        foreach_copy_(self._grads, list(self._given_grads))

    def adamw_only(self) -> None:
        self._adamw.step()

    def eager(self) -> None:
        nn.utils.clip_grad_norm_(self.masters, MAX_GRAD_NORM)
        self._adamw.step()
        amax = torch.stack(foreach_norm(self.masters, torch.inf))
        self.scales = list(scale_from_amax(amax, E4M3.max_exponent))
        for outputs in zip(self.masters, self.scales, self.codes, self.transposes, strict=True):
            _cast(*outputs)

    def compiled(self) -> None:
        clip = (MAX_GRAD_NORM / (nn.utils.get_total_norm(self._grads) + 1e-6)).clamp(max=1.0)
        tensors = zip(self.masters, self._grads, self.scales, self.codes, self.transposes, strict=True)
        for master, grad, *outputs in tensors:
            state, options = self._adamw.state[master], self._adamw.defaults
            self._compiled_update(master, grad, clip, state, options, *outputs)

    @cached_property
    def _compiled_update(self) -> Any:
        return torch.compile(_update, fullgraph=True, dynamic=False)


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Allocate as the optimizer does, so that on a CPU a baseline's large tensors get huge pages too."""
    return allocation.zeros(*tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _cast(master: torch.Tensor, scale: torch.Tensor, codes: torch.Tensor, transposed: torch.Tensor) -> None:
    codes.copy_(master / scale)
    transposed.copy_(codes.view(torch.uint8).t())


def _update(
    master: torch.Tensor,
    grad: torch.Tensor,
    clip: torch.Tensor,
    state: dict[str, torch.Tensor],
    options: dict[str, Any],
    scale: torch.Tensor,
    codes: torch.Tensor,
    transposed: torch.Tensor,
) -> None:
    """Apply AdamW as elementwise operations: the compiler cannot fuse the casts into `fused=True`."""
    lr, (beta1, beta2), grad = options["lr"], options["betas"], grad * clip
    step = state["step"].add_(1)
    exp_avg = state["exp_avg"].lerp_(grad, 1 - beta1)
    exp_avg_sq = state["exp_avg_sq"].lerp_(grad * grad, 1 - beta2)
    denominator = (exp_avg_sq / (1 - beta2**step)).sqrt() + options["eps"]
    master.mul_(1 - lr * options["weight_decay"]).sub_(lr / (1 - beta1**step) * exp_avg / denominator)
    scale.copy_(scale_from_amax(master.abs().amax(), E4M3.max_exponent))
    _cast(master, scale, codes, transposed)


def make_matrices(device: torch.device, millions: float | None, bytes_held: int) -> list[list[torch.Tensor]]:
    """Return weights and gradients. On a GPU the default size must fit at `bytes_held` per parameter."""
    free = devices.free_bytes(device)
    side, default = (1024, 25e6) if free is None else (4096, min(1e9, free / bytes_held))
    count = math.ceil((millions * 1e6 if millions else default) / side**2)
    torch.manual_seed(0)
    return [[torch.randn(side, side, device=device) * std for _ in range(count)] for std in (0.02, 0.01)]


def describe(matrices: Sequence[torch.Tensor], rounds: int) -> str:
    millions = sum(matrix.numel() for matrix in matrices) / 1e6
    return f"{millions:.1f}M parameters in {len(matrices)} matrices, {rounds} rounds"


def run_formats(device: torch.device, millions: float | None, rounds: int) -> Report:
    """Time the step under each recipe and preset."""
    weights, grads = make_matrices(device, millions, _BYTES_HELD_BY_ALL_FORMATS)
    steps = {", ".join(choice): OurStep(weights, grads, *choice) for choice in FORMATS}
    cases = [Case(name, step, step.set_gradients, is_ours=True) for name, step in steps.items()]
    rows = time_interleaved(cases, device, rounds)
    return Report(f"Step by recipe and preset: {describe(grads, rounds)}", rows, rows[0].name)


def run(device: torch.device, millions: float | None, rounds: int, with_compile: bool) -> Report:
    """Time the step against bare fused AdamW, stock operations and a plain copy of memory."""
    weights, grads = make_matrices(device, millions, _BYTES_HELD)
    ours, stock = OurStep(weights, grads), StockStep(weights, grads)
    del weights
    source = _copy_of(torch.cat([grad.view(-1) for grad in grads]))
    target = _copy_of(source)
    cases = [
        Case(ADAMW, stock.adamw_only, stock.set_gradients),
        Case(OURS, ours, ours.set_gradients, is_ours=True),
        *([ours.replayed(device)] if devices.supports_graphs(device) else []),
        Case(STOCK, stock.eager, stock.set_gradients),
        *([Case(COMPILED, stock.compiled, stock.set_gradients)] if with_compile else []),
        Case(COPY, lambda: target.copy_(source)),
    ]
    *rows, copy = time_interleaved(cases, device, rounds)
    copy_rate = 2 * source.nbytes / copy.median
    for row in rows:
        moved = (_BYTES_MOVED_BY_ADAMW if row.name == ADAMW else _BYTES_MOVED) * source.numel()
        row.bandwidth_share = moved / row.median / copy_rate
    report = Report(f"Optimizer step: {describe(grads, rounds)}", rows, ADAMW)
    speedups = ", and ".join(
        f"{row.median / report[OURS].median:.2f} times as fast as {row.name.split(',')[0]}"
        for row in rows
        if row.name in (STOCK, COMPILED)
    )
    report.findings = [
        f"fp8_distopt is {speedups}",
        f"Bandwidth: the bytes that a step must move per second, over a copy's {copy_rate / 1e9:,.1f} GB/s",
    ]
    return report


def run_tensors(device: torch.device, millions: float | None, rounds: int) -> Report:
    """Time the step on a few large tensors, and on as many parameters in small tensors."""
    weights, grads = make_matrices(device, millions or 25, _BYTES_HELD)
    count = math.ceil((millions or 25) * _TENSORS_PER_MILLION)
    small = [[torch.randn(_SMALL, device=device) * std for _ in range(count)] for std in (0.02, 0.01)]
    ours, baselines = [], []
    for matrices in ((weights, grads), small):
        step, stock, shape = OurStep(*matrices), StockStep(*matrices), f"{len(matrices[0]):,} tensors"
        ours.append(Case(f"fp8_distopt, {shape}", step, step.set_gradients, is_ours=True))
        baselines.append(Case(f"AdamW(fused=True), {shape}", stock.adamw_only, stock.set_gradients))
    rows = time_interleaved(ours + baselines, device, rounds)
    title = f"Step by tensor count: {describe(grads, rounds)}, and {count * math.prod(_SMALL) / 1e6:.1f}M"
    return Report(f"{title} in small ones", rows, ours[0].name)
