"""One Adam step over the driven parts of a model that is split over ranks: one norm, one clip factor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fp8_distopt.errors import UsageError
from fp8_distopt.optim.driven import Driven, ValuesOf
from fp8_distopt.optim.hyper import read_group
from fp8_distopt.optim.memory import MemoryReport
from fp8_distopt.optim.update import clip_factor


class JointAdam:
    """A sum over each of the groups in `job`, in turn, reaches every rank. A rank may have no parts."""

    def __init__(
        self,
        parts: Sequence[Driven],
        param_groups: list[dict[str, Any]],
        job: Sequence[dist.ProcessGroup],
        device: torch.device,
    ) -> None:
        self.parts, self.param_groups, self.device, self._job = parts, param_groups, device, job
        self.steps = 0
        self._part_of = {key: part for part in parts for key in part.engine.entry_of}

    def part_of(self, param: torch.Tensor) -> Driven:
        if id(param) not in self._part_of:
            raise UsageError("This tensor is not one of the optimizer's parameters, or it is frozen.")
        return self._part_of[id(param)]

    def grad_norm(self, unscale: torch.Tensor) -> torch.Tensor:
        """Collective. The same on every rank, and not finite if a gradient on any rank is not."""
        return self._total(Driven.sum_squares, torch.float32).sqrt() * unscale

    def anywhere(self, flag: bool) -> bool:
        """Collective."""
        return bool(self._sum_over_job(torch.tensor(int(flag), device=self.device)))

    def count_zeros(self) -> torch.Tensor:
        """Collective."""
        return self._total(Driven.count_zeros, torch.int64)

    @torch.no_grad()
    def step(self, unscale: torch.Tensor, norm: torch.Tensor, max_norm: float | None) -> None:
        """Collective. `norm` is what `grad_norm` gave, and is finite."""
        for group in self.param_groups:  # before any part has moved
            read_group(group, self.device)
        grad_scale = unscale if max_norm is None else unscale * clip_factor(norm, max_norm)
        for part in self.parts:
            part.update(self.param_groups, grad_scale)
        self.steps += 1

    def discard(self) -> None:
        for part in self.parts:
            part.discard()

    @torch.no_grad()
    def load(self, values_of: ValuesOf, step: int | None) -> None:
        """Collective. As `Driven.load`. Without `step`, the count stays."""
        for part in self.parts:
            part.check_values(values_of)
        self.steps = self.steps if step is None else step
        for part in self.parts:
            part.load(values_of, self.steps)

    def memory_report(self) -> MemoryReport:
        return summed_reports([part.memory_report() for part in self.parts])

    @torch.no_grad()
    def _total(self, share_of: Callable[[Driven], torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        total = torch.zeros((), dtype=dtype, device=self.device)
        for part in self.parts:
            part.finish_sum()
            total += share_of(part)
        return self._sum_over_job(total)

    def _sum_over_job(self, total: torch.Tensor) -> torch.Tensor:
        for group in self._job:
            dist.all_reduce(total, group=group)
        return total


def summed_reports(reports: Sequence[MemoryReport]) -> MemoryReport:
    """Of all the parts on one rank."""
    held: Counter[str] = Counter()
    sent: Counter[str] = Counter()
    for report in reports:
        held.update(report["held"])
        sent.update(report["sent"])
    return MemoryReport(
        held=dict(held),
        held_total=held.total(),
        sent=dict(sent),
        sent_total=sent.total(),
        parameters=sum(report["parameters"] for report in reports),
    )
