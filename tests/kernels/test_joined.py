"""One Triton launch over several buckets must give the bytes of one launch for each."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.errors import UsageError
from fp8_distopt.layout import CHUNK
from fp8_distopt.precision import PRESETS
from fp8_distopt.recipes import E4M3, MX_BLOCK
from tests.kernels.test_step import copy_of, make_coefficients, make_shard, make_table, run_adam
from tests.models import interpreted
from tests.oracle import assert_same_bits
from tests.tiers import slow

pytest.importorskip("triton")
from fp8_distopt.kernels import gpu
from fp8_distopt.kernels.gpu import segments

DEVICES = [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]


def tensors_of(shard):
    return [*shard.state, *(value for value in vars(shard).values() if torch.is_tensor(value))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_mx", [False, True])
def test_shards_of_several_segments(device, is_mx, monkeypatch):
    monkeypatch.setattr(segments, "_MULTIPLE", 5)  # so that a segment ends inside a program's chunks
    shards = []
    for owners in ([2] * 3, [0] + [1] * 6, [3]):
        scales = torch.zeros(len(owners), 8, dtype=torch.uint8, device=device)
        options = {"block": MX_BLOCK, "local_scales": scales} if is_mx else {}
        shards.append(
            make_shard(E4M3, torch.randn(len(owners), CHUNK), owners, device, PRESETS["compact"], **options)
        )
    expected, squares = [copy_of(shard) for shard in shards], torch.zeros(2, 11, device=device)
    joined = gpu.join_shards(shards, squares[0].split([3, 7, 1]))
    assert joined.segments[:, :2].tolist() == [[3, 0], [5, 3], [2, 8], [1, 10]]

    gpu.sum_joined_squares(joined, squares)
    gpu.sum_squares(torch.cat([shard.grad for shard in shards]), squares[1])
    tables = make_table(device), make_table(device)
    for table, launches in zip(tables, ([joined], expected), strict=True):
        for shard in launches:
            run_adam(gpu, shard, make_coefficients(shard), table)
            if not is_mx:
                gpu.recast(shard, table._replace(multipliers=table.multipliers.new_tensor([0, 8, 0, 16])))
    assert_same_bits(*squares)
    assert_same_bits(*(table.amax_bits for table in tables))
    for shard, alone in zip(shards, expected, strict=True):
        for pair in zip(tensors_of(shard), tensors_of(alone), strict=True):
            assert_same_bits(*pair)


def test_a_misaligned_shard_is_not_joined():
    shards = [make_shard(torch.float32, torch.ones(1, CHUNK), [0], "cpu") for _ in range(2)]
    shards[1].grad.set_(torch.ones(CHUNK + 1)[1:].view(1, CHUNK))
    assert gpu.join_shards(shards, torch.zeros(2).split(1)) is None


def two_layers(device):
    model = fd.convert_to_fp8(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).to(device))
    return model, fd.DistributedAdam(model.parameters(), bucket_cap_mb=1e-4, kernels="triton")


@pytest.mark.parametrize("device", DEVICES)
def test_regrouping_frees_the_earlier_state_without_a_collection(device):
    _model, optimizer = two_layers(device)
    moments = [weakref.ref(bucket.shard.state[0]) for bucket in optimizer._engine.state.buffer.buckets]
    gc.collect()  # a first call, which compiles or imports, can leave its arguments in a cycle
    gc.disable()
    try:
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(4, device=device))]})
        assert [moment() is None for moment in moments] == [True] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("device", DEVICES)
def test_a_bucket_that_was_moved_is_refused(device):
    model, optimizer = two_layers(device)
    before = optimizer.full_state(model[0].weight)["master"].clone()
    model(torch.ones(16, 32, device=device)).sum().backward()
    storage = optimizer._engine.state.buffer.buckets[0].grads.untyped_storage()
    storage.resize_(storage.nbytes() * 2)  # which allocates anew, as offloading and restoring would
    with pytest.raises(UsageError, match="has been moved"):
        optimizer.step()
    assert_same_bits(optimizer.full_state(model[0].weight)["master"], before)


def train(device, optimizer_class, recipe, **options):
    """The second step adopts assigned values, and moves every scale. Returns the results and the launches."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 32))
    model = fd.convert_to_fp8(model.to(device, torch.bfloat16), recipe)
    optimizer = optimizer_class(
        model.named_parameters(), max_grad_norm=1.0, bucket_cap_mb=1e-4, kernels="triton", **options
    )
    with mock.patch.object(gpu, "run", wraps=gpu.run) as run:
        for lr in (0.01, 4.0):
            optimizer.param_groups[0]["lr"] = lr
            for param in model.parameters():
                param.grad = torch.randn(param.shape).to(device, param.dtype)
            optimizer.step()
            if lr < 1 and not options.get("shard_params"):
                model[0].bias.data = assigned = torch.ones_like(model[0].bias)
    results = [optimizer.grad_norm, *([] if options.get("shard_params") else [assigned])]
    for layer in model:
        for name in ("codes", "scale", "transposed_codes"):
            results.append(getattr(layer.weight, name).clone())  # a later gather may reuse the memory
        if recipe == "mxfp8":
            results.append(layer.weight.fp8.transposed_scale)
        results += [value for param in layer.parameters() for value in optimizer.full_state(param).values()]
    return results, run.call_count


def compare(device, **options):
    joined, launches = train(device, **options)
    with mock.patch.object(segments, "_are_addressable", lambda tensors: False):
        separate, more_launches = train(device, **options)
    assert launches < more_launches
    for pair in zip(joined, separate, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("optimizer_class", "recipe"),
    [
        (fd.DistributedMuon, "current"),
        *slow((fd.DistributedAdam, "mxfp8"), (fd.DistributedAdam, "blockwise")),
    ],
)
def test_training_on_one_rank(device, optimizer_class, recipe):
    compare(device, optimizer_class=optimizer_class, recipe=recipe)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    "options", [{"recipe": "mxfp8"}, {"recipe": "current", "shard_params": True}], ids=str
)
def test_training_on_two_ranks(ranks, options):
    ranks.run(2, compare, device="cpu", optimizer_class=fd.DistributedAdam, **options)
