"""A stand-in for CUDA graphs on the CPU.

Like a capture, it records tensor operations and kernel launches with Python's values frozen, and leaves
memory as it found it. A replay runs no Python of the program, and uses only the recorded addresses.
"""

import contextlib
import importlib.util
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8_distopt.runtime import devices

aten = torch.ops.aten
HOST_READS = {
    aten._local_scalar_dense.default,
    aten.equal.default,
    aten.nonzero.default,
    aten.is_nonzero.default,
}


class CaptureError(Exception):
    pass


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.saved = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a subclass turns it into plain operations, which come back here
        if func in HOST_READS:
            raise CaptureError(f"{func} reads device data on the host")
        if func is aten.lift_fresh.default:
            raise CaptureError("a tensor is copied from the host")
        if func.is_view or func.namespace == "profiler":
            return func(*args, **kwargs)
        return self.record(func, args, kwargs)

    def record(self, function, args, kwargs):
        for tensor in tensors_in((args, kwargs)):
            storage = tensor.untyped_storage()
            if storage._cdata not in self.saved:
                self.saved[storage._cdata] = (storage, storage.clone())
        result = run_to_end(function, args, kwargs)
        pinned = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, tensors_in(result)))
        self.calls.append((function, *pinned))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, outputs in self.calls:
            for output, fresh in zip(outputs, tensors_in(run_to_end(function, args, kwargs)), strict=True):
                if output.data_ptr() != fresh.data_ptr():
                    output.copy_(fresh)


def run_to_end(function, args, kwargs):
    result = function(*args, **kwargs)
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.ScriptObject):  # a collective's Work
            leaf.wait()
    return result


def capture(run, device=None):
    """In place of `devices.capture`."""
    recording = Recording()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(devices, "is_capturing", lambda device: True))
        # A recorded collective already includes its end, where gloo copies the result with tensor operations.
        stack.enter_context(mock.patch.object(torch.distributed.Work, "wait", wait_unrecorded))
        for reader in ("tolist", "numpy"):  # they bypass the dispatcher
            stack.enter_context(mock.patch.object(torch.Tensor, reader, refuse_while_recording(reader)))
        if importlib.util.find_spec("triton"):
            from fp8_distopt.kernels import gpu

            def record_launch(*args, launch=gpu.run, **kwargs):
                with _disable_current_modes():
                    recording.record(launch, args, kwargs)

            stack.enter_context(mock.patch.object(gpu, "run", record_launch))
        with recording:
            result = run()
    for storage, before in recording.saved.values():
        storage.copy_(before)
    return recording.replay, result


def wait_unrecorded(work, *timeout, wait=torch.distributed.Work.wait):
    with _disable_current_modes():
        return wait(work, *timeout)


def refuse_while_recording(name):
    original = getattr(torch.Tensor, name)

    def read(tensor, *args, **kwargs):
        if torch._C._len_torch_dispatch_stack():
            raise CaptureError(f"{name}() reads device data on the host")
        return original(tensor, *args, **kwargs)

    return read


@contextlib.contextmanager
def graphs_on(device):
    """Real graphs on a GPU, and the stand-in on the CPU."""
    stand_ins = {
        "capture": capture,
        "warm_up": lambda run, device: run(),
        "supports_graphs": lambda device: True,
    }
    with mock.patch.multiple(devices, **stand_ins) if device.type == "cpu" else contextlib.nullcontext():
        yield
