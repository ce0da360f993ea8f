"""The back end's own reduce-scatter and all-gather, for NCCL and its like."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist

from fp8_distopt.comm.transport import Reduction, Work, as_bytes

# torch 2.13 renamed both, and warns about the old names.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

REDUCE_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


@dataclass
class _Queue:
    """A group pairs collectives by their order alone, whichever optimizer starts them."""

    users: int = 0
    digest: int = 0


_queues: weakref.WeakKeyDictionary[dist.ProcessGroup, _Queue] = weakref.WeakKeyDictionary()


class NativeTransport:
    """NCCL works in place when the shard lies at its own offset in the whole buffer, as it does here."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank = group.rank()
        self.size = group.size()
        self._queue = _queues.setdefault(group, _Queue())
        self._number = self._queue.users = self._queue.users + 1

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        self._note_reduction()
        return _reduce_scatter(self._own_shard(buffer), buffer, group=self._group, async_op=True)

    def all_gather(self, buffer: torch.Tensor) -> Work:
        raw = as_bytes(buffer)
        return _all_gather(raw, self._own_shard(raw), group=self._group, async_op=True)

    def all_to_all(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> Work:
        self._note_reduction()
        return dist.all_to_all_single(
            as_bytes(incoming), as_bytes(outgoing), group=self._group, async_op=True
        )

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> None:
        dist.all_reduce(tensor, REDUCE_OPS[reduction], group=self._group)

    def broadcast(self, tensor: torch.Tensor) -> None:
        dist.broadcast(as_bytes(tensor), group=self._group, group_src=0)

    def order_digest(self) -> int:
        return self._queue.digest

    def staging_bytes(self) -> int:
        return 0

    def close(self) -> None:
        """The group is the caller's."""

    def _note_reduction(self) -> None:
        self._queue.digest = hash((self._queue.digest, self._number)) % 2**62

    def _own_shard(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.view(self.size, -1).select(0, self.rank)
