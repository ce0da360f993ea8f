"""The ranks as a 2-D mesh, as in HSDP: a row shards one copy of the state, and a column holds one shard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8_distopt.comm import grid, nodes
from fp8_distopt.comm.agreement import fail_together, first_difference
from fp8_distopt.comm.background import Background, StreamBackground, ThreadBackground
from fp8_distopt.comm.control import ControlGroup, GlooControlGroup, LocalControlGroup, open_control_group
from fp8_distopt.comm.gloo import open_private_gloo
from fp8_distopt.comm.grid import require_divides
from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.comm.staged import StagedTransport
from fp8_distopt.comm.subgroups import subgroup
from fp8_distopt.comm.transport import LocalTransport, Transport
from fp8_distopt.comm.two_level import TwoLevels
from fp8_distopt.comm.xla import XlaTransport
from fp8_distopt.errors import ConfigError, RankMismatchError
from fp8_distopt.runtime import devices

__all__ = ["Mesh", "Peers", "require_divides"]


class Peers(NamedTuple):
    """Ranks that hold different parts of one copy of the model. `ranks` are global, in the group's order."""

    transport: Transport
    control: ControlGroup
    group: dist.ProcessGroup | None = None
    ranks: Sequence[int] = ()

    @property
    def rank(self) -> int:
        return self.transport.rank

    @property
    def size(self) -> int:
        return self.transport.size


class Mesh:
    """The transports of all ranks (`world`), of this rank's row (`shards`) and of its column (`replicas`).

    `rows[r][s]` is the rank in `world` that has rank `r` in `replicas` and rank `s` in `shards`. There is a
    single row until `split` is called. `group` is None for a user-supplied transport.

    All those ranks hold the same parameters. `tensor` and `pipeline` reach the rest of the model.
    """

    def __init__(self, world: Transport, control: ControlGroup, group: dist.ProcessGroup | None) -> None:
        self.world, self.control, self._group = world, control, group
        self.shards: Transport | TwoLevels = world
        self.replicas: Transport | TwoLevels = LocalTransport()
        self.background = Background()  # runs the later stages of reductions
        self.rows = [list(range(world.size))]
        self.rank_in_row = world.rank  # as the caller numbers it; two levels give `shards` another order
        self._opened: list[Transport] = []
        self._users = 1
        self.tensor = self.pipeline = Peers(LocalTransport(), LocalControlGroup())

    @property
    def job_ranks(self) -> list[int]:
        """The global ranks of `world`, if it has a process group."""
        return [] if self._group is None else dist.get_process_group_ranks(self._group)

    @property
    def can_divide(self) -> bool:
        """Whether `connect` works. It does not with a user-supplied transport."""
        return self._group is not None or isinstance(self.world, XlaTransport)

    def split(
        self,
        shard_size: int | None,
        shard_group: dist.ProcessGroup | None = None,
        replica_group: dist.ProcessGroup | None = None,
    ) -> None:
        """Collective. Divide the ranks as the groups do, or else into rows of `shard_size` in sequence."""
        rank, size = self.world.rank, self.world.size
        with fail_together(self.control):
            row, column = self._own_parts(shard_group, replica_group)
            shard_size = _shard_size(size, shard_size, row, column)
        settings = [f"shard_size={shard_size}", "a shard_group" if row else "no shard_group"]
        settings.append("a replica_group" if column else "no replica_group")
        if difference := first_difference(self.control, settings):
            raise RankMismatchError(f"{difference} Build the same optimizer on every rank of the group.")
        require_divides(shard_size, size)
        if row or column:
            self.rows = grid.find_rows(self.control, rank, size, row, column)
        else:
            self.rows = grid.consecutive_rows(size, shard_size)
        if column and not grid.uses_replica_group(self.control, rank, self.rows, column):
            replica_group = None
        if shard_size == size == 1:
            return
        self.shards = self.connect(self.rows, shard_group)
        self.replicas = self.connect(grid.columns_of(self.rows), replica_group)
        self.rank_in_row = self.shards.rank

    @property
    def has_background(self) -> bool:
        """Whether collectives can be chained. Staged ones and XLA's are left to the caller's thread."""
        return self._group is not None and isinstance(self.world, SendTransport | NativeTransport)

    def use_nodes(self, node_size: int | None, device: torch.device) -> None:
        """Collective, after `split`. Put the rows, and the columns, in two levels if nodes divide them."""
        if self._group is None or not self.has_background:
            return
        self.background = self._new_background(device, "reduce")
        job_ranks = self.job_ranks
        size = node_size or nodes.launcher_node_size(self.control.all_reduce_max)
        if size == 1:
            return
        self.shards, self.rows = self._in_two_levels(self.shards, self.rows, job_ranks, size, device)
        columns = grid.columns_of(self.rows)
        self.replicas, columns = self._in_two_levels(self.replicas, columns, job_ranks, size, device)
        self.rows = grid.columns_of(columns)

    def connect(self, parts: Sequence[Sequence[int]], given: dist.ProcessGroup | None = None) -> Transport:
        """Collective. Return the transport of this rank's part, with its ranks in the order listed.

        `parts` is a partition of the ranks of `world`, the same on all of them. The transport is of the same
        kind as `world`, except that a part of one rank gets a `LocalTransport`, and a part that equals
        `world` gets `world` itself. `close` closes it. `given` is the caller's process group of that part.
        """
        world, group, own = self.world, self._group, grid.part_with(self.world.rank, parts)
        if len(own) == 1:
            return LocalTransport()
        if given is not None and given is not group and isinstance(world, NativeTransport):
            return NativeTransport(given, _partition(world.group, parts))
        if own == list(range(world.size)):
            return world
        if isinstance(world, XlaTransport):
            return world.split(parts)
        if group is None:
            raise ConfigError(
                "shard_size cannot divide a Transport object's ranks. Pass only one of the two."
            )
        transport: Transport
        if isinstance(world, SendTransport):
            transport = SendTransport(open_private_gloo(group, own))
        elif isinstance(world, StagedTransport):
            transport = StagedTransport(SendTransport(open_private_gloo(group, own)))
        else:
            transport = NativeTransport(subgroup(group, own), _partition(group, parts))
        self._opened.append(transport)
        return transport

    def staging_bytes(self) -> int:
        return self.shards.staging_bytes() + self.replicas.staging_bytes()

    def open_row_control(self, device: torch.device) -> ControlGroup:
        """Collective. Return a new control group of the ranks of `shards`."""
        if not isinstance(self.control, GlooControlGroup):
            return self.control
        row = sorted(grid.part_with(self.world.rank, self.rows))
        control = self.control.sibling() if len(self.rows) == 1 else open_control_group(self._group, row)
        if isinstance(control, GlooControlGroup) and self._group is not None:
            control.watch(self._group, devices.is_host(device))
        return control

    def retain(self) -> Callable[[], None]:
        """Keep the mesh open until the returned function has been called too."""
        self._users += 1
        return self.close

    def close(self) -> None:
        self._users -= 1
        if self._users:
            return
        self.background.close()
        self.control.close()
        for peers in (self.tensor, self.pipeline):
            peers.control.close()
            peers.transport.close()
        for transport in {id(t): t for t in (self.world, self.shards, self.replicas, *self._opened)}.values():
            transport.close()

    def _in_two_levels(
        self,
        flat: Transport | TwoLevels,
        parts: list[list[int]],
        job_ranks: Sequence[int],
        node_size: int,
        device: torch.device,
    ) -> tuple[Transport | TwoLevels, list[list[int]]]:
        """Return this rank's part in two levels if all divide alike, and the parts in their new order."""
        positions, *others = (nodes.by_node([job_ranks[rank] for rank in part], node_size) for part in parts)
        if positions is None or isinstance(flat, TwoLevels) or any(other != positions for other in others):
            return flat, parts
        places = grid.columns_of(positions)
        within, across = (
            self.connect([[part[position] for position in each] for part in parts for each in level])
            for level in (positions, places)
        )
        order = [position for place in places for position in place]
        parts = [[part[position] for position in order] for part in parts]
        # With one queue, the second level's wait for the first would hold up the forward pass.
        if gathers_flat := bool(self.control.all_reduce_max([devices.has_one_queue(device)])[0]):
            flat, order = self.connect(parts), sorted(order)
        gathers = self._new_background(device, "gather")
        return TwoLevels(within, across, flat, order, gathers, gathers_flat), parts

    def _new_background(self, device: torch.device, purpose: str) -> Background:
        if isinstance(self.world, SendTransport):
            return ThreadBackground()
        # A process group matches collectives by their order, which a second thread would leave to chance.
        return Background() if devices.current_stream(device) is None else StreamBackground(device, purpose)

    def _own_parts(self, shard_group: object, replica_group: object) -> list[list[int] | None]:
        groups = {"shard_group": shard_group, "replica_group": replica_group}
        if self._group is not None:
            return [grid.ranks_within(self._group, name, group) for name, group in groups.items()]
        for name in (name for name, group in groups.items() if group is not None):
            raise ConfigError(
                f"{name} needs the ranks of a process group, and a Transport object or XLA's threads have "
                f"none. Remove {name}."
            )
        return [None, None]


def _partition(group: dist.ProcessGroup, parts: Sequence[Sequence[int]]) -> int | None:
    ranks = dist.get_process_group_ranks(group)
    return hash(tuple(tuple(ranks[rank] for rank in part) for part in parts)) if len(parts) > 1 else None


def _shard_size(ranks: int, asked: int | None, row: list[int] | None, column: list[int] | None) -> int:
    if column and (len(row) if row else ranks // len(column)) * len(column) != ranks:
        shards = f"shard_group has {len(row)} rank(s) and " if row else ""
        raise ConfigError(
            f"{shards}replica_group has {len(column)} rank(s), but the data-parallel group has {ranks}. Pass "
            "groups whose sizes multiply to that."
        )
    found = len(row) if row else ranks // len(column) if column else asked or ranks
    if asked not in (None, found):
        raise ConfigError(f"shard_size={asked}, but the given groups make {found} shards. Remove shard_size.")
    return found
