"""Stock `torch.amp.GradScaler`."""

import math

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from tests.models import TINY_BUCKETS, build, loss_of, mlp
from tests.oracle import Oracle, assert_same_snapshots, rank, snapshot


def follow_ddp(unscale_first, **options):
    """Steps 1 and 2 overflow on one rank, and the scale grows after every third good step."""
    reference, model = nn.parallel.DistributedDataParallel(mlp()), mlp()
    adamw = torch.optim.AdamW(reference.parameters(), lr=0.01)
    options |= {"model": model, "bucket_cap_mb": TINY_BUCKETS, "kernels": "torch"}
    optimizer = fd.DistributedAdam(model.parameters(), lr=0.01, max_grad_norm=0.1, **options)
    theirs, ours = (torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=3) for _ in range(2))
    for step in range(8):
        factor = math.inf if step in (1, 2) and rank() == step - 1 else 1.0
        for micro in range(2):
            theirs.scale(loss_of(reference, 2 * step + micro) * factor).backward()
            ours.scale(loss_of(model, 2 * step + micro) * factor).backward()
        theirs.unscale_(adamw)
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        if unscale_first:
            ours.unscale_(optimizer)
        for scaler, each in ((theirs, adamw), (ours, optimizer)):
            scaler.step(each)
            scaler.update()
            each.zero_grad()
        assert ours.get_scale() == theirs.get_scale()
        if step not in (1, 2):
            assert norm > 0.1 and math.isclose(optimizer.grad_norm, norm, rel_tol=1e-4)
    assert optimizer.skipped_steps == 2 and ours.get_scale() == 512
    for param, expected in zip(model.parameters(), reference.parameters(), strict=True):
        for key, value in (adamw.state[expected] | {"master": expected.detach()}).items():
            actual = optimizer.full_state(param)[key].float()
            torch.testing.assert_close(actual, value, rtol=0, atol=1e-4 * value.abs().max())


@pytest.mark.parametrize("shard_grads", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_it_follows_ddp_with_adamw_through_overflows(ranks, unscale_first, shard_grads):
    ranks.run(2, follow_ddp, unscale_first=unscale_first, shard_grads=shard_grads)


def scale_or_not(precision):
    results = []
    for enabled in (False, True):
        model, optimizer = build(precision=precision, max_grad_norm=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=enabled)
        for step in range(3):
            scaler.scale(loss_of(model, step)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        results.append(snapshot(model, optimizer) | {"norm": optimizer.grad_norm})
    assert_same_snapshots(*results)


@pytest.mark.parametrize("precision", ["full", "compact"])
def test_a_power_of_two_scale_changes_no_bit_of_an_fp8_run(ranks, precision):
    ranks.run(2, scale_or_not, precision=precision)


def train_in_fp16():
    """The gradients underflow without a scale, and overflow at the first ones."""
    model = mlp().half()
    oracle = Oracle(model, lr=0.01, eps=1e-12)
    optimizer = fd.DistributedAdam(model.parameters(), lr=0.01, eps=1e-12, model=model, kernels="torch")
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**50, backoff_factor=2**-10)
    assert not torch.autograd.grad(loss_of(model, 0) * 2**-26, model[0].weight)[0].any()
    for step in range(4):
        oracle.observe(scaler.scale(loss_of(model, step) * 2**-26)).backward()
        oracle.local = {name: grad / scaler.get_scale() for name, grad in oracle.local.items() if step}
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        oracle.step()
    assert optimizer.skipped_steps == 1 and optimizer.full_state(model[0].weight)["exp_avg"].all()
    oracle.check(optimizer)


def test_fp16_weights_train_on_gradients_that_would_underflow(ranks):
    ranks.run(2, train_in_fp16)


def test_an_assigned_gradient_is_unscaled_once():
    model = nn.ParameterList([torch.zeros(3), torch.zeros(3)])
    optimizer = fd.DistributedAdam(model.parameters(), kernels="torch")
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(model[0].sum()).backward()
    model[1].grad = torch.full((3,), 8.0)
    scaler.step(optimizer)
    for param in model:
        torch.testing.assert_close(optimizer.full_state(param)["exp_avg"], torch.full((3,), 0.1))


def test_what_a_scaler_cannot_do_is_named():
    model, optimizer = build()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, 0)).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(fd.UsageError, match="after the last backward"):
        scaler.scale(loss_of(model, 1)).backward()
    with pytest.warns(UserWarning, match=r"not followed by scaler.step\(\)"):
        optimizer.zero_grad()
