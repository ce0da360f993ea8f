"""What another library's FP8 weights add to a step: its rules for scales, and a watch for its writes."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fp8_distopt.fp8.foreign import ForeignStorage, foreign_scale
from fp8_distopt.kernels.interface import ScaleTable
from fp8_distopt.runtime import devices


class ScaleRules:
    """For the slots of a scale table. A dictated scale also uses the spare slot after its own."""

    def __init__(self, members: Sequence[tuple[ForeignStorage, slice]], values: torch.Tensor) -> None:
        self._tops, self._least = torch.zeros_like(values), torch.zeros_like(values)
        for fp8, span in members:
            self._tops[span] = 0 if fp8.recipe.power_of_two else fp8.recipe.weight.max_value
            self._least[span] = fp8.recipe.least_amax
        self._dictated = [fp8 for fp8, _ in members if fp8.recipe.dictated]
        firsts = [span.start for fp8, span in members if fp8.recipe.dictated]
        self._slots = torch.tensor(firsts, dtype=torch.int64, device=values.device)

    def tensors(self) -> list[torch.Tensor]:
        return [self._tops, self._least, self._slots]

    def propose(self, table: ScaleTable) -> None:
        """Ranks that ran different forwards may be told different scales. The amaxes' MAX picks one."""
        if self._dictated:
            scales = torch.cat([fp8.dictation()[0] for fp8 in self._dictated]).reciprocal()
            table.multipliers.index_copy_(0, self._slots, scales.reciprocal())
            table.amax_bits.index_copy_(0, self._slots + 1, scales.view(torch.int32))

    def choose(self, amax_bits: torch.Tensor, max_exponents: torch.Tensor) -> torch.Tensor:
        """Every slot's new scale, from the amaxes of all ranks, which the library is told too."""
        amaxes = amax_bits.clamp(min=0).view(torch.float32)
        scales = foreign_scale(amaxes.maximum(self._least), max_exponents, self._tops)
        if self._dictated:
            scales.index_copy_(0, self._slots, amaxes.index_select(0, self._slots + 1))
            theirs = [fp8.dictation()[1] for fp8 in self._dictated]
            torch._foreach_maximum_(theirs, amaxes.index_select(0, self._slots).split(1))
        return scales


class WriteWatch:
    """Remembers a rank's shard of a bucket's bytes, and the scales, as the optimizer left them."""

    def __init__(self, storages: Sequence[ForeignStorage], shard: torch.Tensor) -> None:
        self._storages, self._shard = storages, shard
        self.witnesses = [torch.empty_like(now) for now in self._now()]
        self.remember()

    def remember(self) -> None:
        for witness, now in zip(self.witnesses, self._now(), strict=True):
            witness.copy_(now)

    def follow_writes(self) -> None:
        """Reads one flag on the host, which a CUDA graph cannot do."""
        if devices.is_capturing(self._shard.device):
            return
        (codes, scales), (old_codes, old_scales) = self._now(), self.witnesses
        changed = (codes != old_codes).any() | (scales != old_scales).any()
        if not all(fp8.is_in_place() for fp8 in self._storages) or bool(changed):
            for fp8 in self._storages:
                fp8.follow_writes()
            self.remember()

    def _now(self) -> tuple[torch.Tensor, torch.Tensor]:
        scales = torch.cat([fp8.shown_scale().reshape(-1) for fp8 in self._storages])
        return self._shard.view(torch.int64), scales.view(torch.uint8)
