"""Which algorithm a parameter gets, the groups' settings, and the errors for bad ones."""

import contextlib
import inspect

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join

import fp8_distopt as fd
from tests.optim.muon.oracle import MuonOracle, Network, build, train, train_beside
from tests.oracle import assert_same_snapshots, rank, snapshot


def with_muon(model, /, **options):
    optimizer = fd.DistributedMuon(model.named_parameters(), kernels="torch", **options)
    return [
        n for group in optimizer.param_groups if group["algorithm"] == "muon" for n in group["param_names"]
    ]


def test_it_has_the_arguments_of_torchs_muon_and_then_the_keywords_of_distributed_adam():
    ours, muon, adam = (
        [(p.name, p.default, p.kind) for p in inspect.signature(cls).parameters.values()]
        for cls in (fd.DistributedMuon, torch.optim.Muon, fd.DistributedAdam)
    )
    keywords = [each for each in adam if each[2] is inspect.Parameter.KEYWORD_ONLY]
    assert [each for each in ours if each[0] != "ns_dtype"] == muon + keywords


def test_a_mixed_group_becomes_two_each_with_its_own_defaults():
    groups = [{"params": list((model := Network()).parameters())}]
    for _ in range(2):  # the same dict again
        muon, adamw = fd.DistributedMuon(groups, lr=0.5, model=model, kernels="torch").param_groups
        assert [id(p) for p in muon["params"]] == [id(model.get_parameter(n)) for n in model.MATRICES]
        assert (muon["algorithm"], muon["lr"], muon["eps"]) == ("muon", 0.5, 1e-7)
        assert (adamw["algorithm"], adamw["lr"], adamw["weight_decay"]) == ("adamw", 0.5, 0.1)
        assert (adamw["betas"], adamw["eps"]) == ((0.9, 0.999), 1e-8)


def test_an_edit_of_the_dict_that_was_passed_reaches_both_halves():
    model = Network()
    optimizer = fd.DistributedMuon([given := {"params": model.parameters()}], model=model, kernels="torch")
    before = [param.clone() for param in model.parameters()]
    given["lr"] = 0
    train(model, optimizer, 1)
    assert all(map(torch.equal, model.parameters(), before))


@pytest.mark.parametrize("given_model", [True, False])
def test_embeddings_heads_and_vectors_are_found_by_name(given_model):
    model = nn.Module()
    shapes = {"pos_embed": (1, 9, 8), "gain": (1, 8), "down_proj_bias": (4, 8), "fused": (24, 8)}
    for name, shape in shapes.items():
        model.register_parameter(name, nn.Parameter(torch.zeros(shape)))
    model.block = nn.ModuleDict({"attention": nn.ModuleDict({"output": nn.Linear(8, 8)})})
    model.time_embedding = nn.ModuleDict({"linear_1": nn.Linear(8, 8)})
    for name in ("wte", "tok_embeddings", "embed_out", "head", "value_head", "classifier", "output"):
        model.add_module(name, nn.Linear(8, 8))
    expected = ["fused", "block.attention.output.weight", "time_embedding.linear_1.weight"]
    assert with_muon(model, model=model if given_model else None) == expected


def test_in_a_model_they_are_found_under_any_name():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50), nn.LayerNorm((5, 10)), nn.Linear(50, 8))
    assert with_muon(model, model=model) == ["1.weight", "3.weight"]
    assert with_muon(model.append(nn.Linear(8, 50)), model=model) == ["1.weight", "3.weight"]


@pytest.mark.integration
def test_a_mixture_of_experts_from_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=40, num_hidden_layers=1, num_local_experts=4, **sizes)
    model = transformers.MixtralForCausalLM(config)
    inside = [name for name, param in model.named_parameters() if ".layers." in name and param.dim() > 1]
    assert with_muon(model, model=model) == inside and any("experts" in name for name in inside)


def test_without_names_or_a_model_it_warns_that_it_cannot_tell():
    with pytest.warns(UserWarning, match="embeddings and heads cannot be told"):
        fd.DistributedMuon(Network().parameters(), kernels="torch")


def add_a_group_and_change_settings():
    oracle = MuonOracle(model := Network(), exact=True)
    params = list(model.parameters())
    options = {"lr": 0.02, "model": model, "kernels": "torch", "ns_dtype": torch.float32}
    optimizer = fd.DistributedMuon(params[:5], **options)
    optimizer.add_param_group({"params": params[5:9]})
    with pytest.raises(fd.ConfigError, match="Muon updates only matrices"):
        optimizer.add_param_group({"params": params[9:], "algorithm": "muon"})
    optimizer.add_param_group({"params": params[9:]})
    assert [group["algorithm"] for group in optimizer.param_groups] == ["muon", "adamw"] * 3
    train_beside([oracle], model, optimizer, 2)
    changes = {
        "lr": 0.1,
        "momentum": 0.5,
        "nesterov": False,
        "ns_steps": 2,
        "adjust_lr_fn": "match_rms_adamw",
    }
    for group in (*optimizer.param_groups[::2], *oracle.optimizer.muon.param_groups):
        group.update(changes)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(90, 90))]})  # moves the others' owners
    train_beside([oracle], model, optimizer, 2, first=2)
    oracle.check_distances(optimizer)


def test_groups_can_be_added_and_their_settings_changed(ranks):
    ranks.run(2, add_a_group_and_change_settings)


@pytest.mark.parametrize("change", [{"algorithm": "adamw"}, {"split": 2}, {"stacked": True}])
def test_what_the_layout_depends_on_cannot_be_changed(change):
    _, optimizer = build()
    with pytest.raises(fd.UsageError, match="is fixed at construction"):
        optimizer.param_groups[0].update(change)


@pytest.mark.parametrize(
    ("shape", "keys", "message"),
    [
        ((8, 8), {"algorithm": "lion"}, "Choose from: muon, adamw"),
        ((8,), {"algorithm": "muon"}, "algorithm='adamw'"),
        ((2, 8, 8), {}, "stacked experts or a convolution"),
        ((2, 8, 8), {"stacked": "yes"}, "Pass True, False or None"),
        ((8, 8), {"split": 3}, "8 rows, which split=3 does not divide"),
        ((9, 8), {"split": (2, 1), "split_dim": 1}, "8 columns"),
        *(
            ((8, 8), {"split": split}, "Pass a number of equal parts")
            for split in (0, (), "44", 2.0, (9, -1))
        ),
        ((8, 8), {"split_dim": 2}, "Pass 0 to split the rows"),
        ((8, 8), {"momentum": 1.0}, "momentum=1.0 is invalid"),
        ((8, 8), {"nesterov": "no"}, "Pass True or False"),
        ((8, 8), {"adjust_lr_fn": "rms"}, "'original', 'match_rms_adamw'"),
        ((8, 8), {"ns_steps": 100}, "from 0 to 99"),
        ((8, 8), {"ns_coefficients": [(1, 2, 3)] * 4}, "Pass ns_steps=4"),
        *(
            ((8, 8), {"ns_coefficients": bad}, "Pass three numbers")
            for bad in ((1, 2), None, [], "quintic", (1, 2, float("nan")))
        ),
        ((8,), {"betas": 0.9}, "is not a pair"),
    ],
)
def test_a_bad_group_is_named(shape, keys, message):
    with pytest.raises(fd.ConfigError, match=message):
        fd.DistributedMuon([{"params": [nn.Parameter(torch.zeros(shape))], **keys}])


def test_a_bad_ns_dtype_is_named():
    with pytest.raises(fd.ConfigError, match=r"Pass torch\.bfloat16"):
        build(ns_dtype=torch.float16)


def run_out_of_batches():
    """Rank 1 owns matrices, so it must go on updating them, with the settings of the rank that trains."""
    results = []
    for joins in (True, False):
        model, optimizer = build(ns_coefficients=[(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)], ns_steps=2)
        with Join([optimizer]) if joins else contextlib.nullcontext():
            for step in range(1 if joins and rank() else 3):
                optimizer.param_groups[0].update(
                    lr=0.01 * (1 + step), adjust_lr_fn=[None, "match_rms_adamw"][step % 2]
                )
                model(step).backward(torch.tensor(0.0 if step and rank() else 1.0))
                optimizer.step()
                optimizer.zero_grad()
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)


def test_a_rank_that_has_joined_still_updates_its_matrices(ranks):
    ranks.run(2, run_out_of_batches)
