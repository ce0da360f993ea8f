"""The FP8 scales that all ranks must agree on, in one table.

A *slot* is one entry of it. Each matrix of a weight has one slot, or one for each block. Under delayed
scaling, two slots for its layer's input and output gradient follow. The update kernel casts with the old
scales and records each slot's amax. One MAX all-reduce then gives the new scales. They are powers of two and
seldom move, so few weights are cast twice.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from fp8_distopt.comm.transport import Transport
from fp8_distopt.fp8.storage import ACTIVATION_SLOT, DELAYED_SLOTS, WEIGHT_SLOT
from fp8_distopt.kernels.formats import GRANULE
from fp8_distopt.kernels.interface import ScaleTable
from fp8_distopt.kernels.scales import scale_from_amax
from fp8_distopt.layout import BucketPlan
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.recipes import FP32_INF_BITS, DelayedScaling, scale_shape
from fp8_distopt.runtime.bits import bitcast
from fp8_distopt.runtime.tensors import repeat_each

_NO_AMAX = -1  # below the bits of every magnitude
_ALIGNMENT = 4  # 16 bytes, which cuBLAS and Inductor expect of a tensor


class ScaleRule:
    """Turns amaxes into scales that are powers of two. Another library's weights may bring a subclass."""

    def before_update(self, table: ScaleTable) -> None:
        """Adjust the multipliers that the update kernel will cast with."""

    def choose(self, amax_bits: torch.Tensor, max_exponents: torch.Tensor) -> torch.Tensor:
        return scale_from_amax(bitcast(amax_bits, torch.float32), max_exponents)

    def tensors(self) -> list[torch.Tensor]:
        return []


class Fp8Scales:
    """`values` holds the scales, `spans` each parameter's slots, and `table` what the kernels use."""

    def __init__(self, params: ParamTable, plans: Sequence[BucketPlan]) -> None:
        geometry, device, total = [(0, 1, 1, 1)] * len(params), params.device, 0
        runs: list[tuple[int, int]] = []  # of (largest exponent, slots)
        delayed: defaultdict[DelayedScaling, list[int]] = defaultdict(list)
        self.spans: dict[int, slice] = {}
        self._input_spans: dict[int, slice] = {}
        for info in (params[placement.index] for plan in plans for placement in plan.placements):
            if info.fp8 is None or info.key.local_scales:
                continue
            recipe, (*stack, rows, columns) = info.fp8.recipe, info.param.shape
            of_weight = math.prod(scale_shape(info.param.shape, recipe.weight_block))
            own = [(recipe.weight.max_exponent, of_weight)]
            if isinstance(recipe, DelayedScaling) and info.has_state:
                own += [(fmt.max_exponent - recipe.margin, 1) for fmt in (recipe.activation, recipe.gradient)]
                self._input_spans[info.index] = slice(total + of_weight, total + of_weight + len(own) - 1)
                delayed[recipe].append(info.index)
            count = sum(slots for _, slots in own)
            runs += [*own, (0, -count % _ALIGNMENT)]
            geometry[info.index] = (total, rows, columns // GRANULE, math.prod(stack))  # see `ScaleTable`
            self.spans[info.index] = slice(total, total + count)
            total += count + -count % _ALIGNMENT

        exponents, counts = zip(*runs, (0, 0), strict=True)
        self._max_exponents = repeat_each(exponents, counts, device)
        self.values = torch.zeros(total, dtype=torch.float32, device=device)
        self.table = ScaleTable(
            torch.tensor(geometry, dtype=torch.int32, device=device),
            torch.zeros_like(self.values),
            torch.full_like(self._max_exponents, _NO_AMAX),
        )
        self.rule = ScaleRule()
        self._histories: list[_AmaxHistory] = []
        self._history_rows: dict[int, tuple[_AmaxHistory, int]] = {}
        for delay, indices in delayed.items():
            stacks = [params[index].param.dim() == 3 for index in indices]
            history = _AmaxHistory(delay, [self.spans[index] for index in indices], stacks, device)
            self._histories.append(history)
            self._history_rows |= {index: (history, row) for row, index in enumerate(indices)}

    def tensors(self) -> list[torch.Tensor]:
        histories = [tensor for history in self._histories for tensor in history.tensors()]
        return [self.values, self._max_exponents, *self.table, *histories, *self.rule.tensors()]

    def discard_input_amaxes(self, index: int) -> None:
        """Forget what a discarded backward recorded for a layer under delayed scaling."""
        if index in self._input_spans:
            self.table.amax_bits[self._input_spans[index]].fill_(_NO_AMAX)

    def discard_all_input_amaxes(self) -> None:
        if self._input_spans:  # between updates, no other slot holds an amax
            self.table.amax_bits.fill_(_NO_AMAX)

    def history_of(self, index: int) -> torch.Tensor | None:
        """Return a delayed layer's amaxes: FP32 [DELAYED_SLOTS, history], newest first, padded with 0."""
        if index not in self._history_rows:
            return None
        history, row = self._history_rows[index]
        return bitcast(history.amax_bits[row], torch.float32)

    def restore_history(self, index: int, amaxes: torch.Tensor | None) -> None:
        """Load the newest entries of a history of any length, and set the input scales from them."""
        if index not in self._history_rows:
            return
        history, row = self._history_rows[index]
        past = history.amax_bits[row].zero_()
        if amaxes is not None:
            newest = amaxes.view(DELAYED_SLOTS, -1)[:, : past.shape[1]]
            past[:, : newest.shape[1]] = bitcast(newest.float(), torch.int32)
        inputs = self._input_spans[index]
        chosen = bitcast(history.choose(past[ACTIVATION_SLOT:]).view(-1), torch.float32)
        self.values[inputs] = torch.where(chosen > 0, scale_from_amax(chosen, self._max_exponents[inputs]), 0)

    def before_update(self) -> None:
        torch.reciprocal(self.values, out=self.table.multipliers)
        self.rule.before_update(self.table)

    def after_update(self, world: Transport) -> None:
        """Collective. Set the new scales. `table.multipliers` becomes 1 / scale where it changed, else 0."""
        amax_bits = self.table.amax_bits
        world.all_reduce(amax_bits, "max")  # as integers, so that NaN is the largest
        for history in self._histories:
            history.advance(amax_bits)
        scales = self.rule.choose(amax_bits, self._max_exponents)
        recorded, used, wanted = amax_bits != _NO_AMAX, self.table.multipliers, scales.reciprocal()
        used.copy_(torch.where(recorded & (wanted != used), wanted, 0.0))
        self.values.copy_(torch.where(recorded, scales, self.values))
        amax_bits.fill_(_NO_AMAX)


class _AmaxHistory:
    """The last amaxes of the layers under one recipe, newest first: [layers, DELAYED_SLOTS, history].

    A stack has them for its inputs only. A history for each expert would cost 4 kB, moved in every step.
    """

    def __init__(
        self, recipe: DelayedScaling, spans: Sequence[slice], stacks: Sequence[bool], device: torch.device
    ) -> None:
        self._takes_max = recipe.algorithm == "max"
        self.slots = torch.tensor(
            [slot for span in spans for slot in range(span.stop - DELAYED_SLOTS, span.stop)], device=device
        )
        kept = [[[not is_stack], [True], [True]] for is_stack in stacks]
        self._is_kept = torch.tensor(kept, device=device)
        self.amax_bits = torch.zeros(
            len(spans), DELAYED_SLOTS, recipe.history, dtype=torch.int32, device=device
        )

    def tensors(self) -> list[torch.Tensor]:
        return [self.slots, self._is_kept, self.amax_bits]

    def choose(self, past: torch.Tensor) -> torch.Tensor:
        return past.amax(dim=-1, keepdim=True) if self._takes_max else past.narrow(-1, 0, 1).contiguous()

    def advance(self, table: torch.Tensor) -> None:
        """Record the table's amaxes, and replace them with the ones to compute scales from."""
        past = self.amax_bits
        new = table.index_select(0, self.slots).view(-1, DELAYED_SLOTS, 1)
        with_grad = new.narrow(1, WEIGHT_SLOT, 1) != _NO_AMAX
        usable = self._is_kept & with_grad & (new > 0) & (new < FP32_INF_BITS)
        past.copy_(torch.where(usable, torch.cat([new, past.narrow(2, 0, past.shape[2] - 1)], dim=2), past))
        # With no usable amax an input keeps its scale. A weight's passes through, so NaN gives a NaN scale.
        otherwise = torch.full_like(new, _NO_AMAX)
        otherwise.narrow(1, WEIGHT_SLOT, 1).copy_(new.narrow(1, WEIGHT_SLOT, 1))
        table.index_copy_(0, self.slots, torch.where(usable, self.choose(past), otherwise).view(-1))
