"""Running a function on XLA's replicas, and what the tests share."""

import copy
import queue
import threading

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
from torch import nn
from torch.utils._pytree import tree_map_only

import fp8_distopt as fd

TIMEOUT_SECONDS = 400


class Small(nn.Module):
    """A bucket of each kind. Every one more costs seconds of compilation."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.gain = nn.Parameter(torch.randn(7, 47).bfloat16())
        self.register_buffer("count", torch.randint(2**60, 2**62, (3,)))
        self.fp8 = nn.Linear(32, 48)
        self.narrow = nn.Linear(48, 16, bias=False)  # MXFP8's blocks cross its chunks

    def forward(self, x):
        return self.narrow(self.fp8(x).tanh()) + self.gain[0, :16].float()


def on_replicas(count, function):
    """Calls `function(rank, device)` on threads that are set up as `torch_xla.launch` sets up its own."""
    outcomes = queue.SimpleQueue()

    def run(rank):
        try:
            result = function(rank, torch_xla.device(rank))
            torch_xla.sync(wait=True)
            outcomes.put((rank, on_host(result), None))
        except BaseException as error:
            outcomes.put((rank, None, error))

    xm.set_replication(torch_xla.device(0), xm.get_xla_supported_devices() if count > 1 else [])
    for rank in range(count):
        threading.Thread(target=run, args=(rank,), daemon=True).start()
    results = {}
    while len(results) < count:
        try:
            rank, results[rank], error = outcomes.get(timeout=TIMEOUT_SECONDS)
        except queue.Empty:
            pytest.exit("a replica hangs, and holds its device", 1)
        if error is not None:
            raise error
    return [results[rank] for rank in range(count)]


def on_host(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def build(template, device, recipe="current", **options):
    """From a model that was made beforehand, because threads share torch's random generator."""
    model = copy.deepcopy(template).to(device)
    if recipe is not None:
        fd.convert_to_fp8(model, recipe)
    defaults = {"lr": 1e-2, "model": model, "max_grad_norm": 1.0}
    return model, fd.DistributedAdam(model.parameters(), **defaults | options)


def gradients(model, step, rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    trained = [param for param in model.parameters() if param.requires_grad]
    return trained, [torch.randn(p.shape, generator=generator).to(p.dtype).to(p.device) for p in trained]


def feed(model, optimizer, steps, rank, backwards=1):
    """Gradients that are the same bits on every device."""
    for step in steps:
        for backward in range(backwards):
            torch.autograd.backward(*gradients(model, step + 100 * backward, rank))
        optimizer.step()
        optimizer.zero_grad()


def assert_close_snapshots(actual, expected):
    """XLA fuses multiply-adds, so last bits differ, and now and then one decides a rounding."""
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        size = values.double().abs().max()
        assert ((actual[name].double() - values.double()).abs() > 1e-5 * size).float().mean() < 0.01, name


def fallbacks():
    """Operators that torch_xla ran on the host, and reads of single values."""
    return {
        name: metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("aten::")
    }


def compilations():
    return (metrics.metric_data("CompileTime") or [0])[0]


def transfers_to_host():
    return (metrics.metric_data("TransferFromDeviceTime") or [0])[0]
