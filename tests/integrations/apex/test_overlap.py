"""`overlap_param_sync=True` without `model=`, as NeMo and programs for Apex pass it."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_distopt as fd
from fp8_distopt import comm
from fp8_distopt.integrations.apex import DistributedFusedAdam
from fp8_distopt.integrations.nemo import MegatronDistributedFusedAdam
from tests.models import batch, mlp
from tests.optim.weights.test_kept_references import Keeper, around
from tests.optim.weights.test_overlap import LazyTransport
from tests.oracle import assert_same_bits, assert_same_snapshots, snapshot
from tests.tiers import slow

KINDS = pytest.mark.parametrize("kind", [DistributedFusedAdam, MegatronDistributedFusedAdam])


def build(kind, model, overlap=True, **options):
    """Return an optimizer whose gathers arrive only when they are waited for, and the list of its events."""
    transport, connect = LazyTransport(), comm.connect
    options = {"bucket_cap_mb": 0.004, "kernels": "torch", "contiguous_grad_buffer": True} | options
    with mock.patch.object(comm, "connect", lambda group, device, _: connect(group, device, transport)):
        return kind(model.parameters(), lr=0.01, overlap_param_sync=overlap, **options), transport.events


def iterate(run, optimizer, step):
    optimizer.zero_grad()
    run(batch(step)).square().mean().backward()
    optimizer.clip_grad_norm(0.5)
    optimizer.step()


def compare_with_blocking_gathers(kind):
    for make in (mlp, lambda: fd.convert_to_fp8(mlp()), lambda: around(lambda: Keeper("closure"))):
        results = []
        for overlap in (False, True):
            model = make()
            optimizer, events = build(kind, model, overlap)
            model[0].register_forward_hook(lambda *_, events=events: events.append("first layer"))
            for step in range(4):
                events.clear()
                iterate(model, optimizer, step)
                during = events[events.index("first layer") : events.index("reduce starts")]
                assert ("gather ends" in during) == (overlap and step > 1)  # step 1 is the trial
            results.append(snapshot(model, optimizer))
        assert_same_snapshots(*results)


@KINDS
def test_forward_starts_inside_the_gather_and_no_bit_changes(ranks, kind):
    ranks.run(2, compare_with_blocking_gathers, kind=kind)


def read_every_way(kind):
    class InPython(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return weight + 0

    readers = [
        lambda weight: weight.data,
        lambda weight: weight * 1,
        lambda weight: weight[:],
        lambda weight: torch.stack([weight])[0],
        lambda weight: torch._foreach_mul([weight], 1.0)[0],
        lambda weight: F.embedding(torch.arange(32), weight=weight),
        lambda weight: torch.empty(32, 32).copy_(weight),
        lambda weight: torch.tensor(weight.tolist()),
        lambda weight: pickle.loads(pickle.dumps(weight)),
        lambda _: model.state_dict()["2.weight"],
        lambda _: copy.deepcopy(model)[2].weight,
        InPython.apply,
    ]
    model = mlp()
    weight, (optimizer, events) = model[2].weight, build(kind, model)
    iterate(model, optimizer, 0)
    for step, read in enumerate(readers):
        iterate(model, optimizer, step)
        assert events.count("gather ends") < events.count("gather starts")
        early = read(weight).detach().clone()
        optimizer.param_sync()
        assert_same_bits(early, weight.detach())
        assert {type(param) for param in model.parameters()} == {nn.Parameter}

    # The lazy transport needs all ranks to wait alike. Only NeMo's class makes them agree on aliases.
    alias = weight.data if dist.get_rank() == 0 or kind is DistributedFusedAdam else None
    iterate(model, optimizer, 0)
    dist.barrier()
    early = None if alias is None else alias.clone()
    optimizer.param_sync()
    assert early is None or torch.equal(early, weight)


@KINDS
def test_every_way_to_read_a_parameter_waits_for_it(ranks, kind):
    ranks.run(2, read_every_way, kind=kind)


def multiply(x, weight):
    return x @ weight


class Scripted(nn.Module):
    """Hands its weight to TorchScript, from call number `first` on. Python never sees that read."""

    def __init__(self, first=0, recomputes=False):
        super().__init__()
        self.weight, self.scripted = nn.Parameter(torch.randn(32, 32) / 6), torch.jit.script(multiply)
        self.calls, self.first, self.recomputes = 0, first, recomputes

    def forward(self, x):
        self.calls += 1
        function = self.scripted if self.calls > self.first else multiply
        if self.recomputes:
            return checkpoint(lambda x: function(x, self.weight), x, use_reentrant=True)
        return function(x, self.weight)


def train_with_torchscript(kind):
    for make in (Scripted, lambda: Scripted(recomputes=True), lambda: torch.jit.script(nn.Linear(32, 32))):
        results = []
        for overlap in (False, True):
            model = around(make)
            optimizer, events = build(kind, model, overlap)
            for step in range(4):
                iterate(model, optimizer, step)
                if step == 0:  # as for a save, which must only put the trial off
                    optimizer.param_sync()
            assert (events.count("gather ends") < events.count("gather starts")) == overlap
            results.append(snapshot(model, optimizer))
        assert_same_snapshots(*results)

    model = around(lambda: Scripted(first=2))
    optimizer, _ = build(kind, model)
    for step in range(2):
        iterate(model, optimizer, step)
    with pytest.raises(fd.UsageError, match="by compiled code, while its new values were still arriving"):
        iterate(model, optimizer, 2)


@KINDS
def test_torchscript_never_trains_on_a_stale_weight(ranks, kind):
    ranks.run(2, train_with_torchscript, kind=kind)


def use_a_layer_in_the_second_micro_batch():
    results = []
    for overlap in (False, True):
        model = mlp()
        optimizer, _ = build(DistributedFusedAdam, model, overlap)
        for step in range(4):
            optimizer.zero_grad()
            for layers in (model[:1], model):
                layers(batch(step)).square().mean().backward()
            optimizer.step()
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)


def test_a_layer_that_the_first_micro_batch_skips_is_no_error(ranks):
    ranks.run(2, use_a_layer_in_the_second_micro_batch)


def drop_it_after_a_step():
    model = mlp()
    optimizer = DistributedFusedAdam(model.parameters(), overlap_param_sync=True, kernels="torch")
    for step in range(2):
        iterate(model, optimizer, step)
    assert type(model[0].weight) is not nn.Parameter and isinstance(model[0].weight, nn.Parameter)
    del optimizer
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    return [param.tolist() for param in model.parameters()]


def test_dropping_the_optimizer_leaves_plain_and_current_parameters(ranks):
    first, second = ranks.run(2, drop_it_after_a_step)
    assert first == second


def compile_the_model(eager_steps, fp8):
    results, layer = [], lambda: nn.Linear(32, 32, bias=False)
    for overlap in (False, True):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = fd.convert_to_fp8(nn.Sequential(*(layer() for _ in range(2)))) if fp8 else mlp(depth=1)
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        optimizer, _ = build(DistributedFusedAdam, model, overlap)
        for step in range(5):
            with torch.compiler.set_stance("fail_on_recompile") if step == 4 else contextlib.nullcontext():
                iterate(model if step < eager_steps else compiled, optimizer, step)
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)


@pytest.mark.parametrize(("eager_steps", "fp8"), [(0, False), *slow((2, False), (0, True), (2, True))])
def test_compiled_code_never_reads_a_stale_weight(ranks, eager_steps, fp8):
    ranks.run(2, compile_the_model, eager_steps=eager_steps, fp8=fp8)
