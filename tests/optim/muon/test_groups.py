"""Which algorithm a parameter gets, the groups' settings, and the errors for bad ones."""

import contextlib
import inspect

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.optim import lr_scheduler

import fp8_distopt as fd
from tests.optim.muon.oracle import MuonOracle, Network, build, train_beside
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
    keywords = [each for each in adam if each[2] >= inspect.Parameter.KEYWORD_ONLY]
    assert [each for each in ours if each[0] != "ns_dtype"] == muon + keywords


def test_a_mixed_group_becomes_two_each_with_its_own_defaults():
    groups = [{"params": list((model := Network()).parameters())}]
    for _ in range(2):  # the same dict again
        muon, adamw = fd.DistributedMuon(groups, lr=0.5, model=model, kernels="torch").param_groups
        assert [id(p) for p in muon["params"]] == [id(model.get_parameter(n)) for n in model.MATRICES]
        assert (muon["algorithm"], muon["lr"], muon["eps"]) == ("muon", 0.5, 1e-7)
        assert (adamw["algorithm"], adamw["lr"], adamw["weight_decay"]) == ("adamw", 0.5, 0.1)
        assert (adamw["betas"], adamw["eps"]) == ((0.9, 0.999), 1e-8)
        assert not adamw.keys() & {"momentum", "ns_steps"}


def test_the_dict_that_was_passed_is_followed_unless_it_became_two():
    model = Network()
    one, two = {"params": [model.lm_head.weight]}, {"params": model.layers.parameters(), "lr": 0.1}
    optimizer = fd.DistributedMuon([one, two], model=model, kernels="torch")
    one["lr"] = two["lr"] = 0.5
    with pytest.raises(fd.UsageError, match=r"Change it in optimizer\.param_groups"):
        optimizer.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.1, 0.1]


def test_betas_and_the_key_of_muons_reference_code():
    groups = [{"params": [nn.Parameter(torch.ones(4, 4))], "use_muon": flag} for flag in (True, False)]
    muon, adamw = fd.DistributedMuon(groups, betas=(0.5, 0.6), fused=True, kernels="torch").param_groups
    assert (muon["algorithm"], adamw["algorithm"], adamw["betas"]) == ("muon", "adamw", (0.5, 0.6))
    with pytest.raises(TypeError, match="keyword argument 'beta'"):
        fd.DistributedMuon(groups, beta=0.5)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=6),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.001, 0.02, step_size_up=2),
    ],
)
def test_a_cyclic_scheduler_moves_the_momentum_and_beta1(schedule):
    oracle = MuonOracle(model := Network(), exact=True)
    _, optimizer = build(model=model, ns_dtype=torch.float32)
    schedulers = list(map(schedule, (optimizer, oracle.optimizer.muon, oracle.optimizer.adamw)))
    for step in range(4):
        train_beside([oracle], model, optimizer, 1, first=step)
        for scheduler in schedulers:
            scheduler.step()
    oracle.check_distances(optimizer)


def test_a_model_that_only_the_optimizer_holds_is_asked_about_later_parameters():
    convolution, later = nn.Conv1d(4, 6, 3), nn.Sequential()
    optimizer = fd.DistributedMuon(
        [convolution.weight], model=nn.ModuleList([convolution, later]), kernels="torch"
    )
    optimizer.add_param_group({"params": later.append(nn.Embedding(5, 4)).parameters()})
    assert [group["algorithm"] for group in optimizer.param_groups] == ["muon", "adamw"]
    with pytest.raises(fd.ConfigError, match="Pass the model that holds it"):
        optimizer.add_param_group({"params": nn.Conv1d(4, 6, 3).weight})


def differ_in_ns_dtype():
    dtype = [torch.float32, torch.bfloat16][rank()]
    build(ns_dtype=dtype)
    with pytest.raises(fd.RankMismatchError, match="ns_dtype=torch"):
        build(ns_dtype=dtype, shard_size=1)


def test_replicas_must_multiply_in_one_dtype(ranks):
    ranks.run(2, differ_in_ns_dtype)


@pytest.mark.parametrize("given_model", [True, False])
def test_embeddings_heads_and_vectors_are_found_by_name(given_model):
    model = nn.Module()
    shapes = {"pos_embed": (1, 9, 8), "gain": (1, 8), "down_proj_bias": (4, 8), "fused": (24, 8)}
    shapes |= {"register_tokens": (4, 8), "A_log": (8, 4), "depthwise": (8, 1, 4)}
    for name, shape in shapes.items():
        model.register_parameter(name, nn.Parameter(torch.zeros(shape)))
    model.block = nn.ModuleDict({"attention": nn.ModuleDict({"output": nn.Linear(8, 8)})})
    model.time_embedding = nn.ModuleDict({"linear_1": nn.Linear(8, 8)})
    model.patch_embeddings = nn.ModuleDict({"projection": nn.Conv2d(3, 8, 2)})
    for name in (
        "qa_outputs",
        "wte",
        "tok_embeddings",
        "embed_out",
        "head",
        "value_head",
        "classifier",
        "output",
    ):
        model.add_module(name, nn.Linear(8, 8))
    expected = ["fused", "block.attention.output.weight", "time_embedding.linear_1.weight"]
    assert with_muon(model, model=model if given_model else None) == expected


def test_in_a_model_they_are_found_under_any_name():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50), nn.LayerNorm((5, 10)), nn.Linear(50, 8))
    assert with_muon(model, model=model) == ["1.weight", "3.weight"]
    assert with_muon(model.append(nn.Linear(8, 50)), model=model) == ["1.weight", "3.weight"]


def test_a_head_is_found_through_its_getter_or_its_tie_and_no_hidden_matrix_is_taken_for_one():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Embedding(8, 8), nn.Linear(50, 8), nn.Linear(8, 50, False))
    model[3].weight = model[0].weight
    assert with_muon(model, model=model) == with_muon(body := model[:3], model=body) == ["2.weight"]
    model.get_output_embeddings = lambda: model[2]
    assert with_muon(model, model=model) == []


@pytest.mark.integration
def test_a_mixture_of_experts_from_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=40, num_hidden_layers=1, num_local_experts=4, **sizes)
    model = transformers.MixtralForCausalLM(config)
    inside = [name for name, param in model.named_parameters() if ".layers." in name and param.dim() > 1]
    assert with_muon(model, model=model) == inside and any("experts" in name for name in inside)


@pytest.mark.parametrize("dims", [[(1, 2)], [(2,), (1,)]])
def test_without_names_or_a_model_it_warns_that_it_cannot_tell(dims):
    params = list(Network().parameters())
    with pytest.warns(UserWarning, match="embeddings and heads cannot be told"):
        fd.DistributedMuon(
            [{"params": [p for p in params if p.dim() in each]} for each in dims], kernels="torch"
        )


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
        ((8, 8), {"maximize": True}, "does not support maximize"),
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
        scheduler = lr_scheduler.CyclicLR(optimizer, 0.001, 0.02, step_size_up=2)
        with Join([optimizer]) if joins else contextlib.nullcontext():
            for step in range(1 if joins and rank() else 3):
                optimizer.param_groups[0].update(
                    lr=0.01 * (1 + step), adjust_lr_fn=[None, "match_rms_adamw"][step % 2]
                )
                model(step).backward(torch.tensor(0.0 if step and rank() else 1.0))
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)


def test_a_rank_that_has_joined_still_updates_its_matrices(ranks):
    ranks.run(2, run_out_of_batches)
