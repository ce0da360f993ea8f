import gc

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.optim.memory import format_memory_report
from tests.optim.weights.test_overlap import LazyTransport
from tests.oracle import rank_count

WEIGHTS = 512 * 512


def live_storages():
    gc.collect()
    tensors = [o for o in gc.get_objects() if type(o) in (torch.Tensor, nn.Parameter) and not o.is_meta]
    storages = [
        t.untyped_storage()
        for t in tensors
        if t.layout == torch.strided and not torch._is_functional_tensor(t)
    ]
    whole, end = {}, 0
    for storage in sorted(storages, key=lambda s: (s.data_ptr(), -s.nbytes())):
        if storage.data_ptr() >= end:  # a parameter's storage lies inside its bucket's
            whole[storage.data_ptr()], end = storage, storage.data_ptr() + storage.nbytes()
    return whole


def bytes_since(earlier):
    """`earlier` keeps its storages alive, so that none is freed or replaced in the meantime."""
    return sum(storage.nbytes() for address, storage in live_storages().items() if address not in earlier)


def iterate(model, **options):
    optimizer = fd.DistributedAdam(model.parameters(), model=model, **options)
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    optimizer.wait_for_params()
    return optimizer


def measure(transpose_cache):
    before = live_storages()
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    model[3].requires_grad_(False)
    fd.convert_to_fp8(model, filter=lambda _, name: name != "2", transpose_cache=transpose_cache)
    optimizer = iterate(model)
    report, share = optimizer.memory_report(), WEIGHTS // rank_count()

    assert bytes_since(before) == pytest.approx(report["held_total"], abs=1000)
    assert report["held"].pop("tables") + report["held"].pop("scales") < 0.06 * 3 * share
    assert report["held"] == {
        "weights": (1 + 1 + 4) * WEIGHTS,
        "frozen_weights": 4 * WEIGHTS,
        "transposes": 2 * WEIGHTS * transpose_cache,
        "gradients": 3 * 4 * WEIGHTS,
        "masters": 2 * 4 * share,  # an FP32 weight is its own master
        "moments": 3 * 8 * share,
        "gradient_pool": 0,
        "wire_pool": 0,
        "staging": 2 * 4 * (WEIGHTS - share),
    }
    assert ["gradients", "3.00", "3.00"] in [
        line.split() for line in format_memory_report(report).splitlines()
    ]


@pytest.mark.parametrize(("size", "transpose_cache"), [(1, True), (2, False), (4, True)])
def test_the_report_matches_the_formula_and_the_live_storages(ranks, size, transpose_cache):
    ranks.run(size, measure, transpose_cache=transpose_cache)


def measure_compact(transpose_cache):
    before, layers, transport = live_storages(), 24, LazyTransport()
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(layers)))
    fd.convert_to_fp8(model, transpose_cache=transpose_cache)
    optimizer = iterate(model, precision="compact", shard_grads=True, bucket_cap_mb=0.5, transport=transport)
    report, live, count = optimizer.memory_report(), bytes_since(before), layers * WEIGHTS
    pool = 4 * WEIGHTS * (2 + 2 * (1 + 4 / 256))  # a BF16 bucket, and FP8 going out and coming in

    assert live == pytest.approx(report["held_total"], abs=1000)
    assert report["held"]["gradient_pool"] + report["held"]["wire_pool"] == pool
    assert (live - pool) / count <= 1 + transpose_cache + 6.2 / rank_count()
    handed = sum(nbytes for _, _, nbytes in transport.handed)
    assert handed == report["sent_total"] - report["sent"]["scalars"]
    assert report["sent_total"] / count <= 2.1
    return (live - pool) / count, report["sent_total"] / count


@pytest.mark.parametrize(("size", "transpose_cache"), [(2, True), (4, True), (4, False)])
def test_compact_with_sharded_gradients_holds_and_sends_what_it_promises(ranks, size, transpose_cache):
    ranks.run(size, measure_compact, transpose_cache=transpose_cache)
