"""Low-precision gradients and state stay near AdamW, and lose no small update."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from tests.models import TINY_BUCKETS, Zoo, interpreted, loss_of, mlp, train
from tests.optim.weights.test_overlap import LazyTransport
from tests.oracle import Oracle, assert_is_cast_of, assert_same_snapshots, rank, rank_count, snapshot
from tests.tiers import slow

PRESETS = ["balanced", "compact"]


def assert_same_on_all_ranks(tensors):
    if rank_count() > 1:
        everyone = [None] * rank_count()
        dist.all_gather_object(everyone, {name: tensor.cpu() for name, tensor in tensors.items()})
        assert_same_snapshots(tensors, everyone[0])


def stay_near_adamw(precision, recipe="current", device="cpu", **options):
    """Three backwards a step. Losing or doubling one is an error of a third or more."""
    settings = {"lr": 1e-2, "weight_decay": 0.1, "max_grad_norm": 0.5}
    oracle = Oracle(Zoo(seed=0).to(device), **settings)
    start = {name: master.clone() for name, master in oracle.masters.items()}
    oracle.model = model = fd.convert_to_fp8(Zoo(seed=rank()).to(device), recipe)
    options = {"bucket_cap_mb": TINY_BUCKETS, "precision": precision} | options
    optimizer = fd.DistributedAdam(model.parameters(), model=model, **settings, **options)
    for step in range(3):
        with optimizer.no_sync():
            oracle.observe(loss_of(model, 3 * step)).backward()
        for micro in (1, 2):
            oracle.observe(loss_of(model, 3 * step + micro)).backward()
        optimizer.step()
        oracle.step()

    tolerance = 0.08 if precision == "compact" else 0.02
    assert math.isclose(optimizer.grad_norm, oracle.norm, rel_tol=tolerance / 2)
    for name, master in oracle.masters.items():
        param = model.get_parameter(name)
        state = optimizer.full_state(param)
        assert_is_cast_of(param, state["master"])
        expected = {"master": master - start[name], **oracle.optimizer.state[master]}
        for key, actual in (state | {"master": state["master"] - start[name]}).items():
            if master.numel() > 100:
                error = (actual - expected[key].to(device)).norm(1) / expected[key].norm(1)
                # Where the backwards nearly cancel, rounding flips a sign, and with it a whole first step.
                assert error <= (0.1 if key == "master" else tolerance), (name, key, error)
        if master.numel() > 100:
            # A flipped sign keeps an update's size, so sizes can be held to a tighter bound.
            size = (state["master"] - start[name]).norm(1) / expected["master"].norm(1)
            assert abs(size - 1) <= 0.02, (name, size)
    assert_same_on_all_ranks(snapshot(model, optimizer))


@pytest.mark.parametrize("precision", PRESETS)
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (2, {"recipe": "blockwise"}),
        (3, {"recipe": "mxfp8", "shard_grads": True}),
        (3, {"recipe": "delayed", "transport": "native"}),
        (4, {"shard_size": 2, "shard_grads": True}),
    ],
    ids=str,
)
def test_every_kind_of_parameter_stays_near_adamw(ranks, size, options, precision):
    ranks.run(size, stay_near_adamw, precision=precision, kernels="torch", **options)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["numba", pytest.param("triton", marks=interpreted)])
def test_compact_stays_near_adamw_on_the_fused_kernels(ranks, kernels):
    ranks.run(2, stay_near_adamw, precision="compact", kernels=kernels, shard_grads=True)


@pytest.mark.parametrize(
    "precision",
    [fd.Precision(wire="bf16"), fd.Precision(master="int16", exp_avg="bf16")],
    ids=["wire", "state"],
)
def test_a_precision_of_ones_own(ranks, precision):
    ranks.run(2, stay_near_adamw, precision=precision, kernels="torch")


@pytest.mark.parametrize("precision", [*slow("full", "balanced"), "compact"])
@pytest.mark.slow
def test_a_constant_gradient_brings_the_second_moment_to_its_value(precision):
    model = fd.convert_to_fp8(nn.Linear(64, 64, bias=False))
    optimizer = fd.DistributedAdam(model.parameters(), 0.0, (0.9, 0.999), precision=precision)
    grad = (torch.randn(64, 64).sign() * torch.rand(64, 64).mul(-4).exp() * 1e-3).bfloat16().float()
    model.weight.grad = grad.roll(1)  # starts every code in the wrong place
    for _ in range(6000):
        optimizer.step()
        model.weight.grad = grad
    state = optimizer.full_state(model.weight)
    ratio = state["exp_avg_sq"] / (
        grad.square() * (1 - 0.999**5999) + 0.001 * 0.999**5999 * grad.roll(1).square()
    )
    assert ratio.mean() == pytest.approx(1, abs=0.005)
    assert (ratio - 1).abs().median() < 0.02 and 0.7 < ratio.min() < ratio.max() < 1.4
    assert (state["exp_avg"] / grad).mean() == pytest.approx(1, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.parametrize("precision", PRESETS)
def test_updates_far_below_the_last_bit_add_up(precision, fp8):
    """Each is a 64th of an int16 master's last bit, and far less of the weight's."""
    model, lr, steps = nn.Linear(64, 64, bias=False, dtype=torch.bfloat16), 2.0**-20, 400
    nn.init.constant_(model.weight, 1.5)
    model = fd.convert_to_fp8(model) if fp8 else model
    optimizer = fd.DistributedAdam(model.parameters(), lr, weight_decay=0, precision=precision)
    for _ in range(steps):
        model.weight.grad = torch.ones(64, 64, dtype=torch.bfloat16)
        optimizer.step()
    moved = 1.5 - optimizer.full_state(model.weight)["master"].double()
    assert moved.mean() == pytest.approx(steps * lr, rel=0.02)


def add_up_small_gradients(shard_grads):
    param = nn.Parameter(torch.ones(2048))
    options = {"precision": "balanced", "shard_grads": shard_grads, "kernels": "torch"}
    optimizer = fd.DistributedAdam([param], betas=(0.0, 0.9), **options)
    with optimizer.no_sync():
        for value in [1.0] + [2.0**-9] * 64:
            (param * value).sum().backward()
    optimizer.step()
    return optimizer.full_state(param)["exp_avg"].mean().item()


@pytest.mark.parametrize("shard_grads", [False, True])
def test_small_micro_batches_add_up_in_bf16(ranks, shard_grads):
    assert (
        ranks.run(2, add_up_small_gradients, shard_grads=shard_grads) == [pytest.approx(1.125, abs=0.004)] * 2
    )


def test_a_group_keeps_its_own_precision():
    model = Zoo()
    oracle = Oracle(model)
    named = dict(fd.convert_to_fp8(model).named_parameters())
    exact = ["odd.weight", "second.weight", "loose.1"]
    groups = [
        {"params": [named[name] for name in exact], "precision": "full"},
        {"params": [param for name, param in named.items() if name not in exact]},
    ]
    optimizer = fd.DistributedAdam(groups, precision="compact", kernels="torch")
    oracle.observe(loss_of(model, 0)).backward()
    optimizer.step()
    oracle.step()
    for name in [*exact, "first.weight"]:
        expected = oracle.optimizer.state[oracle.masters[name]]["exp_avg"]
        assert torch.allclose(optimizer.full_state(named[name])["exp_avg"], expected, 1e-5, 0) == (
            name in exact
        )
    with pytest.raises(fd.UsageError, match="fixed at construction"):
        optimizer.param_groups[0]["precision"] = "compact"


def train_compact(same_data=False, precision="compact", **options):
    model = fd.convert_to_fp8(mlp())
    options = {"bucket_cap_mb": TINY_BUCKETS, "kernels": "torch"} | options
    optimizer = fd.DistributedAdam(model.parameters(), 0.01, model=model, precision=precision, **options)
    for step in range(3):
        if same_data:
            for param in model.parameters():
                param.grad = torch.randn(param.shape, generator=torch.Generator().manual_seed(step))
        else:
            for micro in range(2):
                loss_of(model, 2 * step + micro).backward()
        optimizer.step()
    return snapshot(model, optimizer)


def vary_the_layout():
    expected = train_compact()
    assert_same_snapshots(train_compact(overlap_grad_sync=False, overlap_param_sync=False), expected)
    assert_same_snapshots(train_compact(transport=LazyTransport()), expected)
    assert_same_snapshots(
        train_compact(shard_grads=True, transport=LazyTransport()), train_compact(shard_grads=True)
    )
    return train_compact(True, fd.Precision(master="int16", exp_avg="int8", exp_avg_sq="int8"))


def test_rounding_does_not_depend_on_overlap_buckets_or_ranks(ranks):
    state_only = fd.Precision(master="int16", exp_avg="int8", exp_avg_sq="int8")
    assert_same_snapshots(
        ranks.run(2, vary_the_layout)[0], train_compact(True, state_only, bucket_cap_mb=100)
    )


def poison_each_rank_and_shard(**options):
    model = fd.convert_to_fp8(nn.Linear(32, 32, bias=False), "delayed")
    optimizer = fd.DistributedAdam(model.parameters(), model=model, kernels="torch", **options)
    train(model, optimizer, 1)
    before, scales, skipped = snapshot(model, optimizer), model.weight.delayed_scales.clone(), 0
    for culprit in range(rank_count()):
        for row, bad in [(0, math.nan), (15, math.inf), (31, -math.inf)]:
            grad = torch.ones(32, 32)
            grad[row, 3] = bad if rank() == culprit else 1
            (loss_of(model, 0) * 100 + (model.weight * grad).sum()).backward()
            optimizer.step()
            skipped += 1
    assert optimizer.skipped_steps == skipped
    assert_same_snapshots(snapshot(model, optimizer), before)
    assert torch.equal(model.weight.delayed_scales, scales)


@pytest.mark.parametrize("precision", PRESETS)
@pytest.mark.parametrize(("size", "options"), [(3, {}), (4, {"shard_size": 2, "shard_grads": True})])
def test_a_non_finite_gradient_skips_the_step_everywhere(ranks, size, options, precision):
    ranks.run(size, poison_each_rank_and_shard, precision=precision, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fd.Precision(grad="bf16"), "no FP32 bits"),
        (lambda: fd.Precision(exp_avg="fp8"), "fp32, bf16, int8"),
        (lambda: fd.DelayedScaling(history=0), "history=0"),
        (lambda: fd.DelayedScaling(margin=0.5), "an integer"),
        (lambda: fd.DelayedScaling(algorithm="mean"), "most_recent"),
        (lambda: fd.DistributedAdam([{"params": mlp().parameters(), "precision": "tiny"}]), "compact"),
        (
            lambda: fd.DistributedAdam(mlp().parameters(), shard_grads=True, overlap_grad_sync=False),
            "held whole",
        ),
        (lambda: fd.DistributedAdam(mlp().parameters(), shard_size=2), "does not divide the 1 rank"),
        (lambda: fd.DistributedAdam(mlp().parameters(), shard_size=0), "count of ranks"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(build, message):
    with pytest.raises(fd.ConfigError, match=message):
        build()


def recover_from_a_nan(**options):
    """The biases end in padding, which shares their chunks' scales on the wire."""
    model = mlp(depth=1)
    optimizer = fd.DistributedAdam(model.parameters(), precision="compact", kernels="torch", **options)
    for discarded in (None, optimizer.zero_grad, lambda: setattr(model[0].bias, "grad", None)):
        (model[0].bias.sum() * math.nan).backward()
        (discarded or optimizer.step)()
        train(model, optimizer, 1)
        assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("options", [{}, {"shard_grads": True}, {"shard_size": 1}], ids=str)
def test_a_nan_does_not_outlive_its_step_or_its_gradient(ranks, options):
    ranks.run(2, recover_from_a_nan, **options)
