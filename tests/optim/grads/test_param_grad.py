"""`param.grad` gives what it gives under DDP with AdamW."""

import copy
import io
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

import fp8_distopt as fd
from tests.models import mlp
from tests.optim.grads.twins import assert_close, assert_same_state, compare, twins
from tests.oracle import rank, rank_count

LAYOUTS = [(2, {}), (2, {"shard_grads": True}), (2, {"shard_size": 1})]
LAYOUTS += [pytest.param(4, {"shard_size": 2, "transport": "native"}, marks=pytest.mark.slow)]
LAYOUTS += [pytest.param(3, {"overlap_grad_sync": False, "kernels": "numba"}, marks=pytest.mark.slow)]


def in_slow_tier(layout):
    return pytest.param(*layout, marks=pytest.mark.slow)


def small(seed=0):
    return mlp(depth=1, seed=seed)


def grads_of(params):
    return [p.grad for p in params if p.grad is not None]


def clip_by_each_norm(params):
    orders = (2, 1, math.inf, 3, 0.5, 8, 0)
    return [
        clip_grad_norm_(params, 0.9 * get_total_norm(grads_of(params), order).item(), order, True, foreach)
        for order, foreach in zip(orders, (None, True, False) * 3, strict=False)
    ]


def clip_in_parts(params):
    norms = [clip_grad_norm_(params[:2], 0.01), clip_grad_norm_(params[1:], 0.1, foreach=True)]
    clip_grads_with_norm_(params, 0.01, get_total_norm(grads_of(params[3:])))
    return norms, clip_grad_norm_(params[0], 0.001)


def clip_by_value(params):
    clip_grad_value_(params[:3], 0.01)
    norm = clip_grad_norm_(params, 0.1)
    clip_grad_value_(params[1:], 0.003, foreach=True)
    return norm, get_total_norm(grads_of(params))


def take_norms(params):
    grad = params[0].grad
    grad.norm().zero_()
    kinds = (grad, grad.data, grad.detach(), grad.float(), grad.double(), grad.view(-1), grad.t(), grad[3])
    return [each.norm() for each in kinds], grad.norm(dim=1), grad.norm(1), torch.linalg.norm(grad, "nuc")


def scale(params):
    factor = torch.tensor(0.5)
    for param in params:
        param.grad.mul_(factor)
        factor += 0.25
        param.grad /= 3
    params[0].grad.data.mul_(-2)
    params[1].grad.div_(torch.tensor([4.0]))
    params[2].grad *= 0
    torch._foreach_mul_(grads_of(params[3:5]), [2.0, 3.0])
    torch._foreach_div_(grads_of(params), 1.5)
    return [grad.norm() for grad in grads_of(params)]


def add_and_mask(params):
    torch.manual_seed(1)
    params[0].grad.mul_(0.5)
    for param in params:
        param.grad.add_(torch.randn_like(param.grad), alpha=0.01)
        param.grad += 0.1 * param
        param.grad.mul_(param.detach() > -0.1)
    params[0].grad.sub_(params[0].grad.mean(1, keepdim=True))
    params[0].grad.masked_fill_(params[0].detach().t() > 0.1, 0.02)
    params[1].grad.add_(params[2].grad).addcmul_(params[1].grad, params[3].grad)
    params[2].grad.normal_(std=0.01)
    torch.mul(params[4].grad.data, 3, out=params[4].grad.data)
    return get_total_norm(grads_of(params))


def write_through_views(params):
    grad = params[0].grad
    row, flat = grad[5], grad.view(-1)
    grad[:2] = 0
    grad[:, 3].mul_(4)
    grad.t()[7, 20:] += 0.1
    grad[[9, 30]] = 0.05
    grad[grad > 0.004] = 0.004
    flat.mul_(2)
    flat[-3:].zero_()
    grad.diagonal().fill_(0.01)
    grad.chunk(2)[1].neg_()
    params[1].grad.data = params[1].grad.data * 2
    params[2].grad.data.copy_(params[0][0].detach())
    params[3].grad.zero_()
    return row.clone(), flat.sum(), params[3].grad.norm()


def read_whole(params):
    grad, file = params[0].grad, io.BytesIO()
    torch.save(grad, file)
    copies = [grad.clone(), copy.deepcopy(grad), pickle.loads(pickle.dumps(grad)), grad.abs().max()]
    copies += [
        torch.load(io.BytesIO(file.getvalue())),
        torch.tensor(grad.tolist()),
        torch.tensor(grad.numpy()),
    ]
    assert repr(grad) == f"{grad}" == repr(grad.clone()) and f"{grad[0, 0]:.4f}" == f"{copies[0][0, 0]:.4f}"
    with torch.inference_mode():
        copies += [grad.flatten()[:9].to(torch.float64), grad.norm(), torch.tensor(grad[1, 2].item())]
    flat = torch.cat([each.flatten() for each in grads_of(params)])
    return copies, flat, grad.isfinite().all(), grad.view(torch.int32)[0].sign(), params[0].detach() * grad


def assign(params):
    clip_grad_norm_(params, 0.1)
    params[0].grad = kept = params[0].grad * 2
    params[1].grad = params[1].grad.detach()
    params[2].grad, params[3].grad = params[3].grad, params[2].grad
    norm = clip_grad_norm_(params, 0.05)
    kept.add_(0.01)
    return norm


def average_by_hand(params):
    for param in params if dist.is_initialized() else ():
        dist.all_reduce(param.grad)
        param.grad /= rank_count()


USES = [clip_by_each_norm, clip_in_parts, clip_by_value, take_norms, scale, add_and_mask]
USES += [write_through_views, read_whole, assign, average_by_hand]


def use_between_backward_and_step(**options):
    for use in USES:

        def script(side, step, use=use):
            with side.no_sync():
                side.backward(2 * step)
            side.backward(2 * step + 1)
            result = use(side.params)
            side.optimizer.step()
            logged = get_total_norm(grads_of(side.params)), side.params[0].grad.clone()
            (side.model if step else side.optimizer).zero_grad()
            return result, logged

        script.__name__ = use.__name__
        compare(script, small, **options)


def test_each_use_on_one_rank():
    use_between_backward_and_step()


@pytest.mark.filterwarnings("ignore:The pool")
@pytest.mark.parametrize(("size", "options"), [LAYOUTS[0], *map(in_slow_tier, LAYOUTS[1:3]), *LAYOUTS[3:]])
def test_each_use_on_several_ranks(ranks, size, options):
    ranks.run(size, use_between_backward_and_step, **options)


def backward_after_each_use(side, step):
    results = []
    for micro, use in enumerate((take_norms, clip_in_parts, clip_by_value, scale, assign)):
        side.backward(10 * step + micro)
        results.append(use(side.params))
    side.backward(10 * step + 9)
    side.optimizer.step()
    side.optimizer.zero_grad()
    return results


def edit_after_the_step(side, step):
    """The gradients are never cleared, but scaled to zero, overwritten or decayed."""
    side.backward(step)
    clip_grad_norm_(side.params, 0.1)
    side.optimizer.step()
    norm = clip_grad_norm_(side.params, math.inf)
    side.params[0].grad.zero_()
    side.params[1].grad.fill_(0.01)
    side.optimizer.step()
    side.params[2].grad.zero_()
    zero = side.params[2].grad.norm()
    for param in side.params:
        param.grad.mul_(0.5 * step)
    return norm, zero


def write_into_zeroed_gradients(side, step):
    if not step:
        side.backward(step)
        clip_grad_norm_(side.params, 0.1)
        side.optimizer.step()
    side.optimizer.zero_grad(set_to_none=False)
    norm = get_total_norm(grads_of(side.params))
    side.params[0].grad.copy_(side.params[0].detach()).mul_(0.1)
    side.optimizer.step()
    return norm


def skip_a_batch(side, step):
    side.backward(step)
    norm = clip_grad_norm_(side.params, 0.1 if step != 1 else math.nan)
    if step != 1:
        side.optimizer.step()
    side.model.zero_grad()
    return norm


def clip_locally_under_no_sync(side, step):
    with side.no_sync():
        side.backward(2 * step)
        norm = clip_grad_norm_(side.params, 0.05 * (1 + rank()))
    side.backward(2 * step + 1)
    side.optimizer.step()
    side.optimizer.zero_grad()
    return norm


def other_orders(**options):
    scripts = [backward_after_each_use, edit_after_the_step, write_into_zeroed_gradients, skip_a_batch]
    for script in scripts + [clip_locally_under_no_sync] * (not options.get("shard_grads")):
        compare(script, small, steps=3, **options)


def test_other_orders_of_backward_use_and_step_on_one_rank():
    other_orders()


@pytest.mark.parametrize(("size", "options"), LAYOUTS)
def test_other_orders_of_backward_use_and_step(ranks, size, options):
    ranks.run(size, other_orders, **options)


class Branches(nn.Module):
    """Each rank uses a branch of its own, and none uses the last."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Linear(32, 9) for _ in range(rank_count() + 1))

    def forward(self, x):
        return self.branches[rank()](x)


def with_unused_parameters(**options):
    def script(side, step):
        side.backward(step)
        norm = clip_grad_norm_(side.params, 0.1)
        for param in side.params:
            if param.grad is not None:
                param.grad.add_(0.01)
                param.grad[0] += 0.1
                param.grad = param.grad * 2 if step else param.grad
        norm = norm, clip_grad_norm_(side.params, 0.1)
        side.optimizer.step()
        side.optimizer.zero_grad()
        return norm

    ours, _ = compare(script, Branches, {"find_unused_parameters": True}, **options)
    assert ours.optimizer.full_state(ours.params[-1])["step"] == 0
    with ours.no_sync():
        ours.backward(0)
    norm = clip_grad_norm_(ours.params, math.inf)
    assert (ours.params[-1].grad is None) == (rank_count() == 1)
    ours.optimizer.step()
    assert_close(norm, ours.optimizer.grad_norm)


@pytest.mark.parametrize(("size", "options"), [(1, {}), *LAYOUTS[:3]])
def test_parameters_that_some_or_all_ranks_did_not_use(ranks, size, options):
    ranks.run(size, with_unused_parameters, **options)


def clip_across_optimizers():
    """The first layer has an optimizer of its own, and the last has none and is averaged by hand."""
    ours, theirs = twins(small)
    settings = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
    optimizers = [fd.DistributedAdam(part, **settings) for part in (ours.params[:2], ours.params[2:4])]
    optimizers.append(torch.optim.AdamW(ours.params[4:], **settings))
    for step in range(2):
        ours.backward(step), theirs.backward(step)
        average_by_hand(ours.params[4:])
        assert_close(*(clip_grad_norm_(side.params, 0.1, foreach=bool(step)) for side in (ours, theirs)))
        for optimizer in (*optimizers, theirs.optimizer):
            optimizer.step()
            optimizer.zero_grad()
    assert_close([p.detach() for p in ours.model.parameters()], [p.detach() for p in theirs.params])


def test_one_clip_spans_several_optimizers(ranks):
    ranks.run(2, clip_across_optimizers)


def unscale_then_clip(**options):
    """Steps 1 and 3 overflow on one rank. Clipping by value would hide that, had it not been noticed."""
    sides = twins(small, **options)
    scalers = [torch.amp.GradScaler("cpu", init_scale=1024) for _ in sides]
    for step in range(5):
        norms = []
        for side, scaler in zip(sides, scalers, strict=True):
            overflow = side.params[1][0] * (math.inf if step in (1, 3) and not rank() else 0)
            scaler.scale(side.loss(step) + overflow).backward()
            scaler.unscale_(side.optimizer)
            if step >= 2:
                clip_grad_value_(side.params, 0.01)
            norms.append(clip_grad_norm_(side.params, 0.05))
            scaler.step(side.optimizer)
            scaler.update()
            side.optimizer.zero_grad()
        assert_close(*norms)
    assert scalers[0].get_scale() == scalers[1].get_scale() == 256
    assert_same_state(*sides)


@pytest.mark.parametrize(("size", "options"), [(1, {}), *LAYOUTS[:2]])
def test_a_grad_scaler_unscales_before_the_clip(ranks, size, options):
    ranks.run(size, unscale_then_clip, **options)


def test_a_post_accumulate_hook_works_on_one_rank():
    def script(side, step):
        handles = [p.register_post_accumulate_grad_hook(clamp) for p in side.params]
        for micro in range(2):
            side.backward(2 * step + micro)
            clip_grad_norm_(side.params, 0.1)
        side.optimizer.step()
        side.optimizer.zero_grad()
        for handle in handles:
            handle.remove()

    def clamp(param):
        param.grad.clamp_(-param.grad.norm() / 50, 0.01)

    compare(script, small)
