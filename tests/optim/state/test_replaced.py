"""A parameter that the model replaces after the optimizer was built is taken over, or named."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fp8_distopt as fd
from tests.models import build, loss_of, mlp, train
from tests.oracle import Oracle, assert_same_bits

RECIPES = pytest.mark.parametrize("recipe", [None, "current"])


def swap(model):
    model.zero_grad()
    torch.utils.swap_tensors(model[2].weight, nn.Parameter(torch.randn(32, 32) / 6))


def orthogonal(model):
    model.zero_grad()
    parametrizations.orthogonal(model[2])


TAKEN_OVER = {
    "assign": lambda model: setattr(model[2], "weight", nn.Parameter(torch.randn(32, 32) / 6)),
    "module": lambda model: model.__setitem__(2, fd.convert_to_fp8(nn.Linear(32, 32))),
    "load": lambda model: model.load_state_dict(mlp(seed=1).state_dict(), assign=True),
    "swap": swap,
    "orthogonal": orthogonal,
    "spectral norm": lambda model: parametrizations.spectral_norm(model[2]),
    "prune": lambda model: prune.l1_unstructured(model[2], "weight", 0.5),
}


def take_over(recipe):
    for name, change in TAKEN_OVER.items():
        oracle = Oracle(mlp(), lr=1e-2)
        model, optimizer = build(recipe=recipe)
        oracle.model = model
        for step in range(5):
            if step == 2:
                torch.manual_seed(5)
                change(model)
                follow(oracle, model, name)
            oracle.observe(loss_of(model, step)).backward()
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                optimizer.step()
            optimizer.zero_grad()
            oracle.step()
        oracle.check(optimizer)


def follow(oracle, model, change):
    """Give the oracle's masters the new names, and the values of whatever was replaced."""
    prefix = {"assign": "2.w", "swap": "2.w", "orthogonal": "2.param", "module": "2.", "load": ""}.get(change)
    named = dict(model.named_parameters())
    moved = next((name for name in named if name not in oracle.masters), "2.weight")
    oracle.masters = {moved if name == "2.weight" else name: m for name, m in oracle.masters.items()}
    for name, master in oracle.masters.items():
        if prefix is not None and name.startswith(prefix):
            param = named[name]
            master.copy_(param.fp8.unrounded_values() if isinstance(param, fd.Fp8Weight) else param.detach())


@pytest.mark.slow
@RECIPES
@pytest.mark.parametrize("size", [1, 2])
def test_a_successor_trains_on_with_the_moments_of_its_name(ranks, size, recipe):
    ranks.run(size, take_over, recipe=recipe)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@RECIPES
def test_a_removed_parametrization_goes_on_training(recipe):
    model = fd.convert_to_fp8(mlp()) if recipe else mlp()
    parametrize.register_parametrization(model[2], "weight", Doubled())
    optimizer = fd.DistributedAdam(model.parameters(), lr=1e-2, weight_decay=0, model=model)
    train(model, optimizer, 2)
    expected = model[2].weight.detach().clone()
    parametrize.remove_parametrizations(model[2], "weight")
    train(model, optimizer, 1)
    assert 1e-3 < (optimizer.full_state(model[2].weight)["master"] - expected).abs().max() < 1.1e-2


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(("recipe", "given"), [(None, True), ("current", True), ("current", False)])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: parametrizations.weight_norm(model[2]),
        lambda model: nn.utils.weight_norm(model[2]),
        lambda model: setattr(model[2], "weight", nn.Parameter(torch.ones(1, 32, 32))),
    ],
)
def test_a_new_parameter_that_cannot_succeed_is_named(change, recipe, given):
    model, optimizer = build(recipe=recipe, **{} if given else {"model": None})
    train(model, optimizer, 1)
    trained = copy.deepcopy(optimizer.full_state_dict()["state"][0])
    change(model)
    for _ in range(2):
        with pytest.raises(fd.UsageError, match=r"replaced '.*weight' with '.*weight.*build a new optimizer"):
            optimizer.step()
    again = fd.DistributedAdam(model.parameters(), model=model)
    assert_same_bits(again.full_state(model[0].weight)["master"], trained["master"])


def test_removing_a_weight_norm_is_named():
    model = mlp()
    parametrizations.weight_norm(model[2])
    optimizer = fd.DistributedAdam(model.parameters(), model=model)
    parametrize.remove_parametrizations(model[2], "weight")
    with pytest.raises(fd.UsageError, match=r"'2.parametrizations.weight.original0' with '2.weight'"):
        train(model, optimizer, 1)


def test_a_layer_that_is_dropped_gets_one_warning():
    model, optimizer = build()
    model[2] = nn.Identity()
    with pytest.warns(UserWarning, match="no longer holds '2") as caught:
        train(model, optimizer, 3)
    assert len(caught) == 2  # its weight and its bias


def replace_on_one_rank():
    model, optimizer = build()
    if torch.distributed.get_rank():
        TAKEN_OVER["assign"](model)
    with pytest.raises(fd.RankMismatchError, match="replacing a parameter"):
        train(model, optimizer, 1)


def test_a_replacement_on_one_rank_is_an_error_on_all(ranks):
    ranks.run(2, replace_on_one_rank)
