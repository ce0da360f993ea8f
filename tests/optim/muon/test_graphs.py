"""A replayed Muon step equals an eager one bit for bit."""

import math

import pytest
import torch

import fp8_distopt as fd
from fp8_distopt.runtime import devices
from tests.models import TINY_BUCKETS, batch, mlp
from tests.oracle import assert_same_snapshots, rank, snapshot
from tests.replay import graphs_on

CPU = torch.device("cpu")


def run_eight_steps(replayed, device, **options):
    model = fd.convert_to_fp8(mlp().to(device))
    options |= {"model": model, "max_grad_norm": 0.05, "bucket_cap_mb": 2 * TINY_BUCKETS}
    optimizer = fd.DistributedMuon([{"params": model[:-1].parameters(), "split": 2}], 0.05, **options)
    model[-1].requires_grad_(False)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)  # the momentum too
    x, factor = torch.zeros(8, 32, device=device), torch.ones((), device=device)

    def iteration():
        (model(x).square().sum() * factor).backward()
        optimizer.step()
        optimizer.zero_grad()

    for step in range(8):
        x.copy_(batch(step))
        factor.fill_(math.nan if step == 4 and rank() == 0 else 1)
        if replayed and step == 2:
            optimizer.wait_for_params()
            iteration = devices.capture(iteration, device)[0]
        devices.warm_up(iteration, device) if step < 2 else iteration()
        scheduler.step()
    assert optimizer.skipped_steps == 1
    if replayed:
        with pytest.raises(fd.UsageError, match="replays cannot follow"):
            optimizer.param_groups[0]["ns_steps"] = 3
    return snapshot(model, optimizer)


def compare_with_eager(device=CPU, kernels="torch", **options):
    with graphs_on(device), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FP8_DISTOPT_KERNELS", kernels)
        assert_same_snapshots(*(run_eight_steps(replayed, device, **options) for replayed in (True, False)))


@pytest.mark.parametrize(("size", "options"), [(1, {}), (2, {"precision": "compact", "transport": "native"})])
def test_replay_equals_eager(ranks, size, options):
    ranks.run(size, compare_with_eager, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["full", "compact"])
def test_replay_equals_eager_on_a_gpu(precision):
    compare_with_eager(torch.device("cuda", 0), "triton", precision=precision)
