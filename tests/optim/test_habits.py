"""Ordinary training loops, run once with torch's AdamW on averaged gradients and once with ours."""

import copy
import math
from collections import UserList

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils

import fp8_distopt as fd
from tests.models import TINY_BUCKETS, batch, build, loss_of, mlp, train
from tests.oracle import Oracle, rank


class AveragingAdamW(torch.optim.AdamW):
    """Stands for DDP with AdamW, in loops that change which parameters train."""

    def step(self, closure=None):
        loss = closure and closure()
        for param in (param for group in self.param_groups for param in group["params"]):
            grads = [None] * dist.get_world_size()
            dist.all_gather_object(grads, param.grad)
            if present := [grad for grad in grads if grad is not None]:
                param.grad = sum(present) / len(grads)
        super().step()
        return loss


def closures(make):
    model = mlp()
    optimizer = make(model)
    for step in range(3):

        def closure(step=step):
            optimizer.zero_grad()
            loss = loss_of(model, step)
            loss.backward()
            return loss

        with torch.no_grad():
            before = loss_of(model, step)
        assert optimizer.step(closure) == before
    return model, optimizer


def schedulers_that_move_betas(make):
    model = mlp()
    optimizer = make(model)
    cycle = lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=8)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for step in range(6):
        train(model, optimizer, 1, first=step)
        cycle.step()
        plateau.step(step)
        optimizer.param_groups[0]["weight_decay"] = 0.1 * step
    return model, optimizer


def editing_the_dict_that_was_passed(make):
    model = mlp()
    group = {"params": model.parameters(), "betas": UserList([0.8, 0.9])}
    optimizer = make(model, params=[group])
    for step in range(3):
        group["lr"] /= 2
        optimizer.param_groups[0]["lr"] *= 3
        group["weight_decay"] = step
        train(model, optimizer, 1, first=step)
    return model, optimizer


def clearing_to_zero(make):
    """A gradient of zeros still decays a weight, and moves it by its momentum."""
    model = mlp()
    optimizer = make(model, weight_decay=0.5)
    for step, clearer in enumerate([optimizer, model, optimizer, optimizer]):
        loss_of(model if step == 0 else model[:2], step).backward()
        optimizer.step()
        clearer.zero_grad(set_to_none=step == 2)
    return model, optimizer


def adding_groups(make):
    model = mlp()
    optimizer = make(model, params=model[4:].parameters())
    train(model, optimizer, 2)
    model.zero_grad()
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.003, "betas": (0.5, 0.6)})
    train(model, optimizer, 2, first=2)
    model.zero_grad()
    loss_of(model, 4).backward()
    optimizer.add_param_group({"params": model[0].parameters()})  # between backward and step
    train(model, optimizer, 2, first=5)
    return model, optimizer


def freezing_and_unfreezing(make):
    model = mlp()
    model[:4].requires_grad_(False)
    optimizer = make(model)
    for step, (layer, trains) in enumerate([(4, True), (2, True), (4, False), (0, True), (4, True)]):
        model[layer].requires_grad_(trains)
        loss_of(model, 100 + step).backward()
        train(model, optimizer, 2, first=2 * step)
    return model, optimizer


def a_generator_and_a_critic(make):
    """The critic's gradients from the generator's loss are cleared unused."""
    generator, critic = mlp(), nn.Sequential(nn.Linear(7, 40), nn.Tanh(), nn.Linear(40, 1))
    first, second = make(generator), make(critic, lr=0.003)
    for step in range(3):
        fake = generator(batch(step))
        second.zero_grad()
        critic(fake.detach()).sigmoid().mean().backward()
        critic(batch(step, 7)).neg().sigmoid().mean().backward()
        second.step()
        first.zero_grad()
        critic(fake).square().mean().backward()
        first.step()
    return nn.ModuleList([generator, critic]), first, second


def two_optimizers_on_one_model(make):
    model = mlp()
    optimizers = [make(model, params=[p for p in model.parameters() if p.ndim == n]) for n in (1, 2)]
    for step in range(3):
        loss_of(model, step).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return model, *optimizers


def unusual_strides(make):
    model = mlp()
    model[0].weight = nn.Parameter(torch.randn(32, 32).t() / 6)
    model[2].weight = nn.Parameter((torch.randn(32, 64) / 6)[:, ::2])
    model[4].bias = nn.Parameter(torch.randn(40)[8:])
    optimizer = make(model)
    for step in range(3):
        (loss_of(model, step) + model[2].weight.sum() / 100).backward()  # an expanded gradient
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def reparametrized_weights(make):
    model = mlp()
    parametrizations.weight_norm(model[0])
    prune.l1_unstructured(model[2], "weight", 0.5)
    optimizer = make(model)
    train(model, optimizer, 3)
    return model, optimizer


def a_recurrent_model_with_tied_embeddings(make):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(50, 16, padding_idx=0), nn.LSTM(16, 16), nn.Linear(16, 50)])
    model[2].weight = model[0].weight
    optimizer = make(model)
    for step in range(3):
        tokens = (batch(step).abs() * 10).long().clamp(max=49)
        logits = model[2](model[1](model[0](tokens))[0])
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1).flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def a_moving_average(make):
    model = mlp()
    optimizer = make(model)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    for step in range(3):
        train(model, optimizer, 1, first=step)
        average.update_parameters(model)
    return nn.ModuleList([model, average]), optimizer


def a_gradient_penalty(make):
    model = mlp()
    optimizer = make(model)
    for step in range(3):
        x = batch(step).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (slope.square().mean() + loss_of(model, step)).backward(inputs=list(model.parameters()))
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def rolling_back(make):
    model = mlp()
    optimizer = make(model)
    train(model, optimizer, 2)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    for _ in range(2):
        train(model, optimizer, 2, first=10)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
    train(model, optimizer, 2, first=2)
    return model, optimizer


def hooks_after_accumulation(make):
    model = mlp()
    optimizer, calls = make(model), []
    model[0].weight.register_post_accumulate_grad_hook(calls.append)
    model[2].bias.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
    train(model, optimizer, 3)
    assert len(calls) == 3 and calls[0] is model[0].weight
    return model, optimizer


HABITS = [
    closures,
    schedulers_that_move_betas,
    editing_the_dict_that_was_passed,
    clearing_to_zero,
    adding_groups,
    freezing_and_unfreezing,
    a_generator_and_a_critic,
    two_optimizers_on_one_model,
    unusual_strides,
    reparametrized_weights,
    a_recurrent_model_with_tied_embeddings,
    a_moving_average,
    a_gradient_penalty,
    rolling_back,
    hooks_after_accumulation,
]


def compare(habit, **own_options):
    def theirs(model, params=None, **options):
        return AveragingAdamW(params or model.parameters(), **{"lr": 0.01} | options)

    def ours(model, params=None, **options):
        fixed = {"model": model, "bucket_cap_mb": TINY_BUCKETS, "kernels": "torch", **own_options}
        return fd.DistributedAdam(params or model.parameters(), **{"lr": 0.01} | options, **fixed)

    (expected_model, *references), (model, *optimizers) = habit(theirs), habit(ours)
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=1e-4, atol=2e-5)
    for optimizer, reference in zip(optimizers, references, strict=True):
        states, expected = optimizer.full_state_dict()["state"], reference.state_dict()["state"]
        assert {index for index, state in states.items() if state["step"]} == expected.keys()
        for index, state in expected.items():
            for key, value in state.items():
                torch.testing.assert_close(states[index][key], value, rtol=0, atol=1e-4 * value.abs().max())


@pytest.mark.parametrize("shard_grads", [False, True])
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_gives_adamws_result(ranks, habit, shard_grads):
    ranks.run(2, compare, habit=habit, shard_grads=shard_grads)


def test_new_parameters_give_adamws_result_with_replicas(ranks):
    for habit in (adding_groups, freezing_and_unfreezing):
        ranks.run(4, compare, habit=habit, shard_size=2)


def test_a_hook_after_an_fp8_gradient_can_edit_it():
    model, _ = _keep = build()
    model[0].weight.register_post_accumulate_grad_hook(lambda param: (param.grad.clamp_(max=0), None)[1])
    loss_of(model, 0).backward()
    assert model[0].weight.grad.max() == 0 > model[0].weight.grad.min()


def test_a_sparse_gradient_is_refused_by_name():
    model = nn.Embedding(9, 4, sparse=True)
    _optimizer = fd.DistributedAdam(model.named_parameters())
    with pytest.raises(fd.UsageError, match=r"'weight' has a sparse gradient"):
        model(torch.tensor([1])).sum().backward()


def test_adamws_choice_of_implementation_is_accepted_and_other_arithmetic_is_not():
    fd.DistributedAdam(mlp().parameters(), fused=True, foreach=False, capturable=True, amsgrad=False)
    with pytest.raises(fd.ConfigError, match="maximize=True"):
        fd.DistributedAdam(mlp().parameters(), maximize=True)
    with pytest.raises(TypeError, match="momentum"):
        fd.DistributedAdam(mlp().parameters(), momentum=0.9)


def train_experts():
    """Four ranks, two experts: each expert lives on two ranks, and sees half of the data."""
    groups = [dist.new_group([expert, expert + 2]) for expert in range(2)]
    whole = nn.ModuleList([mlp(), nn.Linear(7, 3), nn.Linear(7, 3)])
    shared, expert = copy.deepcopy(whole[0]), copy.deepcopy(whole[1 + rank() % 2])
    oracle = Oracle(whole)
    oracle.observe(loss_of(nn.Sequential(whole[0], whole[1 + rank() % 2]), 0))
    oracle.step()

    optimizers = [
        fd.DistributedAdam(shared.parameters(), kernels="torch"),
        fd.DistributedAdam(expert.parameters(), kernels="torch", process_group=groups[rank() % 2]),
    ]
    for param in expert.parameters():
        param.register_hook(lambda grad: grad / 2)  # its group averages over 2 ranks, and the job has 4
    loss_of(nn.Sequential(shared, expert), 0).backward()
    for optimizer, module, name in zip(optimizers, (shared, expert), ("0.0", 1 + rank() % 2), strict=True):
        optimizer.step()
        expected = oracle.optimizer.state[oracle.masters[f"{name}.weight"]]["exp_avg"]
        actual = optimizer.full_state(next(module.parameters()))["exp_avg"]
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max())


def test_experts_reduced_over_a_smaller_group_get_the_unsplit_models_moment(ranks):
    ranks.run(4, train_experts)


def drift_apart():
    model, optimizer = build(check_replicas_every=2)
    train(model, optimizer, 4)
    optimizer.check_replicas()
    for name, tensor in [
        ("2.bias", lambda: model[2].bias.data.view(torch.int32)),
        ("4.weight", lambda: model[4].weight.codes),
        ("0.weight", lambda: model[0].weight.transposed_codes),
    ]:
        tensor().view(-1)[5] ^= rank() == 2
        with pytest.raises(fd.RankMismatchError, match=rf"replicas differ.*'{name}'.*rank 2"):
            optimizer.check_replicas()
        tensor().view(-1)[5] ^= rank() == 2
    train(model, optimizer, 1)
    model[7].bias.data[0] += rank()
    with pytest.raises(fd.RankMismatchError, match=r"'7.bias'"):
        train(model, optimizer, 1)


def test_the_replica_check_names_a_weight_that_differs_by_one_bit(ranks):
    ranks.run(3, drift_apart)


def add_a_bad_group():
    model = fd.convert_to_fp8(mlp())
    oracle = Oracle(mlp()[2:], lr=0.01)
    oracle.model = model[2:]
    optimizer = fd.DistributedAdam(model[2:].parameters(), lr=0.01, kernels="torch")
    oracle.observe(loss_of(model, 0)).backward()
    with pytest.raises(fd.ConfigError, match="lr=nan"):
        optimizer.add_param_group({"params": model[0].parameters(), "lr": math.nan if rank() else 1.0})
    with pytest.raises(fd.RankMismatchError, match=r"shape \(32,\)"):
        optimizer.add_param_group({"params": [model[0].weight if rank() else model[0].bias]})
    with pytest.raises(fd.RankMismatchError, match=r"add_param_group\(\).*others called step\(\)"):
        optimizer.add_param_group({"params": [model[0].bias]}) if rank() else optimizer.step()
    optimizer.zero_grad()
    loss_of(model, 0).backward()
    optimizer.step()
    oracle.step()
    oracle.check(optimizer)


def test_a_group_that_cannot_be_added_leaves_the_optimizer_working(ranks):
    ranks.run(2, add_a_bad_group)


def regroup_midway(precision, recipe):
    """Rounding is seeded by a parameter's index, which an appended group leaves alone."""
    results = []
    for adds in (False, True):
        model, optimizer = build(recipe=recipe, dtype=torch.bfloat16, precision=precision)
        train(model, optimizer, 2)
        if adds:
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1000))]})
        train(model, optimizer, 2, first=2)
        results.append([optimizer.full_state(param) for param in model.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "recipe"), [("full", "delayed"), ("compact", "blockwise")])
def test_adding_a_group_changes_no_bit_of_the_others(ranks, precision, recipe):
    ranks.run(2, regroup_midway, precision=precision, recipe=recipe)
