import gc

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.optim.memory import format_memory_report
from tests.oracle import rank_count

WEIGHTS = 512 * 512


def live_bytes():
    gc.collect()
    gc.collect()  # what a finalizer has just let go of
    tensors = [o for o in gc.get_objects() if type(o) in (torch.Tensor, nn.Parameter) and not o.is_meta]
    storages = [
        t.untyped_storage()
        for t in tensors
        if t.layout == torch.strided and not torch._is_functional_tensor(t)
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(transpose_cache):
    before = live_bytes()
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    model[3].requires_grad_(False)
    fd.convert_to_fp8(model, filter=lambda _, name: name != "2", transpose_cache=transpose_cache)
    optimizer = fd.DistributedAdam(model.parameters(), model=model)
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    optimizer.wait_for_params()
    report, share = optimizer.memory_report(), WEIGHTS // rank_count()

    assert live_bytes() - before == pytest.approx(report["held_total"], abs=1000)
    assert report["held"].pop("tables") < 0.04 * 3 * share
    assert report["held"] == {
        "weights": (1 + 1 + 4) * WEIGHTS,
        "frozen_weights": 4 * WEIGHTS,
        "transposes": 2 * WEIGHTS * transpose_cache,
        "gradients": 3 * 4 * WEIGHTS,
        "masters": 2 * 4 * share,  # an FP32 weight is its own master
        "moments": 3 * 8 * share,
        "staging": 2 * 4 * (WEIGHTS - share),
    }
    assert ["gradients", "3.00", "3.00"] in [
        line.split() for line in format_memory_report(report).splitlines()
    ]


@pytest.mark.parametrize(("size", "transpose_cache"), [(1, True), (2, False), (4, True)])
def test_the_report_matches_the_formula_and_the_live_storages(ranks, size, transpose_cache):
    ranks.run(size, measure, transpose_cache=transpose_cache)
