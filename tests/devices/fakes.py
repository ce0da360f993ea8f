"""Fake tensors, which check devices, dtypes and shapes but hold no values, on devices that are absent."""

import contextlib
import ctypes
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests import internals

_DEVICE_TYPE_NUMBERS = {"cuda": 1, "xla": 9, "xpu": 12, "mps": 13}  # of c10::DeviceType


@contextlib.contextmanager
def faked(kind):
    """Fake a device. Indexing and `copy_` need a device guard, so the CPU's is used if torch has none."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    number = _DEVICE_TYPE_NUMBERS[kind]
    guards = (ctypes.c_void_p * (number + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    own = guards[number]
    guards[number] = own or guards[0]
    try:
        with FakeTensorMode():
            yield torch.device(kind, 0)
    finally:
        guards[number] = own


def gradients(loss):
    """Autograd's engine needs a real accelerator's streams, so this runs a chain's nodes itself.

    Yields each leaf with its gradient as it arrives, before the engine would convert its dtype.
    """
    pending = [(loss.grad_fn, torch.ones_like(loss))]
    while pending:
        node, grad = pending.pop()
        if hasattr(node, "variable"):
            yield node.variable, grad
            continue
        with torch.no_grad():
            grads = getattr(node, "apply", node)(grad)
        grads = grads if isinstance(grads, tuple) else (grads,)
        pending += [(edge, g) for (edge, _), g in zip(node.next_functions, grads, strict=False) if edge]


def backward(loss, optimizer):
    """Pass the optimizer its gradients, and return the others."""
    hooks, other_grads = internals.components(optimizer).hooks, []
    indices = {id(entry.param): entry.index for entry in optimizer._engine.params}
    with (
        mock.patch.object(hooks, "_notice_backward"),
        mock.patch("fp8_distopt.optim.grads.hooks.accumulator_will_run", return_value=True),
    ):
        for leaf, grad in gradients(loss):
            if id(leaf) in indices:
                fitted = None if grad is None else grad.sum_to_size(leaf.shape).to(leaf.dtype)
                hooks._take_gradient(indices[id(leaf)], (fitted,))
            else:
                other_grads.append(grad)
    return other_grads
