"""Building moves the weights in a slab at a time. Here a slab is small, and a band has 128 rows."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.integrations.apex import DistributedFusedAdam
from fp8_distopt.runtime import slabs
from tests import oracle
from tests.live_memory import LiveBytes
from tests.models import BACK_ENDS, train
from tests.optim.weights.test_overlap import LazyTransport

WIDTH = 32
RECIPES = ["current", "delayed", "blockwise", "mxfp8"]


def small_slabs(numel=128 * WIDTH):
    return mock.patch.object(slabs, "SLAB_NUMEL", numel)


def temporaries(build):
    """Return the most bytes that `build` had allocated beyond those that it kept."""
    with LiveBytes() as live:
        _kept = build()
    return live.peak - live.now


def tall_model(rows, seed):
    """The tall weight ends in a partial band, which has its largest value. Small ones lie around it."""
    torch.manual_seed(seed)
    sizes = [(WIDTH, WIDTH), (WIDTH, rows), (rows, 16), (16, 16), (16, 16)]
    model = nn.Sequential(*(nn.Linear(*size) for size in sizes))
    model[1].weight.data[-1, 3] = 5.0 + seed
    return model


def start_from_rank_zero(recipe, kernels="torch", device="cpu"):
    expected = tall_model(432, seed=0)
    with small_slabs(), mock.patch.dict("os.environ", FP8_DISTOPT_KERNELS=kernels):
        model = fd.convert_to_fp8(tall_model(432, seed=oracle.rank()).to(device), recipe)
        optimizer = fd.DistributedAdam(model.parameters(), model=model)
    for param, values in zip(model.parameters(), expected.parameters(), strict=True):
        oracle.assert_same_bits(optimizer.full_state(param)["master"], values)
        oracle.assert_is_cast_of(param, values.detach().to(device))


@pytest.mark.parametrize("recipe", RECIPES)
def test_masters_are_rank_zeros_values_and_weights_their_casts(ranks, recipe):
    ranks.run(3, start_from_rank_zero, recipe=recipe)


@pytest.mark.parametrize("kernels", BACK_ENDS[1:])
def test_every_back_end_casts_bands_with_the_scale_of_the_whole_weight(kernels):
    start_from_rank_zero("current", kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_bands_are_cast_on_a_gpu(recipe):
    start_from_rank_zero(recipe, "auto", "cuda")


def inherit(recipe, precision):
    model = fd.convert_to_fp8(tall_model(432, seed=0), recipe)
    options = {"model": model, "precision": precision, "kernels": "torch"}
    train(model, first := fd.DistributedAdam(model.parameters(), lr=0.1, **options), 1)
    weights = [layer.weight for layer in model]
    masters = [first.full_state(weight)["master"] for weight in weights]
    with small_slabs():
        second = fd.DistributedAdam(model.parameters(), bucket_cap_mb=0.01, **options)
    for weight, master in zip(weights, masters, strict=True):
        torch.testing.assert_close(
            inherited := second.full_state(weight)["master"], master, rtol=3e-7, atol=0
        )
        oracle.assert_is_cast_of(weight, inherited)


@pytest.mark.parametrize(("recipe", "precision"), [("current", "compact"), ("mxfp8", "full")])
def test_a_second_optimizer_inherits_masters_that_shards_and_bands_cut(ranks, recipe, precision):
    ranks.run(3, inherit, recipe=recipe, precision=precision)


def broadcast_a_frozen_weight(recipe, is_managed, is_edited):
    def frozen(seed):
        model = fd.convert_to_fp8(tall_model(432, seed).requires_grad_(False), recipe, frozen=True)
        model[1].bias.requires_grad_()
        if is_edited and seed != 1:
            model[1].weight.add_(0.001)
        return model

    model, expected = frozen(seed=oracle.rank()), frozen(seed=0)
    with small_slabs():
        params = [param for param in model.parameters() if is_managed or param.requires_grad]
        _optimizer = fd.DistributedAdam(params, model=model, kernels="torch")
    for ours, theirs in zip(model, expected, strict=True):
        assert torch.equal(ours.weight.dequantize(), theirs.weight.dequantize())
        oracle.assert_is_cast_of(ours.weight, theirs.weight.dequantize())


@pytest.mark.parametrize("is_managed", [True, False])
@pytest.mark.parametrize(
    ("recipe", "is_edited"), [("current", False), ("current", True), ("blockwise", False)]
)
def test_frozen_weights_become_rank_zeros(ranks, recipe, is_managed, is_edited):
    ranks.run(3, broadcast_a_frozen_weight, recipe=recipe, is_managed=is_managed, is_edited=is_edited)


class CopyingTransport(LazyTransport):
    """Broadcasts through a copy, as a transport that stages through the host does."""

    def broadcast(self, tensor):
        dist.broadcast(staged := tensor.clone(), 0)
        tensor.copy_(staged)


def temporaries_of(kind, scale):
    """`scale` multiplies the size of the largest parameter, and the number of small ones in its bucket."""
    torch.manual_seed(oracle.rank())
    small = (nn.Linear(WIDTH, 64, bias=False) for _ in range(2 * scale))
    model = nn.Sequential(nn.Linear(WIDTH, 512 * scale, bias=False), *small)
    model.register_buffer("strided", torch.randn(WIDTH, 256 * scale).t())
    params, options = list(model.parameters()), {"model": model, "kernels": "torch"}
    if kind == "narrow gather":
        return temporaries(lambda: DistributedFusedAdam(params, param_sync_dtype=torch.bfloat16, **options))
    if kind in ("frozen", "unmanaged"):
        fd.convert_to_fp8(model.requires_grad_(False), frozen=True)
        params = [nn.Parameter(torch.ones(3)), *(model.parameters() if kind == "frozen" else ())]
    elif kind != "plain":
        params = list(fd.convert_to_fp8(model, "current" if kind == "inherited" else kind).parameters())
    if kind == "inherited":
        fd.DistributedAdam(params, precision="compact", **options)
    options |= {"precision": "compact", "transport": CopyingTransport()}
    return temporaries(lambda: fd.DistributedAdam(params, **options))


def grow_eightfold(kind):
    with small_slabs():
        small, large = (temporaries_of(kind, scale) for scale in (1, 8))
    assert large <= 1.05 * small + 2048, "what grows is a few bytes for each chunk and block"


@pytest.mark.parametrize(
    "kind", ["plain", "current", "blockwise", "mxfp8", "inherited", "frozen", "unmanaged", "narrow gather"]
)
def test_no_temporary_grows_with_a_bucket_or_a_parameter(ranks, kind):
    ranks.run(2, grow_eightfold, kind=kind)


@pytest.mark.parametrize("recipe", ["current", "blockwise", "mxfp8"])
def test_a_build_that_fails_inside_a_weight_can_be_tried_again(recipe):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 384, bias=False))
    original = model[0].weight.detach().clone()
    fd.convert_to_fp8(model, recipe)
    cast_band = Fp8Storage.cast_band

    def run_out_of_memory(fp8, rows, *rest):
        if rows.start:
            raise torch.OutOfMemoryError
        cast_band(fp8, rows, *rest)

    with mock.patch.object(slabs, "SLAB_NUMEL", 4096):
        with (
            mock.patch.object(Fp8Storage, "cast_band", run_out_of_memory),
            pytest.raises(torch.OutOfMemoryError),
        ):
            fd.DistributedAdam(model.parameters(), kernels="torch")
        optimizer = fd.DistributedAdam(model.parameters(), kernels="torch")
    assert torch.equal(optimizer.full_state(model[0].weight)["master"], original)
    oracle.assert_is_cast_of(model[0].weight, original)
