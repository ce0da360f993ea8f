"""Reading the sharded state of a parameter."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from fp8_distopt.comm.transport import Transport
from fp8_distopt.kernels.reference.state import adopt_outside_writes, decode
from fp8_distopt.optim import parts
from fp8_distopt.optim.catalog import Entry
from fp8_distopt.optim.engine import Engine
from fp8_distopt.optim.grad_sync import Call
from fp8_distopt.optim.parts import Parts, Piece
from fp8_distopt.runtime.bits import bitcast


def own_pieces(engine: Engine, entry: Entry) -> dict[str, Piece]:
    """This rank's share of each sharded part. Call `engine.settle_weights()` first."""
    bucket, fragment = engine.held.home_of(entry.index)
    weight = bucket.shard.weight[fragment.chunks]

    def get(name: str, stored: torch.Tensor, length: int) -> torch.Tensor:
        if name == "master" and weight.itemsize == 2:
            stored = adopt_outside_writes(stored, weight)
        return stored.reshape(-1)[:length]

    pieces = {}
    for name, stored in parts.stored_parts(bucket.shard, fragment.chunks).items():
        span, whole = (parts.span_of(name, at) for at in (fragment.in_param, slice(0, entry.param.numel())))
        pieces[name] = Piece(
            span, whole.stop, stored.dtype, partial(get, name, stored, span.stop - span.start)
        )
    return pieces


def replicated_parts(engine: Engine, entry: Entry) -> Parts:
    if entry.fp8 is None:
        return {}
    history = engine.held.scales.history_of(entry.index)
    return {parts.FP8_SCALE: entry.fp8.scale} | ({} if history is None else {parts.AMAX_HISTORY: history})


def facts(entry: Entry, step: int) -> dict[str, Any]:
    """The fields of a `Saved`, but for its parts."""
    scaling = parts.describe_scaling(entry.recipe)
    return {"shape": tuple(entry.param.shape), "strides": entry.strides, "step": step, "scaling": scaling}


def gather_one(engine: Engine, entry: Entry) -> dict[str, torch.Tensor]:
    """Collective. `full_state` as a call of its own, which settles only that parameter's bucket."""
    engine.hooks.meet(Call.FULL_STATE)
    engine.params.wait_for(entry.index)
    engine.held.home_of(entry.index)[0].weights.reclaim_moved()
    return full_state(engine, entry)


def full_state(engine: Engine, entry: Entry) -> dict[str, torch.Tensor]:
    """Collective."""
    bucket, fragment = engine.held.home_of(entry.index)
    state = {}
    for quantity, own in zip(parts.QUANTITIES, decode(bucket.shard, fragment.chunks), strict=True):
        whole = join(
            engine.mesh.shards, own.view(-1)[: fragment.numel], fragment.in_param, entry.param.numel()
        )
        state[quantity] = entry.view(whole)
    return state | {"step": engine.held.steps[entry.index].clone()}


def join(
    transport: Transport, own: torch.Tensor, span: slice, total: int, scratch: torch.Tensor | None = None
) -> torch.Tensor:
    """Collective. A flat tensor from the stretch that each rank has of it, in `scratch` if that is given."""
    if not total:
        return own.new_empty(0)
    per_word = max(4 // own.itemsize, 1)
    count = -(-total // per_word) * per_word
    fits = scratch is not None and scratch.dtype == own.dtype and len(scratch) >= count
    whole = scratch[:count].zero_() if scratch is not None and fits else own.new_zeros(count)
    whole[span] = own
    words = bitcast(whole, torch.int32)
    transport.all_reduce(words, "sum")  # as integers, which keeps every bit of a -0 or a NaN
    return bitcast(words, own.dtype)[:total]
