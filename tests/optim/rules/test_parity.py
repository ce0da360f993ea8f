"""It is AdamW."""

import copy

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from tests.models import BACK_ENDS, TINY_BUCKETS, Zoo, loss_of, mlp, train
from tests.oracle import Oracle, assert_is_cast_of, assert_same_bits, assert_same_snapshots, rank, snapshot
from tests.tiers import product


def two_groups(named):
    trainable = {name: param for name, param in named.items() if param.is_floating_point()}
    return [
        {"params": [p for p in named.values() if p.dim() >= 2 or not p.is_floating_point()]},
        {
            "params": [p for p in trainable.values() if p.dim() < 2],
            "lr": 3e-3,
            "betas": (0.0, 0.9),
            "eps": 1e-4,
        },
    ]


def follow_adamw(kernels, recipe="current", device="cpu", max_grad_norm=0.5, **options):
    settings = {"lr": 1e-2, "weight_decay": 0.1, "max_grad_norm": max_grad_norm}
    first_ranks = Zoo(seed=0).to(device)
    model = fd.convert_to_fp8(Zoo(seed=rank()).to(device), recipe)
    oracle = Oracle(first_ranks, two_groups, **settings)
    oracle.model = model
    groups = two_groups(dict(model.named_parameters()))
    optimizer = fd.DistributedAdam(
        groups, model=model, bucket_cap_mb=TINY_BUCKETS, kernels=kernels, **settings, **options
    )
    # This schedule moves beta1 as well as the learning rate.
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(o, [3e-2, 1e-2], 8) for o in (optimizer, oracle.optimizer)
    ]
    for step in range(5):
        oracle.observe(loss_of(model, step)).backward()
        for stepper in (optimizer, oracle, *schedulers):
            stepper.step()
        optimizer.zero_grad()
        oracle.check(optimizer)
    assert oracle.norm > settings["max_grad_norm"]
    for name in ("frozen", "int8", "int64", "statistic"):
        assert_same_bits(getattr(model, name), getattr(first_ranks, name))
    assert model.strided.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("size", "kernels"),
    product([1, 2, 3, 4], BACK_ENDS, slow_if=lambda size, kernels: size > 2 and kernels == "triton"),
)
def test_every_kind_of_parameter_follows_adamw(ranks, size, kernels):
    ranks.run(size, follow_adamw, kernels=kernels)


def test_with_no_process_group_it_is_a_one_rank_optimizer():
    follow_adamw("auto")


@pytest.mark.parametrize("size", [1, 3])
def test_native_collectives_follow_adamw(ranks, size):
    ranks.run(size, follow_adamw, kernels="auto", transport="native")


def test_e5m2_weights_follow_adamw(ranks):
    ranks.run(3, follow_adamw, kernels="auto", recipe=fd.CurrentScaling(weight=fd.E5M2))


def race_ddp():
    model = mlp(seed=rank())
    twin = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    ours = fd.DistributedAdam(model.named_parameters(), model=model, bucket_cap_mb=TINY_BUCKETS)
    train(model, ours, 10)
    train(twin, torch.optim.AdamW(twin.parameters()), 10)
    torch.testing.assert_close(model.state_dict(), twin.module.state_dict())


def test_a_whole_run_equals_ddp_with_adamw(ranks):
    ranks.run(3, race_ddp)


def train_in_pairs():
    pair, _ = dist.new_subgroups(2)
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(rank())
    optimizer = fd.DistributedAdam(model.parameters(), model=model, process_group=pair)
    start = model.weight.item()
    model(torch.tensor([float(rank())])).backward()
    optimizer.step()
    return start, optimizer.full_state(model.weight)["exp_avg"].item()


def test_a_subgroup_averages_over_its_own_ranks_from_its_own_first_rank(ranks):
    assert ranks.run(4, train_in_pairs) == [(0, pytest.approx(0.05))] * 2 + [(2, pytest.approx(0.25))] * 2


def push_the_last_element(kernels):
    model = torch.nn.Linear(48, 48, bias=False)
    model.weight.data[-1, -1] = 3.4
    fd.convert_to_fp8(model)
    optimizer = fd.DistributedAdam(model.parameters(), lr=0.3, weight_decay=0, model=model, kernels=kernels)
    scales = []
    for direction in (-1, 3, 3, 3):
        model.weight.grad = torch.zeros(48, 48)
        model.weight.grad[-1, -1] = direction
        optimizer.step()
        assert_is_cast_of(model.weight, optimizer.full_state(model.weight)["master"])
        scales.append(model.weight.scale.item())
    return scales, model.weight.codes.tolist()


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_a_maximum_on_the_last_rank_moves_the_scale_everywhere(ranks, kernels):
    alone = push_the_last_element(kernels)
    assert (alone[0][0], alone[0][-1]) == (2**-6, 2**-7)
    assert ranks.run(3, push_the_last_element, kernels=kernels) == [alone] * 3


def test_bucket_size_does_not_change_an_unclipped_result():
    results = []
    for cap in (1e-6, TINY_BUCKETS, 100):
        model = fd.convert_to_fp8(Zoo())
        optimizer = fd.DistributedAdam(model.parameters(), bucket_cap_mb=cap)
        train(model, optimizer, 3)
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(results[0], results[1])
    assert_same_snapshots(results[0], results[2])


def test_gradients_add_up_in_fp32_under_a_bf16_weight():
    param = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = fd.DistributedAdam([param], betas=(0.0, 0.9))
    for value in [1.0] + [2.0**-9] * 256:
        (param * value).sum().backward()
    optimizer.step()
    assert optimizer.full_state(param)["exp_avg"].tolist() == [1.5] * 3


def test_a_closure_and_a_tensor_learning_rate_work():
    model = mlp()
    lr = torch.tensor(0.5)
    oracle, optimizer = Oracle(model, lr=0.01), fd.DistributedAdam(model.parameters(), lr=lr)
    lr.fill_(0.01)

    def closure():
        oracle.observe(loss_of(model, 0)).backward()
        return "the loss"

    assert optimizer.step(closure) == "the loss"
    oracle.step()
    oracle.check(optimizer)
