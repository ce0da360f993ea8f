"""What this rank is to write."""

from __future__ import annotations

import hashlib
import heapq
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from fp8_distopt.checkpoint.inventory import Inventory, Item, take_inventory
from fp8_distopt.checkpoint.manifest import EXTRA, MODEL_OBJECTS, TensorRecord, extra_key, part_key, rank_key
from fp8_distopt.checkpoint.values import dtype_name, to_json
from fp8_distopt.comm.agreement import fail_together, first_difference
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.errors import RankMismatchError
from fp8_distopt.fp8.lookup import foreign_storage_of, storage_of
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.optim import state
from fp8_distopt.optim.engine import Engine
from fp8_distopt.optim.groups import saved_settings
from fp8_distopt.optim.parts import FP8_SCALE, Piece, describe_scaling
from fp8_distopt.optim.replicas import differing_weight
from fp8_distopt.runtime.tensors import contiguous_strides, host_bytes


@dataclass(frozen=True)
class Snapshot:
    groups: Any
    counters: Any
    tensors: dict[str, TensorRecord]
    pieces: dict[str, Piece]


def take_snapshot(
    model: nn.Module, engine: Engine, groups: Sequence[dict[str, Any]], extra: Any, copy: bool
) -> Snapshot:
    """Collective. Without `copy`, its pieces are the live state."""
    control = engine.mesh.control
    with fail_together(control):
        inventory = take_inventory(model, engine)
        settings = to_json([saved_settings(group) for group in groups], "param_groups")
        objects = _encoded({name: value for name, (_, value) in inventory.objects.items()}, "state_dict()")
        own_extra = _encoded(extra, "extra")
    _require_replicated(engine, inventory)
    personal = {part_key(n, "value"): item.tensor for n, item in inventory.tensors.items() if item.is_buffer}
    personal |= {MODEL_OBJECTS: objects, EXTRA: own_extra}
    differing = _differing_from_first(control, personal)

    with fail_together(control):
        tensors, pieces = _list_tensors(engine, inventory)
        if control.rank == 0:
            pieces |= {extra_key(0): _whole(own_extra), MODEL_OBJECTS: _whole(objects)}
        pieces |= {rank_key(key, control.rank): _whole(personal[key]) for key in differing}
        if copy:
            pieces = {key: piece._replace(get=_copied(piece)) for key, piece in pieces.items()}
    return Snapshot(settings, to_json(engine.update.counters(), "the counters"), tensors, pieces)


def _encoded(value: Any, where: str) -> torch.Tensor:
    text = json.dumps(to_json(value, where), separators=(",", ":"))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _differing_from_first(control: ControlGroup, tensors: dict[str, torch.Tensor]) -> list[str]:
    """Collective."""
    if control.size == 1:
        return []
    ours = [int.from_bytes(hashlib.sha256(host_bytes(t)).digest()[:7], "big") for t in tensors.values()]
    firsts = control.all_reduce_max([digest * (control.rank == 0) for digest in ours])
    return [key for key, digest, first in zip(tensors, ours, firsts, strict=True) if digest != first]


def _require_replicated(engine: Engine, inventory: Inventory) -> None:
    """One rank writes a parameter that has no state here, and all will load it."""
    items, control = inventory.tensors.items(), engine.mesh.control
    lines = [f"'{name}' of shape {tuple(item.tensor.shape)}" for name, item in items]
    outside = [(n, i.tensor) for n, i in items if i.entry is None and isinstance(i.tensor, nn.Parameter)]
    if difference := first_difference(control, lines) or differing_weight(control, outside):
        raise RankMismatchError(
            f"{difference} A checkpoint holds one copy of the model, so pass only the part that is the same "
            "on all of this optimizer's ranks, and save the rest with its own optimizer."
        )


def _list_tensors(engine: Engine, inventory: Inventory) -> tuple[dict[str, TensorRecord], dict[str, Piece]]:
    steps, mesh = engine.held.steps.tolist(), engine.mesh
    loads = [(0, rank) for rank in range(mesh.control.size)]
    tensors, pieces = {}, dict[str, Piece]()
    for name, item in inventory.tensors.items():
        tensor, entry = item.tensor, item.entry
        if entry is not None and item.has_state:
            sharded, strides = state.own_pieces(engine, entry), entry.strides
            wholes = {part: _whole(t) for part, t in state.replicated_parts(engine, entry).items()}
        else:
            sharded, strides, wholes = {}, contiguous_strides(tensor.shape), _stateless_parts(item)
        if entry is not None and entry.index % mesh.replicas.size == mesh.replicas.rank:
            pieces |= {part_key(name, part): piece for part, piece in sharded.items()}
        for part, piece in wholes.items():
            writer = 0  # other ranks write a buffer only if theirs differs
            if isinstance(tensor, nn.Parameter):
                load, writer = loads[0]
                heapq.heapreplace(loads, (load + piece.total * piece.dtype.itemsize, writer))
            if writer == mesh.control.rank:
                pieces[part_key(name, part)] = piece
        tensors[name] = TensorRecord(
            shape=list(tensor.shape),
            strides=list(strides),
            dtype=dtype_name(tensor.dtype),
            is_parameter=isinstance(tensor, nn.Parameter),
            aliases=item.aliases,
            group=None if entry is None else entry.group,
            step=0 if entry is None else steps[entry.index],
            scaling=describe_scaling(fp8.recipe) if (fp8 := storage_of(tensor)) else None,
            parts=[*sharded, *wholes],
        )
    return tensors, pieces


def _whole(tensor: torch.Tensor) -> Piece:
    return Piece(slice(0, tensor.numel()), tensor.numel(), tensor.dtype, tensor.detach)


def _stateless_parts(item: Item) -> dict[str, Piece]:
    if (fp8 := foreign_storage_of(item.tensor)) is None:
        return {"value": _value(item)}
    fp8.read_back()  # its scale need be no power of two, nor follow from its values
    count = item.tensor.numel()
    value = Piece(slice(0, count), count, torch.float32, partial(fp8.dequantize, torch.float32))
    return {"value": value, FP8_SCALE: _whole(fp8.scale)}


def _value(item: Item) -> Piece:
    tensor = item.tensor
    if not isinstance(tensor, Fp8Weight):
        return _whole(tensor)
    fp8, everything = tensor.fp8, slice(0, tensor.numel())
    master, trains_elsewhere = fp8.master, fp8.link is None and tensor.requires_grad
    if master is not None and not master.sharded and (master.learned or trains_elsewhere):
        return Piece(everything, tensor.numel(), torch.float32, lambda: fp8.whole_values().float())
    # BF16 holds every FP8 value times a power of two.
    return Piece(everything, tensor.numel(), torch.bfloat16, partial(fp8.dequantize, torch.bfloat16))


def _copied(piece: Piece) -> Callable[[], torch.Tensor]:
    return piece.get().to("cpu", copy=True).detach
