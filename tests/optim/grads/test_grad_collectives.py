"""What a use of `param.grad` costs, and the errors for uses that cannot give DDP's result."""

import math
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import fp8_distopt as fd
from tests.internals import buckets, components
from tests.models import batch, build, loss_of, mlp, train
from tests.optim.grads.twins import assert_close, twins
from tests.oracle import assert_same_snapshots, rank, snapshot
from tests.replay import Recording, capture, tensors_in


def count_work(use):
    """Returns the sizes of the step's all-reduces, and how often each operator touched a gradient."""
    model, optimizer = build(recipe=None, transport="native")
    train(model, optimizer, 1)
    loss_of(model, 1).backward()
    components(optimizer).grad_sync.wait()
    storages = {bucket.grads.untyped_storage().data_ptr() for bucket in buckets(optimizer)}
    capturing = mock.patch("fp8_distopt.runtime.devices.is_capturing", lambda device: True)
    spy = mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)
    optimizer.wait_for_params()
    with capturing, spy as all_reduce, Recording() as work:
        use(list(model.parameters()))
        optimizer.step()
    passes = Counter(
        str(op)
        for op, args, *_ in work.calls
        if any(tensor.untyped_storage().data_ptr() in storages for tensor in tensors_in(args))
    )
    return [call.args[0].numel() for call in all_reduce.call_args_list], passes, len(work.calls)


def clip_at_no_extra_cost():
    count = len(list(mlp().parameters()))
    sizes, passes, launches = count_work(lambda params: None)
    assert sizes == [1 + count] and passes
    for foreach in (None, True):
        clipped = count_work(lambda params, foreach=foreach: clip_grad_norm_(params, 0.1, foreach=foreach))
        assert clipped[:2] == ([1 + 2 * count], passes), (clipped, passes)
        assert clipped[2] < launches + 30, (clipped, launches)
    assert count_work(lambda params: clip_grad_value_(params, 0.1))[0] == sizes


def test_stock_clipping_takes_the_steps_one_all_reduce_and_no_pass_of_its_own(ranks):
    ranks.run(2, clip_at_no_extra_cost)


def differ_by_rank():
    model, optimizer = build()
    first, second = model[0].weight, model[0].bias
    for use, message in [
        (lambda: rank() or first.grad.norm(), "param.grad, while others called step"),
        (lambda: rank() or first.grad.mul_(2), "param.grad, while others called step"),
        (lambda: (first.grad.norm(), rank() or first.grad.clone()), "param.grad, while others called step"),
        (lambda: (first.grad.norm(), rank() or first.grad.clamp_(0, 1)), "edited .grad differently"),
        (lambda: first.grad.mul_(torch.tensor(math.nan if rank() else 1)), "different factors"),
    ]:
        loss_of(model, 0).backward()
        with pytest.raises(fd.RankMismatchError, match=message):
            use()
            optimizer.step()
        optimizer.zero_grad()

    loss_of(model, 0).backward()
    for read in (lambda: (first, second)[rank()].grad.clone(), lambda: first.grad.norm(1 + rank())):
        with pytest.raises(fd.RankMismatchError, match="different reads"):
            read()
    optimizer.step()
    results = [snapshot(model, optimizer)]
    with pytest.raises(fd.RankMismatchError, match="no backward since the last step"):
        rank() or print(first.grad)
        train(model, optimizer, 1)
    model, optimizer = build()
    train(model, optimizer, 1)
    assert_same_snapshots(snapshot(model, optimizer), *results)

    loss_of(model, 0).backward()
    with mock.patch("fp8_distopt.optim.grads.collective_calls.READ_TIMEOUT_SECONDS", 0.05):
        if not rank():
            with pytest.raises(fd.RankMismatchError, match=r"had not, and 0.05 s have passed"):
                model[0].weight.grad.norm()
        dist.barrier()
    if rank():
        with pytest.raises(fd.RankMismatchError, match="an operation on param"):
            optimizer.step()


def test_uses_that_differ_by_rank_are_errors_and_not_hangs(ranks):
    ranks.run(2, differ_by_rank)


def read_while_the_others_wait(reader, collective):
    with mock.patch("fp8_distopt.comm.watchdog.TICK_SECONDS", 0.05):
        model, optimizer = build(recipe=None)
        loss_of(model, 0).backward()
        if rank() != reader:
            time.sleep(0.5)  # a slow rank, which was last seen in a long barrier, is no deadlock
        dist.barrier()
        time.sleep(0.5 * (rank() == reader))
        model[0].weight.grad.norm()
        optimizer.step()
        loss_of(model, 1).backward()
        if rank() == reader:  # this read has worked before, so it has no time limit
            with pytest.raises(fd.RankMismatchError, match=rf"rank {1 - reader} waits in dist.{collective}"):
                model[0].weight.grad.norm()
        dist.barrier() if collective == "barrier" else dist.all_reduce(torch.ones(1))
    if rank() != reader:
        with pytest.raises(fd.RankMismatchError, match="an operation on param"):
            optimizer.step()


@pytest.mark.parametrize(("reader", "collective"), [(0, "barrier"), (1, "all_reduce")])
def test_a_lone_read_finds_the_collective_that_the_others_wait_in(ranks, reader, collective):
    ranks.run(2, read_while_the_others_wait, reader=reader, collective=collective)


def use_during_backward():
    model, _optimizer = build()
    model[0].weight.register_post_accumulate_grad_hook(lambda param: param.grad.clamp_(-1, 1))
    with pytest.raises(fd.UsageError, match=r"'0.weight'.*during backward.*register_hook"):
        loss_of(model, 0).backward()
    _optimizer.zero_grad()
    _optimizer.step()


def test_a_post_accumulate_hook_is_refused_by_name_on_several_ranks(ranks):
    ranks.run(2, use_during_backward)


@pytest.mark.parametrize("keep", [lambda grad: grad, torch.Tensor.detach, torch.Tensor.flatten])
def test_a_kept_gradient_never_shows_a_later_one(keep):
    model, optimizer = build()
    loss_of(model, 0).backward()
    kept = keep(model[0].weight.grad)
    optimizer.step()
    model.zero_grad()
    loss_of(model, 1).backward()
    kept.zero_()
    with pytest.raises(fd.UsageError, match=r"earlier gradient of '0.weight'.*clone"):
        kept.norm()
    assert "earlier gradient" in repr(kept) and model[0].weight.grad.any()


def clip_an_unfrozen_layer():
    def frozen_at_first():
        model = mlp(depth=1)
        model.idle = nn.Parameter(torch.ones(3))
        return model

    ours, theirs = twins(frozen_at_first, {"find_unused_parameters": True})
    for param in ours.params[:3]:
        param.requires_grad_(False)
    ours.optimizer = fd.DistributedAdam(ours.params, lr=0.01, eps=1e-3, weight_decay=0.1, kernels="torch")
    ours.model.requires_grad_(True)
    for step in range(2):
        norms = [[], []]
        for side, seen in zip((ours, theirs), norms, strict=True):
            for micro in range(2):
                side.backward(2 * step + micro)
                seen.append(clip_grad_norm_(side.params, 0.1, foreach=bool(micro)))
            side.optimizer.step()
            side.optimizer.zero_grad()
        assert_close(*norms)
    assert_close(*([param.detach() for param in side.params] for side in (ours, theirs)))


def test_a_layer_unfrozen_since_the_last_step_is_clipped_with_the_rest(ranks):
    ranks.run(2, clip_an_unfrozen_layer)


def clip_and_replay(scope, device="cpu", capture=capture, **options):
    results = []
    for replayed in (True, False):
        model, optimizer = build(lambda seed: mlp(depth=1).to(device), **options)
        params, x, norm = list(model.parameters()), batch(0).to(device), torch.zeros((), device=device)

        def backward(model=model, x=x):
            model(x).square().sum().backward()

        def clip(params=params, norm=norm):
            norm.copy_(clip_grad_norm_(params, 0.5))
            clip_grad_norm_(params[:2], 0.1)

        parts, seen = [backward, clip, optimizer.step], []
        eager, graph = (parts[:scope], parts[scope:])
        for step in range(5):
            x.copy_(batch(step))
            captures = replayed and step == 1
            for part in eager[: 1 if step == 1 else None]:
                part()
            if captures:
                optimizer.wait_for_params()
                graph = [capture(lambda graph=graph: [part() for part in graph], torch.device(device))[0]]
            for part in graph:
                part()
            seen += [norm.clone(), params[0].grad.norm()][: 2 - scope]
            optimizer.zero_grad() if scope else None
        results.append([*seen, *(optimizer.full_state(param)["exp_avg"] for param in params)])
    assert_close(*results, tolerance=0 if scope == 0 else 1e-5)


@pytest.mark.parametrize("scope", [0, 1, 2], ids=["iteration", "clip and step", "step"])
def test_stock_clipping_is_captured_or_reaches_a_captured_step(ranks, scope):
    ranks.run(2, clip_and_replay, scope=scope, transport="native", recipe=None)


@pytest.mark.gpu
def test_stock_clipping_is_captured_in_a_cuda_graph():
    from fp8_distopt.runtime import devices

    with torch.cuda.stream(torch.cuda.Stream()):
        clip_and_replay(0, "cuda", devices.capture, kernels="auto")


def test_a_factor_from_outside_a_capture_is_refused():
    model, optimizer = build()
    loss_of(model, 0).backward()
    clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(fd.UsageError, match="Capture the clipping"):
        capture(optimizer.step)


@pytest.mark.parametrize("recipe", [None, pytest.param("current", marks=pytest.mark.slow)])
def test_compiled_autograd_is_refused_by_name(recipe):
    model, optimizer = build(lambda seed: nn.Linear(32, 16, bias=False), recipe)
    loss = loss_of(model, 0)
    compiled = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
    with pytest.raises(fd.UsageError, match="compiled autograd"), compiled:
        loss.backward()
    assert model.weight.grad is None
    train(model, optimizer, 1)
