"""Gives every rank the FP8 weight of rank 0, for weights that no optimizer trains."""

from __future__ import annotations

import torch

from fp8_distopt.comm.transport import Transport
from fp8_distopt.fp8.edit import Edit
from fp8_distopt.fp8.storage import Fp8Storage


def broadcast_storage(fp8: Fp8Storage, transport: Transport) -> None:
    """Collective. A rank that has those values already keeps its master, which may be its own slice."""
    own = fp8.unrounded_values().float()
    values, changed = own.clone(), own.new_full((1,), fp8.is_changed)
    for tensor in (values, changed):
        transport.broadcast(tensor)
    if not torch.equal(values, own):
        fp8.replace(values, learned=fp8.master is not None and fp8.master.learned)
    if changed and (edit := shared_edit(fp8, transport)) is not fp8.edit:
        fp8.edit = edit
        fp8.cast_from(fp8.read(torch.float32))


def shared_edit(fp8: Fp8Storage, transport: Transport) -> Edit:
    """Collective. Return rank 0's edit. A rank that made the same one keeps its own, which can be undone."""
    own = fp8.read(torch.float32)
    transport.broadcast(values := own.clone())
    return fp8.edit if fp8.edit is not None and fp8.is_changed and torch.equal(values, own) else Edit(values)
