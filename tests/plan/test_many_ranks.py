"""Memory, padding and overlap as ranks are added, counted on the meta device."""

import itertools
from functools import cache

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.plan import models
from fp8_distopt.plan.buffers import Nodes, allocate_model, rank_report
from fp8_distopt.pretrain.config import TrainConfig
from tests.tiers import product

GPU = torch.device("cuda")
LLAMAS = {"Llama-3-8B": (32, 4096, 14336), "Llama-3-70B": (80, 8192, 28672)}


def llama_3(layers, width, hidden):
    def layer():
        sizes = [(width, outputs) for outputs in (width, 1024, 1024, width, hidden, hidden)]
        linears = (nn.Linear(*size, bias=False) for size in (*sizes, (hidden, width)))
        return nn.Sequential(*linears, *map(nn.RMSNorm, [width] * 2))

    with torch.device("meta"):
        head = nn.Linear(width, 128256, bias=False)
        embedding = nn.Embedding.from_pretrained(torch.empty(128256, width), freeze=False)
        model = nn.Sequential(embedding, *(layer() for _ in range(layers)), nn.RMSNorm(width), head)
    return fd.convert_to_fp8(model.bfloat16(), filter=lambda module, _: module is not head)


@cache
def model_of(name):
    if name in LLAMAS:
        return llama_3(*LLAMAS[name])
    return fd.convert_to_fp8(models.linear_layers(int(float(name[:-1]) * 1e9)).bfloat16())


@cache
def allocated(name, ranks, precision="compact", shard_grads=True, node_size=8):
    config = TrainConfig(precision=precision, shard_grads=shard_grads)
    return allocate_model(model_of(name), config, ranks, GPU, Nodes(node_size))


def bytes_per_parameter(*args, **options):
    report = rank_report([allocated(*args, **options)])
    return report["held_total"] / report["parameters"]


@pytest.mark.parametrize("name", ["8B", "Llama-3-8B"])
@pytest.mark.parametrize(("ranks", "node_size"), [(1024, 1), (1024, 8), (16384, 8)])
def test_8b_holds_at_most_2_3_bytes_a_parameter(name, ranks, node_size):
    assert 2 < bytes_per_parameter(name, ranks, node_size=node_size) <= 2.3


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "node_size"), [("adamw", 8), ("adamw", 1), ("muon", 8)])
def test_70b_with_shard_params_holds_at_most_0_3_bytes_a_parameter(optimizer, node_size):
    config = TrainConfig(optimizer=optimizer, precision="compact", shard_params=True)
    report = rank_report([allocate_model(model_of("Llama-3-70B"), config, 1024, GPU, Nodes(node_size))])
    assert report["parameters"] == 70_553_706_496
    assert report["held"]["weight_pool"] > 128256 * 8192 * 2  # the embedding in BF16
    assert report["held_total"] / report["parameters"] <= 0.3


@pytest.mark.parametrize(
    ("name", "precision"),
    product(
        ["8B", "Llama-3-8B", "9.3B", "70B", "405B"],
        ["compact", "full", "balanced"],
        slow_if=lambda name, precision: (name, precision) != ("8B", "compact"),
    ),
)
def test_more_ranks_or_shard_grads_never_add_more_than_a_tenth_of_a_byte(name, precision):
    whole, sharded = (
        [bytes_per_parameter(name, ranks, precision, shard_grads) for ranks in (8, 256, 1024, 4096, 16384)]
        for shard_grads in (False, True)
    )
    for held in (whole, sharded):
        assert all(more <= fewer + 0.1 for fewer, more in itertools.combinations(held, 2)), held
    assert all(with_it <= without + 0.1 for with_it, without in zip(sharded, whole, strict=True))


@pytest.mark.parametrize("shard_grads", [True, False])
def test_llama_has_the_same_buckets_on_4096_ranks_as_on_64(shard_grads):
    few, many = (
        [
            bucket.plan.placements
            for bucket in allocated("Llama-3-8B", ranks, "compact", shard_grads).buffer.buckets
        ]
        for ranks in (64, 4096)
    )
    assert few == many and len(many) > 100
