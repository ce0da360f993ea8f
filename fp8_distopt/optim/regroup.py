"""Laying the buckets out anew, when parameters join the optimizer or need state for the first time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim import state
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.engine import Engine
from fp8_distopt.optim.parts import Parts, Saved, on_host
from fp8_distopt.optim.restore import overwriting, restore


@dataclass(frozen=True)
class _Carried:
    """This rank's share of one parameter. It waits on the host, so that the device never holds two states."""

    pieces: dict[str, tuple[torch.Tensor, slice, int]]
    replicated: Parts
    gradient: tuple[torch.Tensor, slice] | None  # the sum over the ranks so far
    input_amaxes: torch.Tensor | None


@torch.no_grad()
def regroup(engine: Engine, groups: Sequence[dict[str, Any]], waking: Collection[Entry] = ()) -> None:
    """Collective. State and gradients so far are kept. `waking` get state even if they are frozen."""
    if engine.captures.has_step or engine.captures.active:
        raise UsageError(
            "The optimizer has new parameters to train, which moves the buffers that a CUDA graph holds. "
            "Add or unfreeze parameters, and take one step, before the capture."
        )
    if engine.pinned:
        raise UsageError(
            "The optimizer has new parameters to train, which moves the buffers that main_grad and "
            "grad_buffer_view() show. Build a new optimizer, and load this one's state_dict() into it."
        )
    roster = engine.check_roster(groups, {id(entry.param) for entry in (*engine.trained, *waking)})
    engine.settle_weights()
    used, zeroed, spent = engine.hooks.hand_over()
    anywhere = engine.mesh.control.all_reduce_max([entry.index in used for entry in engine.entries])
    carried = {entry.index: _carry(engine, entry, bool(anywhere[entry.index])) for entry in engine.trained}
    steps = engine.held.steps.tolist()

    def saved_of(entry: Entry) -> Saved:
        if entry.index not in carried:
            return Saved.of({}, **state.facts(entry, 0))
        own = carried[entry.index]
        wholes = {
            name: state.join(engine.mesh.shards, values.to(engine.device), span, total)
            for name, (values, span, total) in own.pieces.items()
        }
        return Saved.of(wholes | own.replicated, **state.facts(entry, steps[entry.index]))

    def gradient_of(entry: Entry) -> torch.Tensor | None:
        """The ranks' shares of the sum add up to it again."""
        if entry.index not in carried or (gradient := carried[entry.index].gradient) is None:
            return None
        whole = gradient[0].new_zeros(entry.param.numel(), device=engine.device)
        if engine.mesh.replicas.rank == 0:
            whole[gradient[1]] = gradient[0]
        return entry.view(whole)

    with overwriting(engine):
        engine.rebuild(roster)
        restore(engine, saved_of, communicates=True)
        arrivals = [index for bucket in engine.buckets for index in bucket.members] if any(anywhere) else []
        engine.hooks.take_over(arrivals, gradient_of, zeroed, spent)
        for index, own in carried.items():
            if (amaxes := _input_amaxes(engine.entries[index])) is not None and own.input_amaxes is not None:
                amaxes.copy_(own.input_amaxes)


def _carry(engine: Engine, entry: Entry, has_gradient: bool) -> _Carried:
    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", copy=True)

    bucket, fragment = engine.held.home_of(entry.index)
    pieces, amaxes = state.own_pieces(engine, entry), _input_amaxes(entry)
    return _Carried(
        {name: (to_host(piece.get()), piece.span, piece.total) for name, piece in pieces.items()},
        on_host(state.replicated_parts(engine, entry)),
        (to_host(bucket.shard.grad.view(-1)[fragment.in_shard]), fragment.in_param) if has_gradient else None,
        None if amaxes is None else to_host(amaxes),
    )


def _input_amaxes(entry: Entry) -> torch.Tensor | None:
    return entry.param.fp8.delayed_amaxes if isinstance(entry.param, Fp8Weight) else None
