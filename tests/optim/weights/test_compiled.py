"""Compiled code gives eager code's bits, and keeps both overlaps and the direct write of gradients."""

import contextlib
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.utils.checkpoint import checkpoint

import fp8_distopt as fd
from fp8_distopt.fp8.matmul import Fp8Matmul
from fp8_distopt.kernels import traceable
from fp8_distopt.runtime.torch_private import CAN_CALL_BACK_FROM_GRAPHS
from tests.models import batch, mlp, train
from tests.optim.weights.test_overlap import LazyTransport, build
from tests.oracle import assert_same_bits, assert_same_snapshots, snapshot

needs_callbacks = pytest.mark.skipif(not CAN_CALL_BACK_FROM_GRAPHS, reason="needs torch 2.11")


def stack(bias=False, recipe="current"):
    """Its operators give the same bits under every compiler."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(32, 32, bias=bias), nn.ReLU()) for _ in range(3))
    return fd.convert_to_fp8(nn.Sequential(*blocks), recipe)


@contextlib.contextmanager
def recording(events):
    """Note each cast of compiled code, and each matmul into a bucket."""

    def noted(event, function):
        return lambda *args: events.append(event) or function(*args)

    with (
        mock.patch.object(traceable, "select_kernels", noted("cast", traceable.select_kernels)),
        mock.patch.object(Fp8Matmul, "multiply_into", noted("write", Fp8Matmul.multiply_into)),
    ):
        yield


@contextlib.contextmanager
def no_warnings_from_dynamo():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        torch._dynamo.utils.warn_once_cache.clear()
        yield
    assert not [str(each.message) for each in caught if each.category is UserWarning]


@no_warnings_from_dynamo()
def trace_iterations(compiler, by_block):
    torch.compiler.reset()
    results = []
    for is_compiled in (False, True):
        model, transport = stack(by_block, "mxfp8" if by_block else "current"), LazyTransport()
        optimizer, events = build(model, transport=transport), transport.events
        wrap = partial(torch.compile, backend=compiler, fullgraph=True, disable=not is_compiled)
        run = nn.Sequential(*map(wrap, model)) if by_block else wrap(model)
        for step in range(3):
            # Equal blocks share the first one's graph.
            with torch._dynamo.config.patch(error_on_recompile=True), recording(events):
                events.clear()
                loss = run(batch(step).requires_grad_()).sum()
                forward = events.copy()
                events.clear()
                loss.backward()
                backward = events.copy()
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)
    return forward, backward


@needs_callbacks
@pytest.mark.parametrize(
    ("compiler", "by_block"), [("aot_eager", True), pytest.param("inductor", False, marks=pytest.mark.slow)]
)
def test_compiled_layers_wait_for_their_own_gathers_and_start_their_own_reductions(ranks, compiler, by_block):
    for forward, backward in ranks.run(2, trace_iterations, compiler=compiler, by_block=by_block):
        assert sum("gather ends" in part for part in " ".join(forward).split("cast")[1:]) >= 2, forward
        assert backward.count("write") == 3
        assert all("reduce starts" in part for part in " ".join(backward).split("write")[1:]), backward


class Tangled(nn.Module):
    """One weight is used twice on one input, one is also read by the parent, and one is used once."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.twice, self.read, self.once = (nn.Linear(32, 32, bias=False) for _ in range(3))

    def forward(self, x):
        x = F.linear(x, self.read.weight)
        x = self.twice(x) + self.twice(x)
        return checkpoint(lambda x: self.once(self.read(x).relu()), x, use_reentrant=False)


def train_tangled():
    torch.compiler.reset()
    results = []
    for is_compiled in (False, True):
        model, seen = fd.convert_to_fp8(Tangled()), []
        optimizer = build(model, transport=LazyTransport())
        run = torch.compile(model, backend="aot_eager", fullgraph=True, disable=not is_compiled)
        loss = run(batch(8)).sum()
        loss.backward(inputs=[model.read.weight], retain_graph=True)  # which must leave the others alone
        loss.backward(retain_graph=True)
        for step in range(5):
            if step == 1:
                with optimizer.no_sync():
                    run(batch(9)).sum().backward()
            if step == 2:
                seen += torch.autograd.grad(run(batch(9)).sum(), list(model.parameters()))
            if step == 4:
                model.once.weight.register_hook(lambda grad, seen=seen: seen.append(grad) or grad * 2)
            # In one step, the weight that seemed to be used once is used twice.
            sum(run(batch(step + n)).sum() for n in range(1 + (step == 3))).backward()
            seen += [param.grad.clone() for param in model.parameters()]
            optimizer.step()
            optimizer.zero_grad()
        optimizer = build(model, transport=LazyTransport())  # the graph must now reach this one
        train(run, optimizer, 2)
        results.append([seen, snapshot(model, optimizer)])
    torch.testing.assert_close(*results)


def test_shared_weights_checkpoints_accumulation_and_hooks_get_the_eager_gradients(ranks):
    ranks.run(2, train_tangled)


def train_with_sharded_gradients():
    torch.compiler.reset()
    results = []
    for is_compiled in (False, True):
        model = nn.Sequential(*stack(), *stack())  # more buckets than the pool has buffers
        optimizer = build(model, shard_grads=True)
        train(torch.compile(model, backend="aot_eager", disable=not is_compiled), optimizer, 2)
        results.append((snapshot(model, optimizer), optimizer.memory_report()["held"]["gradient_pool"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_compiled_backward_does_not_grow_the_pool_of_gradient_buffers(ranks):
    ranks.run(2, train_with_sharded_gradients)


def train_experts():
    from tests.experts.models import Moe

    torch.compiler.reset()
    results = []
    for is_compiled in (False, True):
        model, transport = fd.convert_to_fp8(Moe(), "delayed"), LazyTransport()
        optimizer = build(model, transport=transport)
        run = torch.compile(model, backend="aot_eager", fullgraph=True, disable=not is_compiled)
        for step in range(3):
            with recording(transport.events):
                transport.events.clear()
                run(batch(step)).square().sum().backward()
            events = transport.events.copy()
            optimizer.step()
            optimizer.zero_grad()
        results.append((snapshot(model, optimizer), model.block.experts.down_proj.delayed_scales))
    torch.testing.assert_close(*results)
    assert "write" in events[events.index("reduce starts") :]


@needs_callbacks
@pytest.mark.slow
def test_experts_train_in_one_graph(ranks):
    pytest.importorskip("transformers.integrations.moe")
    ranks.run(2, train_experts)


@pytest.mark.parametrize("overlap", [True, False])
def test_the_model_is_one_graph_which_calls_the_optimizer_only_for_an_overlap(overlap):
    """Dynamo could also compile a frozen weight's getters. Each call splits Inductor's CUDA graph."""
    torch.compiler.reset()
    model, graphs = stack(recipe="delayed")[:2], []
    model[0].requires_grad_(False)
    optimizer = build(model, overlap_grad_sync=overlap, overlap_param_sync=overlap)
    train(torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph), optimizer, 2)
    (graph,) = graphs
    assert ("write_grad" in graph.print_readable(False)) == (overlap and CAN_CALL_BACK_FROM_GRAPHS)


class Shrinking(nn.Sequential):
    def forward(self, x):
        with torch.no_grad():
            self[0].weight.mul_(0.5)
        self[0].weight.data.clamp_(-0.05, 0.05)
        return self[0](x)


def test_compiled_code_may_write_to_a_weight():
    torch.compiler.reset()
    results = []
    for is_compiled in (False, True):
        model = Shrinking(stack()[0][0])
        optimizer = build(model)
        train(torch.compile(model, backend="aot_eager", disable=not is_compiled), optimizer, 3)
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)


def train_dense(when):
    torch.compiler.reset()
    model, eager = mlp(depth=2), mlp(depth=2)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    if when == "before the optimizer":
        compiled(batch(0))
    optimizers = [build(each, transport=LazyTransport()) for each in (model, eager)]
    for step in range(4):
        runner = model if when == "after eager steps" and step < 2 else compiled
        with torch.compiler.set_stance("fail_on_recompile" if step == 3 else "default"):
            outputs = [each(batch(step)) for each in (runner, eager)]
        assert_same_bits(*outputs)
        for output, optimizer in zip(outputs, optimizers, strict=True):
            output.square().sum().backward()
            optimizer.step()


@pytest.mark.parametrize("when", ["before the optimizer", "after eager steps"])
def test_compiled_code_never_reads_a_stale_weight(ranks, when):
    ranks.run(2, train_dense, when=when)


@needs_callbacks
def test_inductor_can_see_that_the_writes_must_stay_out_of_its_cuda_graphs():
    """A replay would run no Python, and so leave the gradient at zero."""
    pytest.importorskip("transformers.integrations.moe")
    from torch._inductor.utils import is_cudagraph_unsafe_fx_node

    from tests.experts.models import Moe

    torch.compiler.reset()
    model, recorder = fd.convert_to_fp8(Moe()), AotEagerAndRecordGraphs()
    _optimizer = fd.DistributedAdam(model.parameters(), model=model)
    torch.compile(model, backend=recorder, fullgraph=True)(batch(0)).sum().backward()
    unsafe = [str(n.target) for n in recorder.bw_graphs[0].graph.nodes if is_cudagraph_unsafe_fx_node(n)]
    assert unsafe.count("fp8_distopt.write_grad.default") == 1
    assert unsafe.count("fp8_distopt.experts_backward.default") == 2


class AuxiliaryLoss(torch.autograd.Function):
    """As in a mixture of experts, the second input's gradient does not depend on the output's."""

    @staticmethod
    def forward(ctx, y, auxiliary):
        ctx.save_for_backward(auxiliary)
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones_like(*ctx.saved_tensors)


@needs_callbacks
def test_a_write_that_could_be_computed_in_forward_stays_in_backward():
    pytest.importorskip("transformers.integrations.moe")
    from tests.experts.models import Moe

    torch.compiler.reset()
    model, grads = fd.convert_to_fp8(Moe()), []
    optimizer = fd.DistributedAdam(model.parameters(), model=model)

    def loss(x):
        return AuxiliaryLoss.apply(x, model(x.detach())).sum()

    for run in (loss, torch.compile(loss, backend="aot_eager", fullgraph=True)):
        optimizer.zero_grad()
        run(batch(0).requires_grad_()).backward()
        grads.append([param.grad.clone() for param in model.parameters()])
    assert all(grad.any() for grad in grads[0])
    torch.testing.assert_close(*grads, rtol=0, atol=0)
