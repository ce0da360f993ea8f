"""`param.grad` in every format, and with the limits of other devices."""

import math

import pytest
from torch.nn.utils import clip_grad_norm_

import fp8_distopt as fd
from tests.devices.mps_rules import OnlyWhatMpsHas
from tests.models import Zoo, batch, build, loss_of
from tests.optim.grads import test_param_grad as uses
from tests.optim.grads.test_param_grad import small, take_norms
from tests.optim.grads.twins import assert_close, compare
from tests.oracle import Oracle, assert_same_snapshots, snapshot


def clip_every_kind_of_parameter(precision, tolerance):
    model = Zoo()
    oracle = Oracle(model, max_grad_norm=0.05, lr=0.01)
    fd.convert_to_fp8(model)
    options = {"model": model, "precision": precision, "kernels": "torch", "bucket_cap_mb": 0.01}
    optimizer = fd.DistributedAdam(model.parameters(), lr=0.01, **options)
    oracle.observe(loss_of(model, 0)).backward()
    oracle.step()
    norm = clip_grad_norm_(model.parameters(), 0.05)
    assert norm > 0.05 and math.isclose(norm, oracle.norm, rel_tol=tolerance)
    for name, master in oracle.masters.items():
        param = model.get_parameter(name)
        assert param.grad.dtype == param.grad.norm().dtype == param.grad.clone().dtype == param.dtype
        assert param.grad.stride() == param.stride()
        param.grad.data.add_(param.data, alpha=1e-3)
        param.grad.reshape(-1)[:1].mul_(1)
        master.grad += 1e-3 * param.detach().float()
        assert_close(param.grad.to(master.dtype), master.grad, tolerance, name)
    optimizer.step()
    for name, master in oracle.masters.items():
        moment = optimizer.full_state(model.get_parameter(name))["exp_avg"]
        assert_close(moment, 0.1 * master.grad, tolerance, name)


@pytest.mark.parametrize(("precision", "tolerance"), [("full", 2e-3), ("balanced", 2e-2), ("compact", 0.15)])
def test_every_kind_of_parameter_and_preset(ranks, precision, tolerance):
    ranks.run(2, clip_every_kind_of_parameter, precision=precision, tolerance=tolerance)


def train_with_and_without_reads():
    results = []
    for reads in (False, True):
        model, optimizer = build(small, precision="compact", max_grad_norm=0.1)
        for step in range(2):
            loss_of(model, step).backward()
            if reads:
                take_norms(list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)


def test_reading_changes_no_bit(ranks):
    ranks.run(2, train_with_and_without_reads)


def add_noise_that_differs_by_rank():
    model, optimizer = build(small, shard_size=1)
    loss_of(model, 0).backward()
    model[0].weight.grad.add_(batch(0, rows=32))
    optimizer.step()
    optimizer.check_replicas()
    return optimizer.full_state(model[0].weight)["exp_avg"].std().item()


def test_replicas_stay_equal_under_noise_that_differs_by_rank(ranks):
    assert ranks.run(2, add_noise_that_differs_by_rank) == pytest.approx([0.1, 0.1], rel=0.1)


def clip_and_edit(side, step):
    side.backward(step)
    results = [use(side.params) for use in (uses.clip_in_parts, uses.clip_by_value, uses.write_through_views)]
    results.append(clip_grad_norm_(side.params, 0.01, math.inf))
    side.optimizer.step()
    side.optimizer.zero_grad()
    return results


def test_only_operators_of_mps_are_needed():
    with OnlyWhatMpsHas():
        compare(clip_and_edit, small, steps=1)


def clip_and_edit_over_nccl():
    compare(clip_and_edit, lambda: small().cuda(), kernels="auto", transport="native")


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
def test_it_follows_ddp_over_nccl(ranks, size):
    ranks.run(size, clip_and_edit_over_nccl, backend="nccl")
