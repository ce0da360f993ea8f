"""The ranks as a grid: each row shares one copy of the state, and each column holds the same shard."""

from __future__ import annotations

import weakref

import torch.distributed as dist

from fp8_distopt.comm.control import ControlGroup, open_private_gloo, timeout_of
from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.comm.staged import StagedTransport
from fp8_distopt.comm.traced import XlaTransport
from fp8_distopt.comm.transport import LocalTransport, Transport
from fp8_distopt.errors import ConfigError

# Kept for later optimizers, since a back end's group lives until the job ends.
_subgroups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[range, dist.ProcessGroup]] = (
    weakref.WeakKeyDictionary()
)


class Mesh:
    """One row, until it is `split`. `group` is None if the transport is the caller's own."""

    def __init__(self, world: Transport, control: ControlGroup, group: dist.ProcessGroup | None) -> None:
        self.world, self.control, self._group = world, control, group
        self.shards: Transport = world
        self.replicas: Transport = LocalTransport()

    def split(self, shard_size: int | None) -> None:
        """Collective. A row is `shard_size` consecutive ranks."""
        size = self.world.size
        if shard_size is None or shard_size == size:
            return
        require_divides(shard_size, size)
        if self._group is None and not isinstance(self.world, XlaTransport):
            raise ConfigError(
                "shard_size cannot divide a Transport object's ranks. Leave one of the two out."
            )
        rows = [range(start, start + shard_size) for start in range(0, size, shard_size)]
        self.shards = self._open(self._group, rows)
        self.replicas = self._open(self._group, [range(first, size, shard_size) for first in rows[0]])

    def staging_bytes(self) -> int:
        return self.shards.staging_bytes() + self.replicas.staging_bytes()

    def close(self) -> None:
        self.control.close()
        for transport in {id(t): t for t in (self.world, self.shards, self.replicas)}.values():
            transport.close()

    def _open(self, group: dist.ProcessGroup | None, parts: list[range]) -> Transport:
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
        known = _subgroups.setdefault(group, {})
        if own not in known:
            # If the group is only a part of the job, the other ranks cannot be asked to join the calls.
            alone, ranks = group.size() < dist.get_world_size(), dist.get_process_group_ranks(group)
            for part in [own] if alone else parts:
                members, backend = [ranks[rank] for rank in part], dist.get_backend(group)
                made = dist.new_group(members, timeout_of(group), backend, use_local_synchronization=alone)
                if part == own:
                    known[own] = made
        return NativeTransport(known[own])


def require_divides(shard_size: int, ranks: int) -> None:
    if ranks % shard_size:
        raise ConfigError(
            f"shard_size={shard_size} does not divide the {ranks} rank(s). Pass a divisor, such as the "
            "number of ranks on one node."
        )
