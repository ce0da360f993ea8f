"""`torch.cuda`'s graphs on the CPU, over the recorder, so that Megatron's and TE's own graph code runs.

It changes the process for good. Nothing here reuses memory, so pools and weak references do nothing.
"""

import contextlib
import functools
import sys

import torch

from fp8_distopt import comm
from fp8_distopt.runtime import devices
from tests import replay

REPLAYS = []  # each graph, once for each replay


class Graph:
    recording = None

    def replay(self):
        REPLAYS.append(self)
        self.recording.replay()

    def register_generator_state(self, generator):
        """The tests draw no random numbers in a graph."""

    def reset(self):
        self.recording = None

    def pool(self):
        return None


@contextlib.contextmanager
def graph(into, *args, **kwargs):
    with replay.recorded() as into.recording:
        yield


def install():
    _use_recordable_collectives()
    _use_generators_as_rng_states()
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        graph=graph,
        graph_pool_handle=object,
        is_current_stream_capturing=lambda: devices.is_capturing(torch.device("cpu")),
        memory_stats=lambda: dict.fromkeys(("allocated_bytes.all.current", "reserved_bytes.all.current"), 0),
        set_stream=_nothing,
        default_generators={"cpu": torch.default_generator.clone_state()},
    )
    torch._C._cuda_beginAllocateCurrentThreadToPool = torch._C._cuda_endAllocateToPool = _nothing
    torch.UntypedStorage.resize_ = _keeping_recorded_memory(torch.UntypedStorage.resize_)
    for name in ("megatron.core.transformer.cuda_graphs", "transformer_engine.pytorch.graph"):
        if module := sys.modules.get(name):
            vars(module).update(
                make_weak_ref=_alias,
                graph_pool_handle=object,
                _ensure_generator_state_is_cudagraph_safe=lambda generator: generator,
            )


def _nothing(*args):
    pass


def _alias(tensors):
    return replay.tree_map_only(torch.Tensor, torch.Tensor.detach, tensors)


def _keeping_recorded_memory(resize):
    """A graph's pool keeps the memory of a storage that is freed during the capture."""
    return lambda storage, size: (
        storage if torch.cuda.is_current_stream_capturing() else resize(storage, size)
    )


def _use_recordable_collectives():
    """The process group's own, as on a GPU. The CPU's default transport sends from Python."""

    def connect(group, device, transport, connect=comm.connect):
        return connect(group, device, "native" if group.size() > 1 else transport)

    comm.connect = connect


class _RngStates:
    """A graph-safe RNG state is a generator, which advances while it is the device's current one."""

    def __init__(self):
        self._current = torch.default_generator.clone_state()

    def get(self, device=None, clone=False, graph_safe=False):
        self._current.set_state(torch.get_rng_state())
        if not graph_safe:
            return torch.get_rng_state()
        return self._current.clone_state() if clone else self._current

    def set(self, state, device=None, graph_safe=False):
        if isinstance(state, torch.Generator):
            self.get()
            self._current, state = state, state.get_state()
        torch.set_rng_state(state)


def _use_generators_as_rng_states():
    states = _RngStates()
    for name in ("megatron.core.tensor_parallel.random", "transformer_engine.pytorch.distributed"):
        if module := sys.modules.get(name):
            module._get_cuda_rng_state = functools.partial(states.get, graph_safe="megatron" not in name)
            module._set_cuda_rng_state = states.set
