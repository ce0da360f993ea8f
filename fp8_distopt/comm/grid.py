"""Which ranks share a row or a column, from `shard_size`, the caller's groups or a `DeviceMesh`."""

from __future__ import annotations

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fp8_distopt.comm.agreement import fail_together
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.comm.store import Members
from fp8_distopt.comm.subgroups import group_like
from fp8_distopt.errors import ConfigError
from fp8_distopt.runtime.torch_private import group_timeout

Rows = list[list[int]]


class Groups(NamedTuple):
    process_group: dist.ProcessGroup | None
    shard_group: dist.ProcessGroup | None
    replica_group: dist.ProcessGroup | None


def unpack_device_mesh(
    given: dist.ProcessGroup | DeviceMesh | None,
    shard_group: dist.ProcessGroup | None,
    replica_group: dist.ProcessGroup | None,
) -> Groups:
    """Collective. Turn a `DeviceMesh` into its groups. A 2-D one is (replicate, shard)."""
    if not isinstance(given, DeviceMesh):
        return Groups(given, shard_group, replica_group)
    if given.ndim > 2:
        raise ConfigError(
            f"process_group is a DeviceMesh of {given.ndim} dimensions. Pass only its data-parallel ones, as "
            "in mesh['dp'] or mesh['dp_replicate', 'dp_shard']."
        )
    if given.get_coordinate() is None:
        raise ConfigError(
            f"Rank {dist.get_rank()} is not in the DeviceMesh. Build the optimizer only on the mesh's ranks."
        )
    if given.ndim == 1:
        return Groups(given.get_group(), shard_group, replica_group)
    if shard_group is not None or replica_group is not None:
        raise ConfigError("A 2-D DeviceMesh names the shard and replica groups itself. Pass only the mesh.")
    replicas, shards = given.get_group(0), given.get_group(1)
    ranks = tuple(sorted(given.mesh.flatten().tolist()))
    if 1 in given.shape:
        whole = max(replicas, shards, key=lambda group: group.size())
    elif len(ranks) == dist.get_world_size() and dist.group.WORLD is not None:
        whole = dist.group.WORLD
    else:
        whole = group_like(shards, Members(ranks, ranks.index(dist.get_rank()), group_timeout(shards)))
    return Groups(whole, shards, replicas)


def require_divides(shard_size: int, ranks: int) -> None:
    if ranks % shard_size:
        raise ConfigError(
            f"shard_size={shard_size} does not divide the {ranks} rank(s). Pass a divisor, such as the "
            "number of ranks on one node."
        )


def consecutive_rows(ranks: int, shard_size: int) -> Rows:
    return [list(range(start, start + shard_size)) for start in range(0, ranks, shard_size)]


def columns_of(rows: Sequence[Sequence[int]]) -> Rows:
    return [list(column) for column in zip(*rows, strict=True)]


def part_with(rank: int, parts: Iterable[Sequence[int]]) -> list[int]:
    return list(next(part for part in parts if rank in part))


def ranks_within(whole: dist.ProcessGroup, name: str, group: object) -> list[int] | None:
    """Return the members of one of the caller's groups, in its order, as ranks of `whole`."""
    if group is None:
        return None
    if not isinstance(group, dist.ProcessGroup):
        raise ConfigError(
            f"{name}={group!r} is not a process group that this rank belongs to. Pass each rank its own."
        )
    places = {rank: place for place, rank in enumerate(dist.get_process_group_ranks(whole))}
    ranks = dist.get_process_group_ranks(group)
    if outside := [rank for rank in ranks if rank not in places]:
        raise ConfigError(
            f"{name} holds rank {outside[0]}, which is not in the data-parallel group. Pass a part of "
            "process_group."
        )
    return [places[rank] for rank in ranks]


def find_rows(
    control: ControlGroup, rank: int, ranks: int, row: list[int] | None, column: list[int] | None
) -> Rows:
    """Collective. Return all rows, given this rank's row, its column, or both.

    The rows are in the order of the columns' ranks, if all columns agree on one.
    """
    shard_size = len(row) if row else ranks // len(column or ())
    rows = consecutive_rows(ranks, shard_size)
    usual_column = list(range(rank % shard_size, ranks, shard_size))
    is_usual = row in (None, rows[rank // shard_size]) and column in (None, usual_column)
    if not control.all_reduce_max([not is_usual])[0]:
        return rows
    if control.size < ranks:  # a fake group, whose other ranks cannot be asked
        return _guess_rows(ranks, row, column)
    # A group is named by a hash of its members, so that rank 0 gets a few bytes from each rank.
    own = [None if part is None else (hash(tuple(part)), part.index(rank)) for part in (row, column)]
    reports = [json.loads(text) for text in control.gather_text(json.dumps(own))]
    with fail_together(control):
        if control.rank == 0:
            given_rows = _assemble("shard_group", [report[0] for report in reports]) if row else None
            columns = _assemble("replica_group", [report[1] for report in reports]) if column else None
            rows = _ordered_rows(given_rows, columns)
    rows = json.loads(control.broadcast_text(0, json.dumps(rows, separators=(",", ":"))))
    return rows


def uses_replica_group(control: ControlGroup, rank: int, rows: Rows, column: list[int]) -> bool:
    """Collective. Whether every rank's replica group is its column. Otherwise, warn."""
    (misfit,) = control.all_reduce_max([rank if column != part_with(rank, columns_of(rows)) else -1])
    if misfit >= 0:
        warnings.warn(
            f"replica_group is not used, and groups are created in its place. On rank {misfit} of the "
            "data-parallel group, it does not hold the ranks that have the same rank in their shard groups, "
            "in the order in which the other replica groups list those groups.",
            stacklevel=1,
        )
    return misfit < 0


def _assemble(name: str, reports: Sequence[Sequence[int]]) -> Rows:
    places: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for rank, (digest, place) in enumerate(reports):
        places[digest][place] = rank
    parts = [[ranks[place] for place in sorted(ranks)] for ranks in places.values()]
    for digest, part in zip(places, parts, strict=True):
        if hash(tuple(part)) != digest:
            raise ConfigError(
                f"Rank {part[0]} of the data-parallel group passed a {name} that not all of its members "
                "passed. Pass groups that divide process_group without overlap."
            )
    return parts


def _ordered_rows(rows: Rows | None, columns: Rows | None) -> Rows:
    if rows is None:
        return columns_of(columns or ())
    order = {rank: place for column in columns or () for place, rank in enumerate(column)}
    return sorted(rows, key=lambda row: (order.get(row[0], 0), row[0]))


def _guess_rows(ranks: int, row: list[int] | None, column: list[int] | None) -> Rows:
    """Take the other rows for shifted copies of this one, as a `DeviceMesh` has them, or else for any."""
    part = row or column or []
    free, parts = set(range(ranks)) - set(part), [part]
    for first in sorted(free):
        if first in free:
            shifted = [member - min(part) + first for member in part]
            parts.append(shifted if free.issuperset(shifted) else sorted(free)[: len(part)])
            free -= set(parts[-1])
    parts.sort()
    return parts if row else columns_of(parts)
