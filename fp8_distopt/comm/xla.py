"""A transport that calls XLA's collectives, between replicas that are processes or threads.

Each collective runs as a separate XLA program. If it stayed in the lazy trace, it would run whenever a rank
happened to read a result, inside a program that differs between ranks.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist

from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.comm.gloo import Gloo, join_gloo
from fp8_distopt.comm.transport import Done, Reduction, Transport, Work
from fp8_distopt.errors import ConfigError
from fp8_distopt.runtime import xla
from fp8_distopt.runtime.bits import bitcast

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_OPTIONS = {"pin_layout": False, "channel_id": 1, "use_global_device_ids": True}

_threads_store = dist.HashStore()
_groups_opened: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)


def open_gloo_between_threads(replica: xla.Replica) -> Gloo:
    """Create a gloo group for replicas that are threads, which cannot each have a default process group."""
    if replica.processes > 1:
        raise ConfigError(
            f"XLA has {replica.replicas} replicas, but there is no process group for control messages. "
            "Call torch.distributed.init_process_group('gloo', init_method='xla://') first."
        )
    store = dist.PrefixStore(str(next(_groups_opened[replica.ordinal])), _threads_store)
    return join_gloo(store, replica.ordinal, replica.replicas, dist.default_pg_timeout)


class XlaTransport(Transport):
    """`groups` partitions all replicas. Each group lists its replicas' ordinals in rank order."""

    def __init__(self, groups: list[list[int]], ordinal: int) -> None:
        self._groups, self._ordinal, self._xm = groups, ordinal, xla.library().core.xla_model
        own = next(group for group in groups if ordinal in group)
        self.rank, self.size = own.index(ordinal), len(own)

    @classmethod
    def from_control_group(cls, control: ControlGroup, replica: xla.Replica) -> XlaTransport:
        """Collective. Map ranks to ordinals, which on a TPU follow the wiring and not the rank order."""
        ordinals = control.all_reduce_max(
            [replica.ordinal * (rank == control.rank) for rank in range(control.size)]
        )
        if sorted(ordinals) != list(range(replica.replicas)):
            raise ConfigError(
                f"XLA's collectives join all {replica.replicas} replicas, but the process group holds "
                f"{ordinals}. Pass a group of all replicas, or transport='staged' to go through the host."
            )
        return cls([ordinals], replica.ordinal)

    def split(self, parts: Sequence[Sequence[int]]) -> XlaTransport:
        groups = [[group[rank] for rank in part] for group in self._groups for part in parts]
        return XlaTransport(groups, self._ordinal)

    def reduce_scatter(self, buffer: torch.Tensor) -> Work:
        def scatter(whole: torch.Tensor) -> torch.Tensor:
            return self._xm.reduce_scatter("sum", whole, 1.0, 0, self.size, self._groups, **_OPTIONS)

        summed = _run_isolated(scatter, buffer)
        self._own_shard(buffer).copy_(summed)
        return Done()

    def all_gather(self, buffer: torch.Tensor) -> Work:
        gather = partial(self._xm.all_gather, groups=self._groups, **_OPTIONS)
        buffer.copy_(_run_isolated(gather, self._own_shard(buffer)))
        return Done()

    def all_to_all(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> Work:
        def swap(rows: torch.Tensor) -> torch.Tensor:
            return self._xm.all_to_all(rows, 0, 0, self.size, self._groups, pin_layout=False)

        incoming.copy_(_run_isolated(swap, outgoing.reshape(-1)).view(incoming.shape))
        return Done()

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> None:
        tensor.copy_(self._all_reduce(tensor, reduction))

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Broadcast as an integer sum of the bits, which preserves -0 and NaN. Every backend adds int32."""
        integers = tensor if not tensor.is_floating_point() else bitcast(tensor, _INTEGERS[tensor.itemsize])
        words = integers.to(torch.promote_types(integers.dtype, torch.int32))
        summed = self._all_reduce(torch.zeros_like(words) if self.rank else words, "sum")
        tensor.copy_(bitcast(summed.to(integers.dtype), tensor.dtype))

    def _all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> torch.Tensor:
        reduce = partial(xla.all_reduce, reduction=reduction, groups=self._groups)
        return _run_isolated(reduce, tensor.reshape(-1)).view(tensor.shape)

    def _own_shard(self, buffer: torch.Tensor) -> torch.Tensor:
        length = len(buffer) // self.size
        return buffer.narrow(0, self.rank * length, length)


def _run_isolated(collective: Callable[[torch.Tensor], torch.Tensor], operand: torch.Tensor) -> torch.Tensor:
    operand = operand.clone()  # a view is traced only when it is read, so read it before the cut
    xla.run_pending(operand.device)
    result = collective(operand)
    xla.run_collective(operand.device)
    return result
