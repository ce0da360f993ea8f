"""An engine that a framework's schedule drives: the sum, the norm and the update are separate calls."""

from __future__ import annotations

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.optim import parts, state
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.engine import Engine, Options
from fp8_distopt.optim.grad_sync import Call
from fp8_distopt.optim.marks import Marks, Section
from fp8_distopt.optim.memory import MemoryReport, memory_report
from fp8_distopt.optim.norms import chunk_owners
from fp8_distopt.optim.restore import overwriting, restore
from fp8_distopt.precision import Precision

ValuesOf = Callable[[torch.Tensor], Mapping[str, torch.Tensor]]


class Member(NamedTuple):
    param: torch.Tensor
    group: int  # in the list that `Driven.update` is given
    precision: Precision
    marks: Marks


class Stage(Enum):
    EMPTY = auto()  # the buckets hold what the last step left
    OPEN = auto()  # fused gradients start from zero, and no backward has come
    FILLING = auto()
    SUMMED = auto()  # the shards hold the sums, which the framework may now change through `main_grad`


class Driven:
    """The parameters that one data-parallel group shares. Its summed gradients count `factor` times.

    Every parameter is updated on every step, so that copies on ranks that use them differently stay equal.
    """

    def __init__(
        self,
        members: Sequence[Member],
        model: nn.Module,
        process_group: dist.ProcessGroup | None,
        options: Options,
        factor: float,
    ) -> None:
        groups = _engine_groups(members)
        self._group_numbers = [group["number"] for group in groups]
        self._marks = {id(member.param): member.marks for member in members}
        sections = {key: _section(marks, options.shard_grads) for key, marks in self._marks.items()}
        # The rest of the model may differ between these ranks, as experts do.
        options = dataclasses.replace(options, broadcast_bystanders=False)
        self._built = engine = Engine(groups, model, process_group, options, sections)
        weakref.finalize(self, engine.release, "it was dropped, or the program is ending", alone=True)
        engine.hooks.admit = partial(Driven._admit, weakref.proxy(self))
        engine.grads.capturable = False  # a pipeline has other work to do while the buckets travel

        self.stage, self._factor = Stage.EMPTY, factor
        self._scale: float | torch.Tensor | None = None
        self._fused = [entry.index for entry in engine.entries if self._marks[id(entry.param)].fused]
        first_copy = engine.mesh.replicas.rank == 0
        counted = [first_copy and self._marks[id(entry.param)].in_norm for entry in engine.entries]
        self._chunk_counts = torch.tensor(counted, device=engine.device).index_select(0, chunk_owners(engine))
        self._counted_numel = sum(engine.held.home_of(i)[1].numel for i, yes in enumerate(counted) if yes)
        engine.fusion.remove()  # here main_grad is there all along
        self._show_main_grads()

    @property
    def engine(self) -> Engine:
        self._built.require_alive()
        return self._built

    def open(self) -> None:
        """Comes before a backward that adds into `main_grad`."""
        grads = self.engine.grads
        if self.stage is Stage.EMPTY or (self.stage is Stage.FILLING and grads.has_sent):
            grads.open_for_adding(self._fused)
        if self.stage is Stage.EMPTY:
            self.stage = Stage.OPEN

    def send_during_backward(self, allowed: bool) -> None:
        self.engine.grads.paused = not allowed

    def start_sum(self) -> None:
        """Collective. Sends the buckets that are not held back, and does not wait."""
        if self.stage is not Stage.SUMMED:
            self.engine.params.launch_all()
            self.engine.hooks.reconcile()
            self.engine.grads.send_now()

    def finish_sum(self) -> None:
        """Collective."""
        if self.stage is not Stage.SUMMED:
            self.engine.params.launch_all()
            self.engine.hooks.hand_over()
            self.stage = Stage.SUMMED

    def scale(self, factor: float | torch.Tensor) -> None:
        """Multiplies the gradients, at no cost: the update does it."""
        factor = factor.detach().reshape(()).clone() if isinstance(factor, torch.Tensor) else factor
        self._scale = factor if self._scale is None else self._scale * factor

    def discard(self) -> None:
        engine = self.engine
        for entry in engine.entries if self.stage is Stage.SUMMED else ():
            engine.held.scales.forget_inputs(entry.index)
        self._start_afresh()

    def clear(self) -> None:
        """As `discard` and `open`, but free if no gradient has come."""
        if self.stage in (Stage.FILLING, Stage.SUMMED):
            self.discard()
            self.open()

    def sum_squares(self) -> torch.Tensor:
        """This rank's share of the squared norm. A copy adds nothing, unless it is not finite."""
        squares = self.engine.update.measure()
        return (squares * self._chunk_counts).sum().float() * self._total_factor() ** 2

    def count_zeros(self) -> torch.Tensor:
        """This rank's share. Padding holds zeros, so it is the others that are counted."""
        others = torch.cat([bucket.shard.grad.count_nonzero(dim=1) for bucket in self.engine.buckets])
        return self._counted_numel - (others * self._chunk_counts).sum()

    def update(self, param_groups: Sequence[Mapping[str, Any]], grad_scale: torch.Tensor) -> None:
        """Collective. Consumes the sums."""
        engine = self.engine
        engine.settle_weights()
        engine.hyper.refresh([param_groups[number] for number in self._group_numbers])
        everyone = torch.ones_like(engine.held.steps, dtype=torch.bool)
        engine.update.advance(engine.hyper.table, everyone, grad_scale * self._total_factor())
        engine.update_and_gather()
        self._start_afresh()

    def gather_state(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """Collective."""
        return state.gather_one(self.engine, self.engine.entry_of[id(param)])

    def scaling_state(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """What the master does not tell under delayed scaling, copied to the host. Otherwise empty."""
        found = state.replicated_parts(self.engine, self.engine.entry_of[id(param)])
        return parts.on_host(found) if parts.AMAX_HISTORY in found else {}

    def check_values(self, values_of: ValuesOf) -> None:
        for entry in self.engine.entries:
            for quantity, values in values_of(entry.param).items():
                if quantity in parts.QUANTITIES and values.shape != entry.param.shape:
                    raise ConfigError(
                        f"'{entry.name}' has shape {tuple(entry.param.shape)}, but its saved {quantity} has "
                        f"{tuple(values.shape)}. Load the state of the same model."
                    )

    def load(self, values_of: ValuesOf, step: int) -> None:
        """Collective. Takes whole tensors, as from `gather_state` or `scaling_state`. Other state stays."""
        engine = self.engine

        def saved_of(entry: Entry) -> parts.Saved:
            given, fragment = dict(values_of(entry.param)), engine.held.home_of(entry.index)[1]
            kept = {name for q in ("exp_avg", "exp_avg_sq") if q not in given for name in parts.QUANTITIES[q]}
            own = {
                name: piece.get() for name, piece in state.own_pieces(engine, entry).items() if name in kept
            }
            scaling = {name: given.pop(name) for name in parts.REPLICATED if name in given}
            if engine.held.scales.history_of(entry.index) is not None:
                own |= scaling
            for quantity, values in given.items():
                dtype = torch.promote_types(values.dtype, torch.float32)
                flat = torch.empty(values.numel(), dtype=dtype, device=values.device)  # values may be FP8
                entry.view(flat).copy_(values)
                own[quantity] = flat[fragment.in_param]
            return parts.Saved.of(own, fragment.param_start, **state.facts(entry, step))

        engine.hooks.meet(Call.LOAD_STATE_DICT)
        with overwriting(engine):
            restore(engine, saved_of)

    def memory_report(self) -> MemoryReport:
        engine = self.engine
        tables = [engine.hyper.table, self._chunk_counts, *engine.update.tables()]
        return memory_report(engine.held, tables, engine.mesh.staging_bytes())

    def _total_factor(self) -> float | torch.Tensor:
        return self._factor if self._scale is None else self._factor * self._scale

    def _start_afresh(self) -> None:
        self.engine.hooks.discard_all()
        self.stage, self._scale = Stage.EMPTY, None

    def _admit(self, entry: Entry) -> None:
        engine = self._built
        if self.stage is Stage.SUMMED or self._scale is not None:
            raise UsageError(
                f"A gradient of '{entry.name}' arrived after the gradients had been summed or scaled. "
                "Step or clear them first. To accumulate, run all microbatches before that."
            )
        if self._marks[id(entry.param)].fused and not engine.grads.is_open_for_adding(entry.index):
            raise UsageError(
                f"The gradient of '{entry.name}' was added to main_grad while its bucket was not open, so "
                "this step's gradients are lost. Clear the buckets before the first forward, and run every "
                "backward but the last under no_sync(), or turn gradient accumulation fusion off."
            )
        self.stage = Stage.FILLING
        engine.params.launch_all()  # ahead of any reduction, whichever weights this rank has read

    def _show_main_grads(self) -> None:
        for bucket in self._built.buckets:
            for entry, placement in bucket.members.values():
                attributes, marks = vars(entry.param), self._marks[id(entry.param)]
                attributes.pop("main_grad", None)
                # With this attribute, a fused layer would hand autograd a gradient of garbage.
                attributes.pop("grad_added_to_main_grad", None)
                if bucket.grads is not None and (marks.main_grad or marks.fused):
                    attributes["main_grad"] = entry.view(bucket.grads[placement.span])


def _engine_groups(members: Sequence[Member]) -> list[dict[str, Any]]:
    """Stochastic rounding is seeded by a parameter's index, so a tied one comes first on every rank."""
    if sum(member.marks.tied for member in members) > 1:
        raise ConfigError("Only one parameter of a model chunk can be tied to another stage. Untie the rest.")
    alike = defaultdict(list)
    for member in sorted(members, key=lambda member: not member.marks.tied):
        alike[member.group, member.precision].append(member.param)
    return [
        {"params": params, "number": number, "precision": precision}
        for (number, precision), params in alike.items()
    ]


def _section(marks: Marks, shard_grads: bool) -> Section:
    """Alone in its bucket, a tied parameter is cut at the same places on every rank."""
    stays_whole = shard_grads and (marks.main_grad or marks.fused)
    return Section("tied" if marks.tied else marks.section.name, marks.section.held_back or stays_whole)
