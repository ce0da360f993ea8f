"""The ranks as a 2-D mesh, as in HSDP: a row shards one copy of the state, and a column holds one shard."""

from __future__ import annotations

import weakref

import torch.distributed as dist

from fp8_distopt.comm.control import ControlGroup, open_private_gloo
from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.comm.staged import StagedTransport
from fp8_distopt.comm.transport import LocalTransport, Transport
from fp8_distopt.comm.xla import XlaTransport
from fp8_distopt.errors import ConfigError
from fp8_distopt.runtime.torch_private import group_timeout

# Cached for later optimizers, since a process group lives until the job ends.
_subgroups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[range, dist.ProcessGroup]] = (
    weakref.WeakKeyDictionary()
)


class Mesh:
    """The transports of all ranks (`world`), of this rank's row (`shards`) and of its column (`replicas`).

    There is a single row until `split` is called. `group` is None for a user-supplied transport.
    """

    def __init__(self, world: Transport, control: ControlGroup, group: dist.ProcessGroup | None) -> None:
        self.world, self.control, self._group = world, control, group
        self.shards: Transport = world
        self.replicas: Transport = LocalTransport()

    def split(self, shard_size: int | None) -> None:
        """Collective. Divide the ranks into rows of `shard_size` consecutive ranks."""
        size = self.world.size
        if shard_size is None or shard_size == size:
            return
        require_divides(shard_size, size)
        if self._group is None and not isinstance(self.world, XlaTransport):
            raise ConfigError(
                "shard_size cannot divide a Transport object's ranks. Pass only one of the two."
            )
        rows = [range(start, start + shard_size) for start in range(0, size, shard_size)]
        self.shards = self._connect(self._group, rows)
        self.replicas = self._connect(self._group, [range(first, size, shard_size) for first in rows[0]])

    def staging_bytes(self) -> int:
        return self.shards.staging_bytes() + self.replicas.staging_bytes()

    def close(self) -> None:
        self.control.close()
        for transport in {id(t): t for t in (self.world, self.shards, self.replicas)}.values():
            transport.close()

    def _connect(self, group: dist.ProcessGroup | None, parts: list[range]) -> Transport:
        own = next(part for part in parts if self.world.rank in part)
        if len(own) == 1:
            return LocalTransport()
        if isinstance(self.world, XlaTransport):
            return self.world.split(parts)
        assert group is not None
        if isinstance(self.world, SendTransport):
            return SendTransport(open_private_gloo(group, own))
        if isinstance(self.world, StagedTransport):
            return StagedTransport(SendTransport(open_private_gloo(group, own)))
        cached = _subgroups.setdefault(group, {})
        if own not in cached:
            # Ranks outside `group` do not run this code, so they cannot take part in `new_group`.
            local, ranks = group.size() < dist.get_world_size(), dist.get_process_group_ranks(group)
            for part in [own] if local else parts:
                members, backend = [ranks[rank] for rank in part], dist.get_backend(group)
                new = dist.new_group(members, group_timeout(group), backend, use_local_synchronization=local)
                if part == own:
                    cached[own] = new
        return NativeTransport(cached[own])


def require_divides(shard_size: int, ranks: int) -> None:
    if ranks % shard_size:
        raise ConfigError(
            f"shard_size={shard_size} does not divide the {ranks} rank(s). Pass a divisor, such as the "
            "number of ranks on one node."
        )
