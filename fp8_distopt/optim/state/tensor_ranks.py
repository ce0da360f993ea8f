"""Keeps the tensor ranks' optimizers alike, and their copies of a replicated weight bit-equal."""

import warnings

from torch import nn

from fp8_distopt import ownership
from fp8_distopt.comm.agreement import first_difference
from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.errors import ConfigError, RankMismatchError
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.options import Options
from fp8_distopt.optim.sharded.param import is_sharded
from fp8_distopt.optim.state import consistency
from fp8_distopt.runtime.dtensors import is_dtensor, local_parameter, local_part
from fp8_distopt.runtime.tensors import has_values

_AMONG = "Among the tensor-parallel ranks:"


def require_same_setup(mesh: Mesh, options: Options, table: ParamTable) -> None:
    """Collective. The tensor ranks need one layout, so that they round a replicated gradient alike."""
    if mesh.tensor.size == 1:
        for info in (info for info in table if info.part.is_sharded):
            raise ConfigError(
                f"'{info.name}' is a sharded DTensor, but the optimizer was built without any. Parallelize "
                "the model first, and pass it as model=."
            )
        return
    lines = [f"data-parallel rank {mesh.world.rank} of {mesh.world.size}", f"shard {mesh.shards.rank}"]
    lines += consistency.option_lines(options)
    for info in table.bucket_order:
        place = f", {info.model_param.placements}" if is_dtensor(info.model_param) else ""
        details = f"{info.key}, shape {info.part.global_shape}{place}, group {info.group}, {info.key.formats}"
        lines.append(f"'{info.name}' ({details})")
    if difference := first_difference(mesh.tensor.control, lines):
        raise RankMismatchError(
            f"{_AMONG} {difference} Build the same model and optimizer on all of them, and make every "
            "sharded parameter a DTensor."
        )


def differing_copy(mesh: Mesh, table: ParamTable) -> str | None:
    """Collective. Describe a replicated weight whose bits differ between two tensor ranks."""
    copies = ((info.name, info.param) for info in table if not info.part.is_sharded)
    difference = consistency.differing_weight(mesh.tensor.control, copies)
    return difference and f"{_AMONG} {difference}"


def broadcast_replicated(mesh: Mesh, table: ParamTable, model: nn.Module | None) -> None:
    """Collective. Give the tensor ranks the first one's values of the weights that no optimizer holds yet."""
    if mesh.tensor.size == 1:
        return
    named = [(info.name, info.model_param) for info in table]
    frozen = () if model is None else ((n, p) for n, p in model.named_parameters() if not p.requires_grad)
    named += [(name, p) for name, p in frozen if id(p) not in table.by_id and p.device == table.device]
    copies = [(name, local_parameter(param)) for name, param in named if not local_part(param).is_sharded]
    new = [(n, t) for n, t in copies if ownership.owner_of(t) is None and has_values(t) and not is_sharded(t)]
    lines = [f"'{name}' ({local.dtype}, shape {tuple(local.shape)})" for name, local in new]
    if difference := first_difference(mesh.tensor.control, lines):
        raise RankMismatchError(f"{_AMONG} {difference} Build the same model on all of them.")
    if difference := consistency.differing_weight(mesh.tensor.control, new):
        warnings.warn(
            "A parameter that is not sharded differs between the tensor-parallel ranks, so all get the "
            f"first one's values. {difference} If it is meant to be a shard, wrap it with "
            "DTensor.from_local. Otherwise, build the model from the same seed on every rank.",
            stacklevel=1,
        )
    for _, local in new:  # equal FP8 codes may still have different masters
        consistency.broadcast_in_place(local, mesh.tensor.transport)
