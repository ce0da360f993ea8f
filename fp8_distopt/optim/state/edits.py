"""`gathered_params()`: holds weights whole, and ends the edits that all ranks or rank 0 alone have made."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import compress

import torch
from torch import nn

from fp8_distopt.comm.agreement import fail_together, first_difference
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.comm.mesh import Mesh, Peers
from fp8_distopt.comm.transport import Transport
from fp8_distopt.errors import RankMismatchError
from fp8_distopt.fp8.edit import Edit
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.fp8.writes import overwrite
from fp8_distopt.optim.buffers.external_fp8 import external_storage_of
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.buffers.weight_storage import WeightStorage
from fp8_distopt.optim.options import Selection
from fp8_distopt.optim.sharded.gather_sync import GatherSync
from fp8_distopt.optim.sharded.param import is_sharded
from fp8_distopt.optim.sharded.selection import named_params, select
from fp8_distopt.optim.sharded.storage import ShardedStorage
from fp8_distopt.optim.state.consistency import broadcast_in_place
from fp8_distopt.runtime.dtensors import local_part, local_tensor
from fp8_distopt.runtime.tensors import same_bits


def selected(
    selection: Selection, table: ParamTable, model: nn.Module | None, control: ControlGroup
) -> list[torch.Tensor]:
    """Collective. Return the parameters, each once, if all ranks have selected the same."""
    named = named_params(table, model)
    with fail_together(control):
        ids = select("gathered_params()", selection, named)
    chosen = {id(param): (name, param) for name, param in named.items() if id(param) in ids}.values()
    if difference := first_difference(control, [f"'{name}'" for name, _ in chosen]):
        raise RankMismatchError(f"{difference} Pass the same weights to gathered_params() on every rank.")
    return [param for _, param in chosen if param.device == table.device]


@contextmanager
def held_whole(
    params: Sequence[torch.Tensor], storages: Sequence[WeightStorage], gather_sync: GatherSync | None
) -> Iterator[None]:
    """Collective. Pin the buckets, and let a rank write to these weights alone."""
    ids, sharded = set(map(id, params)), (each for each in storages if isinstance(each, ShardedStorage))
    places = [place for storage in sharded for place in storage.places if id(place.info.model_param) in ids]
    buckets = list(dict.fromkeys(place.bucket for place in places))
    for place in places:
        place.open_blocks += 1
    try:
        with nullcontext() if gather_sync is None else gather_sync.pinned(buckets):
            yield
    finally:
        for place in places:
            place.open_blocks -= 1


@torch.no_grad()
def adopt_rank_zero(params: Sequence[torch.Tensor], mesh: Mesh) -> None:
    """Collective. Give every rank the values of rank 0, or of a shard's first holder. All are resident."""
    if mesh.tensor.size > 1:
        _adopt([local_tensor(param) for param in params if not local_part(param).is_sharded], mesh.tensor)
    _adopt(list(map(local_tensor, params)), Peers(mesh.world, mesh.control))


def _adopt(params: Sequence[torch.Tensor], peers: Peers) -> None:
    # New `.data` takes a weight out of its sharded bucket, and all ranks must move it back in the next step.
    outside = peers.control.all_reduce_max([*(not is_sharded(param) for param in params), False])
    for param in filter(is_sharded, compress(params, outside)):
        param.data = param.detach().clone()
    fp8s = [param.fp8 for param in params if isinstance(param, Fp8Weight)]
    for fp8 in fp8s:
        fp8.wait()
    edited = peers.control.all_reduce_max([*(fp8.edit is not None for fp8 in fp8s), False])
    for fp8, is_edited in zip(fp8s, edited, strict=False):
        if is_edited:
            _adopt_fp8(fp8, peers.transport)
    for param in params if peers.size > 1 else ():
        if external_storage_of(param) is not None:
            broadcast_in_place(param, peers.transport)
        elif not isinstance(param, Fp8Weight):
            broadcast_in_place(values := param.detach().clone(), peers.transport)
            param.data.copy_(values)


def _adopt_fp8(fp8: Fp8Storage, transport: Transport) -> None:
    own = fp8.read(torch.float32)
    transport.broadcast(values := own.clone())
    if not same_bits(values, own):
        overwrite(fp8, values, torch.float32)
    fp8.fetch()
    codes, scale = fp8.data.clone(), fp8.scale.clone()  # equal values can have had different scales
    for tensor in (codes, scale):
        transport.broadcast(tensor)
    fp8.set_codes(codes, scale)
    if fp8.in_training and fp8.place is not None:  # the unrounded result would stay whole until the next step
        fp8.edit = Edit(None, rounded=True, step=fp8.step_count)
