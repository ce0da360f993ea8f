"""Allocates the buffers that collectives use. With `nccl_ub`, NCCL reads and writes them without a copy.

Those *user buffers* come from pools that use NCCL's allocator and are registered with the process groups. A
*symmetric* pool allows faster kernels, but each allocation in it is collective, and all ranks must hand a
collective the same part of it. Buckets meet that. Scratch buffers do not: each rank leases whichever is free.
"""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import torch
import torch.distributed as dist

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.comm.two_level import TwoLevels, levels
from fp8_distopt.runtime import allocation, devices, torch_private


class Allocator:
    """Ordinary memory."""

    def zeros(self, *shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return allocation.zeros(*shape, dtype=dtype, device=device)

    def close(self) -> None:
        """End any registration. The tensors stay valid."""


ORDINARY = Allocator()


class RegisteredPool(Allocator):
    """Building it is collective. Only its registration with the first group can be symmetric.

    It is registered while empty, so torch registers each segment as it is allocated. Existing segments would
    be taken in the order of their addresses, which may differ between the ranks.
    """

    def __init__(self, groups: list[dist.ProcessGroup], device: torch.device, symmetric: bool) -> None:
        self._device = device
        self._backends: dict[dist.ProcessGroup, Any] = {}
        with devices.made_current(device):
            self._pool = torch.cuda.MemPool(torch_private.backend_of(groups[0], device).mem_allocator)
        self.register(groups, symmetric)

    def register(self, groups: list[dist.ProcessGroup], symmetric: bool = False) -> None:
        """Collective over each group that it is not yet registered with."""
        for group in groups:
            if group not in self._backends:
                self._backends[group] = backend = torch_private.backend_of(group, self._device)
                # This creates its communicator.
                dist.all_reduce(torch.zeros(1, device=self._device), dist.ReduceOp.SUM, group)
                backend.register_mem_pool(self._pool, symm=symmetric and group is groups[0])

    def zeros(self, *shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with torch.cuda.use_mem_pool(self._pool, device):
            return torch.zeros(shape, dtype=dtype, device=device)

    def close(self) -> None:
        """Not collective. A process group that is destroyed with a symmetric pool can crash the process."""
        while self._backends:
            group, backend = self._backends.popitem()
            # The group may have been destroyed or aborted, which has ended the registration.
            with contextlib.suppress(KeyError, ValueError, RuntimeError):
                dist.get_process_group_ranks(group)
                devices.synchronize(self._device)
                backend.deregister_mem_pool(self._pool)


def registered_pools(
    mesh: Mesh, device: torch.device, symmetric: bool, scratch: Allocator
) -> tuple[Allocator, Allocator]:
    """Collective. Return allocators for buckets and for scratch buffers. Without NCCL's, both are ordinary.

    If other engines have registered `scratch`, it is registered with this one's groups too, and returned.
    """
    natives = [
        each
        for each, _ in (*levels(mesh.shards), *levels(mesh.replicas))
        if isinstance(each, NativeTransport)
    ]
    if isinstance(shards := mesh.shards, TwoLevels) and shards.gathers_flat:
        natives += [shards.flat] if isinstance(shards.flat, NativeTransport) else []
    if not (groups := [each.group for each in natives if devices.uses_nccl(each.group, device)]):
        return ORDINARY, scratch
    lacks_allocator = not torch_private.backend_of(groups[0], device).supports_tensor_alloc(device)
    if mesh.control.all_reduce_max([lacks_allocator])[0]:  # all ranks or none must register
        warnings.warn(
            "nccl_ub has no effect: torch offers NCCL's allocator only where every GPU supports multicast, "
            "as on an NVSwitch. Leave the option out.",
            stacklevel=1,
        )
        return ORDINARY, scratch
    if isinstance(scratch, RegisteredPool):
        scratch.register(groups)
        return RegisteredPool(groups, device, symmetric), scratch
    return RegisteredPool(groups, device, symmetric), RegisteredPool(groups, device, symmetric=False)
