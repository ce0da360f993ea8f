"""Allocates the buffers that collectives use. With `nccl_ub`, NCCL reads and writes them without a copy.

Those *user buffers* come from pools that use NCCL's allocator and are registered with the process groups. A
*symmetric* pool allows faster kernels, but each allocation in it is collective, and all ranks must hand a
collective the same part of it. Buckets meet that. Scratch buffers do not: each rank leases whichever is free.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.native import NativeTransport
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
        self._backends: dict[dist.ProcessGroup, Any] = {
            g: torch_private.backend_of(g, device) for g in groups
        }
        with devices.made_current(device):
            self._pool = torch.cuda.MemPool(self._backends[groups[0]].mem_allocator)
        for group, backend in self._backends.items():
            dist.all_reduce(torch.zeros(1, device=device), group=group)  # which creates its communicator
            backend.register_mem_pool(self._pool, symm=symmetric and group is groups[0])

    def zeros(self, *shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with torch.cuda.use_mem_pool(self._pool, device):
            return torch.zeros(shape, dtype=dtype, device=device)

    def close(self) -> None:
        """Not collective. A process group that is destroyed with a symmetric pool can crash the process."""
        while self._backends:
            group, backend = self._backends.popitem()
            # The group may have been destroyed or aborted, which has ended the registration.
            with contextlib.suppress(ValueError, RuntimeError):
                dist.get_backend(group)
                devices.synchronize(self._device)
                backend.deregister_mem_pool(self._pool)


def registered_pools(mesh: Mesh, device: torch.device, symmetric: bool) -> tuple[Allocator, Allocator]:
    """Collective. Return allocators for buckets and for scratch buffers. Without NCCL, both are ordinary."""
    natives = [each for each in (mesh.shards, mesh.replicas) if isinstance(each, NativeTransport)]
    if not (groups := [each.group for each in natives if devices.uses_nccl(each.group, device)]):
        return ORDINARY, ORDINARY
    return RegisteredPool(groups, device, symmetric), RegisteredPool(groups, device, symmetric=False)
