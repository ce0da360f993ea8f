"""The `muon` and `muon-fp32` benchmarks: an iteration against DDP with `torch.optim.Muon`.

Both sides multiply in the same dtype, so that the ratio does not depend on which one the device is faster in.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fp8_distopt.bench.baselines.pytorch import DDP
from fp8_distopt.bench.candidate import ours
from fp8_distopt.bench.harness import Harness
from fp8_distopt.bench.report import Report
from fp8_distopt.bench.tasks import WEIGHT_DECAY, Linears
from fp8_distopt.bench.workers import PoolConfig
from fp8_distopt.optim.muon import DistributedMuon
from fp8_distopt.runtime import devices


class _CastToFp32(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.Tensor.bfloat16:  # a copy, because the iteration overwrites it
            return args[0].to(torch.float32, copy=True)
        return func(*args, **kwargs or {})


class Fp32Muon(torch.optim.Muon):
    """torch's Muon, with its one cast to BF16 changed to FP32."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with _CastToFp32():
            return super().step(closure)


@dataclass(frozen=True)
class MuonLinears(Linears):
    ns_dtype: torch.dtype

    @property
    def lr(self) -> float:
        return 0.1 / self.layers  # an update's singular values are near 1, so the output changes by about 10%

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        muon = Fp32Muon if self.ns_dtype == torch.float32 else torch.optim.Muon
        return muon(model.parameters(), self.lr, WEIGHT_DECAY)


def run(pool: PoolConfig, millions: float | None, batch: int, rounds: int, ns_dtype: torch.dtype) -> Report:
    """Nothing is tuned: the settings change only the communication, which is a small part of this job."""
    is_bf16 = ns_dtype == torch.bfloat16
    if millions or not devices.is_host(pool.device):
        linears = Linears.of_size(millions or 25, batch)
    else:
        is_slow = is_bf16 and not devices.multiplies_bf16_quickly(pool.device)
        linears = Linears(4, 256, batch) if is_slow else Linears(8, 512, batch)
    task, label = MuonLinears(**asdict(linears), ns_dtype=ns_dtype), "BF16" if is_bf16 else "FP32"
    ddp = "DDP, torch's Muon" if is_bf16 else "DDP, torch's Muon with its cast changed to FP32"
    candidates = (
        ours("fp8_distopt, Muon", optimizer_class=DistributedMuon, ns_dtype=ns_dtype),
        replace(DDP, name=ddp),
    )
    harness = Harness(task, [(replace(each, low_precision=is_bf16), pool) for each in candidates], tune=False)
    first, *baselines = rows = harness.measure_time(rounds)
    findings = [
        f"{first.name} is {row.median / first.median:.2f} times as fast as {ddp}" for row in baselines
    ]
    ranks = f"{pool.ranks} rank(s) of {pool.threads} thread(s)"
    title = f"Muon with {label} products: {task}, {ranks}, {rounds} rounds"
    return Report(title, rows, rows[-1].name, findings, harness.skipped)
