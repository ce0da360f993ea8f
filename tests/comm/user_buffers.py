"""A stand-in for NCCL's registered memory, over gloo. It records allocations, and checks the collectives."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.runtime import devices, torch_private

ALLOCATOR = object()


class Pool(TorchDispatchMode):
    """As a context, it takes every allocation."""

    def __init__(self, allocator):
        super().__init__()
        assert allocator is ALLOCATOR
        self.segments, self.symmetric_in = [], {}  # the latter has each group that it is registered with

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.segments.append(result := func(*args, **kwargs or {}))
        return result

    def locate(self, tensor):
        for number, segment in enumerate(self.segments):
            if 0 <= (offset := tensor.data_ptr() - segment.data_ptr()) <= segment.nbytes - tensor.nbytes:
                return number, offset
        return None


@contextlib.contextmanager
def registered_memory(has_multicast=True):
    """Yield the pools, and the collectives: the name of each, and its place if that is symmetric."""
    seen = SimpleNamespace(pools=[], collectives=[])

    def make_pool(allocator):
        seen.pools.append(Pool(allocator))
        return seen.pools[-1]

    def backend_of(group, device):
        def register(pool, symm):
            assert group not in pool.symmetric_in
            pool.symmetric_in[group] = symm

        return SimpleNamespace(
            supports_tensor_alloc=lambda device: has_multicast,
            mem_allocator=ALLOCATOR if has_multicast else None,
            register_mem_pool=register,
            deregister_mem_pool=lambda pool: pool.symmetric_in.pop(group),
        )

    def checked(name):
        original = getattr(NativeTransport, name)

        def launch(transport, *tensors):
            for tensor in tensors:
                pools = [p for p in seen.pools if transport.group in p.symmetric_in and p.locate(tensor)]
                assert pools, f"{name} was given memory that is not registered with its group"
                seen.collectives.append(
                    (name, pools[0].symmetric_in[transport.group] and pools[0].locate(tensor))
                )
            return original(transport, *tensors)

        return launch

    names = "reduce_scatter", "all_gather", "all_to_all"
    with (
        mock.patch.multiple(torch.cuda, MemPool=make_pool, use_mem_pool=lambda pool, device: pool),
        mock.patch.object(torch_private, "backend_of", backend_of),
        mock.patch.object(devices, "uses_nccl", lambda group, device: True),
        mock.patch.multiple(NativeTransport, **{name: checked(name) for name in names}),
    ):
        yield seen
