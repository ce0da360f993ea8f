"""The scales of FP8 weights that the ranks agree on, in one table of slots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from fp8_distopt.comm.transport import Transport
from fp8_distopt.fp8.storage import ACTIVATION_SLOT, DELAYED_SLOTS, WEIGHT_SLOT
from fp8_distopt.kernels.formats import GRANULE
from fp8_distopt.kernels.interface import ScaleTable
from fp8_distopt.kernels.scales import scale_from_amax
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.foreign import ScaleRules
from fp8_distopt.recipes import FP32_INF_BITS, DelayedScaling
from fp8_distopt.runtime.bits import bitcast

_UNSEEN = -1  # below the bits of every magnitude
_ALIGNMENT = 4  # 16 bytes, which cuBLAS and Inductor expect of a tensor


class Scales:
    """A weight has one slot, or one for each block. Under delayed scaling its layer's two inputs follow."""

    def __init__(self, entries: Sequence[Entry], order: Sequence[int], device: torch.device) -> None:
        geometry = [(0, 1, 1)] * len(entries)
        runs: list[tuple[int, int]] = []  # of (largest exponent, slots)
        delayed: defaultdict[DelayedScaling, list[int]] = defaultdict(list)
        self.spans: dict[int, slice] = {}
        self._inputs: dict[int, slice] = {}
        total = 0
        for entry in (entries[index] for index in order):
            recipe = entry.recipe
            if recipe is None or entry.kind.own_scales:
                continue
            rows, columns = entry.param.shape
            down, across = recipe.weight_block.grid(rows, columns) if recipe.weight_block else (1, 1)
            own = [(recipe.weight.max_exponent, down * across)]
            if isinstance(recipe, DelayedScaling) and entry.kind.trainable:
                own += [(fmt.max_exponent - recipe.margin, 1) for fmt in (recipe.activation, recipe.gradient)]
                self._inputs[entry.index] = slice(total + ACTIVATION_SLOT, total + DELAYED_SLOTS)
                delayed[recipe].append(entry.index)
            count = sum(slots for _, slots in own)
            runs += [*own, (0, -count % _ALIGNMENT)]
            geometry[entry.index] = (total, rows, columns // GRANULE)
            self.spans[entry.index] = slice(total, total + count)
            total += count + -count % _ALIGNMENT

        exponents, counts = torch.tensor([*runs, (0, 0)], dtype=torch.int32, device=device).unbind(1)
        self._max_exponents = exponents.repeat_interleave(counts, output_size=total)
        self.values = torch.zeros(total, dtype=torch.float32, device=device)
        self.table = ScaleTable(
            torch.tensor(geometry, dtype=torch.int32, device=device),
            torch.zeros_like(self.values),
            torch.full_like(self._max_exponents, _UNSEEN),
        )
        foreign = [(fp8, span) for index, span in self.spans.items() if (fp8 := entries[index].foreign)]
        ruled = [(fp8, span) for fp8, span in foreign if not fp8.recipe.is_like_ours]
        self._rules = ScaleRules(ruled, self.values) if ruled else None
        self.histories: list[_History] = []
        self._rows: dict[int, tuple[_History, int]] = {}
        for delay, indices in delayed.items():
            self.histories.append(_History(delay, [self.spans[index].start for index in indices], device))
            self._rows |= {index: (self.histories[-1], row) for row, index in enumerate(indices)}

    def tensors(self) -> list[torch.Tensor]:
        kept = [tensor for history in self.histories for tensor in (history.slots, history.amax_bits)]
        kept += self._rules.tensors() if self._rules else []
        return [self.values, self._max_exponents, *self.table, *kept]

    def forget_inputs(self, index: int) -> None:
        """A backward that was discarded leaves no amax behind."""
        if index in self._inputs:
            self.table.amax_bits[self._inputs[index]].fill_(_UNSEEN)

    def history_of(self, index: int) -> torch.Tensor | None:
        """A delayed layer's amaxes: FP32 [DELAYED_SLOTS, history], newest first, 0 where there is none."""
        if index not in self._rows:
            return None
        history, row = self._rows[index]
        return bitcast(history.amax_bits[row], torch.float32)

    def restore_history(self, index: int, amaxes: torch.Tensor | None) -> None:
        """Keeps the newest of a history of any length, and sets the inputs' scales from it."""
        if index not in self._rows:
            return
        history, row = self._rows[index]
        past = history.amax_bits[row].zero_()
        if amaxes is not None:
            newest = amaxes.view(DELAYED_SLOTS, -1)[:, : past.shape[1]]
            past[:, : newest.shape[1]] = bitcast(newest.float(), torch.int32)
        inputs = self._inputs[index]
        chosen = bitcast(history.choose(past[ACTIVATION_SLOT:]).view(-1), torch.float32)
        self.values[inputs] = torch.where(chosen > 0, scale_from_amax(chosen, self._max_exponents[inputs]), 0)

    def before_adam(self) -> None:
        torch.reciprocal(self.values, out=self.table.multipliers)
        if self._rules:
            self._rules.propose(self.table)

    def after_adam(self, world: Transport) -> None:
        """Collective. Sets the new scales, and leaves multipliers only where a scale has moved."""
        amax_bits = self.table.amax_bits
        world.all_reduce(amax_bits, "max")  # as integers, NaN wins
        for history in self.histories:
            history.advance(amax_bits)
        if self._rules:
            scales = self._rules.choose(amax_bits, self._max_exponents)
        else:
            scales = scale_from_amax(bitcast(amax_bits, torch.float32), self._max_exponents)
        seen, used, wanted = amax_bits != _UNSEEN, self.table.multipliers, scales.reciprocal()
        used.copy_(torch.where(seen & (wanted != used), wanted, 0.0))
        self.values.copy_(torch.where(seen, scales, self.values))
        amax_bits.fill_(_UNSEEN)


class _History:
    """The last amaxes of the layers under one recipe, newest first: [layers, DELAYED_SLOTS, history]."""

    def __init__(self, recipe: DelayedScaling, firsts: Sequence[int], device: torch.device) -> None:
        self._takes_max = recipe.algorithm == "max"
        self.slots = torch.tensor(
            [first + slot for first in firsts for slot in range(DELAYED_SLOTS)], device=device
        )
        self.amax_bits = torch.zeros(
            len(firsts), DELAYED_SLOTS, recipe.history, dtype=torch.int32, device=device
        )

    def choose(self, past: torch.Tensor) -> torch.Tensor:
        return past.amax(dim=-1, keepdim=True) if self._takes_max else past.narrow(-1, 0, 1).contiguous()

    def advance(self, table: torch.Tensor) -> None:
        """Records the table's amaxes, and replaces them with those to scale by."""
        past = self.amax_bits
        new = table.index_select(0, self.slots).view(-1, DELAYED_SLOTS, 1)
        stepped = new.narrow(1, WEIGHT_SLOT, 1) != _UNSEEN
        telling = stepped & (new > 0) & (new < FP32_INF_BITS)
        past.copy_(torch.where(telling, torch.cat([new, past.narrow(2, 0, past.shape[2] - 1)], dim=2), past))
        otherwise = torch.full_like(new, _UNSEEN)  # an input keeps its scale, but a NaN weight must show
        otherwise.narrow(1, WEIGHT_SLOT, 1).copy_(new.narrow(1, WEIGHT_SLOT, 1))
        table.index_copy_(0, self.slots, torch.where(telling, self.choose(past), otherwise).view(-1))
