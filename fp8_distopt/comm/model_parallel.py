"""Finds the ranks that hold the other parts of this rank's model: its tensor ranks and pipeline stages."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import closing

import torch
import torch.distributed as dist

from fp8_distopt import comm
from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.comm.control import open_control_group
from fp8_distopt.comm.mesh import Mesh, Peers
from fp8_distopt.comm.store import Members
from fp8_distopt.comm.subgroups import group_like
from fp8_distopt.comm.transport import Transport
from fp8_distopt.errors import ConfigError
from fp8_distopt.runtime.dtensors import is_dtensor, ranks_along
from fp8_distopt.runtime.torch_private import group_timeout

Named = Iterable[tuple[str, torch.Tensor]]
_PASS_GROUP = "Pass only the data-parallel ranks, as in process_group=mesh['dp'].get_group()."


def connect_peers(
    mesh: Mesh,
    named: Named,
    pipeline_group: dist.ProcessGroup | None,
    device: torch.device,
    transport: str | Transport,
) -> None:
    """Collective. Set `mesh.tensor` from the DTensors among `named`, and `mesh.pipeline`."""
    transport = transport if isinstance(transport, str) else "auto"
    stages = _pipeline_ranks(pipeline_group)
    ranks, group = _tensor_ranks(named, mesh.job_ranks)
    for others, name in ((mesh.job_ranks, "the data-parallel group"), (ranks, "the DTensors' mesh")):
        if len(shared := sorted(set(stages) & set(others))) > 1:
            raise ConfigError(
                f"Ranks {shared} are both in pipeline_group and in {name}. Pass one rank of each stage, as "
                f"in pipeline_group=mesh['pp'].get_group(). {_PASS_GROUP}"
            )

    def peers(group: dist.ProcessGroup) -> Peers:
        opened = comm.connect(group, device, transport)
        return Peers(opened.world, opened.control, group, opened.job_ranks)

    if group is not None:
        is_whole = sorted(dist.get_process_group_ranks(group)) == ranks
        mesh.tensor = peers(group if is_whole else _group_of(ranks, group))
    if pipeline_group is not None and len(stages) > 1:
        mesh.pipeline = peers(pipeline_group)


def default_group(named: Named, pipeline_group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Collective over the job. Return the ranks that hold the same part of the model, or None for all."""
    if not dist.is_initialized() or (world := dist.group.WORLD) is None:
        return None
    named, stages = list(named), _pipeline_ranks(pipeline_group)
    if len(stages) < 2 and not any(is_dtensor(tensor) for _, tensor in named):
        return None
    control, rank = open_control_group(world), dist.get_rank()
    try:
        with fail_together(control):
            ranks = _tensor_ranks(named, ())[0]
        places = [0] * control.size
        places[rank] = stages.index(rank) * control.size + ranks.index(rank)
        places = control.all_reduce_max(places)
    finally:
        control.close()
    same = [other for other, place in enumerate(places) if place == places[rank]]
    return None if len(same) == len(places) else _group_of(same, world)


def max_on_last_stage(value: int, pipeline_group: dist.ProcessGroup | None) -> int:
    """Collective over the stages. Return the largest of their values on the last rank, and else its own."""
    if len(_pipeline_ranks(pipeline_group)) < 2:
        return value
    with closing(open_control_group(pipeline_group)) as control:
        (largest,) = control.all_reduce_max([value])
        return largest if control.rank == control.size - 1 else value


def _tensor_ranks(named: Named, data_parallel: Collection[int]) -> tuple[list[int], dist.ProcessGroup | None]:
    """Return the sorted tensor ranks, and the group of a mesh dimension among them, the largest there is."""
    layouts = {(t.device_mesh, t.placements): name for name, t in named if is_dtensor(t)}
    if not layouts:
        return [dist.get_rank() if dist.is_initialized() else 0], None
    spans, groups = {}, []
    for (mesh, placements), name in layouts.items():
        if (place := mesh.get_coordinate()) is None:
            raise ConfigError(
                f"'{name}' is a DTensor on a mesh without this rank. Leave it out of this rank's model."
            )
        index: list[int | slice] = list(place)
        for dim, placement in enumerate(placements):
            if placement.is_partial():
                raise ConfigError(f"'{name}' is a Partial DTensor. Redistribute it to Replicate or Shard.")
            if sum(rank in data_parallel for rank in ranks_along(mesh, dim)) < 2:
                index[dim] = slice(None)
                groups += [mesh.get_group(dim)] * (mesh.size(dim) > 1)
            elif not placement.is_replicate():
                raise ConfigError(
                    f"'{name}' is a DTensor that is sharded over data-parallel ranks. To shard the weights "
                    "over those, leave them whole and pass shard_params=True. If it is tensor-parallel, "
                    f"process_group is too large. {_PASS_GROUP}"
                )
        spans[name] = set(mesh.mesh[tuple(index)].flatten().tolist())
    widest = max(spans, key=lambda name: len(spans[name]))
    for name in (name for name, span in spans.items() if not span <= spans[widest]):
        raise ConfigError(
            f"'{widest}' is a DTensor on ranks {sorted(spans[widest])}, and '{name}' on ranks "
            f"{sorted(spans[name])}. Put them on one mesh, or on one mesh and its slices."
        )
    return sorted(spans[widest]), max(groups, key=lambda group: group.size(), default=None)


def _pipeline_ranks(group: object) -> list[int]:
    if group is None:
        return [dist.get_rank() if dist.is_initialized() else 0]
    if not isinstance(group, dist.ProcessGroup):
        raise ConfigError(
            f"pipeline_group={group!r} is not a process group that this rank belongs to. Pass each rank its "
            "own, as in pipeline_group=mesh['pp'].get_group()."
        )
    return dist.get_process_group_ranks(group)


def _group_of(ranks: list[int], template: dist.ProcessGroup) -> dist.ProcessGroup:
    return group_like(template, Members(tuple(ranks), ranks.index(dist.get_rank()), group_timeout(template)))
