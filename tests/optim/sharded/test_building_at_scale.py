"""Building from the meta device: its peak memory, and its use with tensor parallelism."""

import gc
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import distribute_module

import fp8_distopt as fd
from fp8_distopt.bench.workers import bytes_held
from fp8_distopt.runtime import allocation, slabs
from tests.optim.parallel.dtensor_models import Net, adam, backward, batch, mesh_of, parallelize
from tests.oracle import assert_same_bits

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def stack(layers=24, device="meta"):
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False, device=device) for _ in range(layers)))


def all_from_the_root(module):
    """The hardest kind of function, since no module is finished before all are."""
    if isinstance(module, nn.Sequential):
        for param in module.parameters():
            param.fill_(0.5)


def peak_over_steady(make, **options):
    """Return the ratio of the two in resident memory, without what the process held before."""
    gc.collect()
    allocation.release_freed(CPU, sys.maxsize)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, model = bytes_held(CPU), fd.convert_to_fp8(make())
    options |= {"precision": "compact", "shard_params": True, "bucket_cap_mb": 4}
    optimizer = fd.DistributedAdam(model.parameters(), model=model, **options)
    allocation.release_freed(CPU, sys.maxsize)
    steady = min(bytes_held(CPU) - before, optimizer.memory_report()["held_total"])  # so a leak cannot help
    return (bytes_held(CPU, peak=True) - before) / steady


@mock.patch.object(slabs, "SLAB_NUMEL", 2**17)  # as small beside this model as beside one of 1B
def stays_near_the_steady_state(file):
    peak_over_steady(lambda: stack(2), init_fn=all_from_the_root)  # loads the kernels
    drawn = peak_over_steady(stack, init_fn=all_from_the_root)
    streamed, whole = peak_over_steady(stack, init_from=file), peak_over_steady(lambda: stack(device="cpu"))
    assert max(drawn, streamed) <= 1.25 < whole, (drawn, streamed, whole)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_stays_near_the_steady_state(ranks, tmp_path):
    tensors = {key: torch.ones(like.shape) for key, like in stack().state_dict().items()}
    save_file(tensors, file := tmp_path / "model.safetensors")
    ranks.run(4, stays_near_the_steady_state, file=file)


def draw(module):
    if isinstance(module, Net):
        module.gain.data.uniform_(0.5, 1.5)
    elif hasattr(module, "reset_parameters"):
        module.reset_parameters()


def drawn():
    model = Net(tokens=47)  # which gives unequal shards
    torch.manual_seed(3)
    return model.apply(draw)


def results(model, mesh, **options):
    optimizer = adam(model, mesh, **options)
    found = [optimizer.full_state(param)["master"] for param in model.parameters()]
    found.append(backward(model, batch(0, mesh["dp"].get_local_rank())).detach())
    optimizer.step()
    return [*found, *(optimizer.full_state(param)["master"] for param in model.parameters())]


def matches_whole_under_tensor_parallelism(file):
    mesh = mesh_of(dp=2, tp=2)
    for prepare, options in [
        (lambda model: parallelize(model, mesh), {}),
        (lambda model: fd.convert_to_fp8(parallelize(model, mesh)), {"shard_params": True}),
        (lambda model: parallelize(fd.convert_to_fp8(model, "mxfp8"), mesh), {}),
    ]:
        expected = results(prepare(drawn()), mesh, **options)
        for source in ({"init_fn": draw}, {"init_from": file}):
            with torch.device("meta"):
                model = Net(tokens=47)
            prepare(model)
            torch.manual_seed(3 + dist.get_rank())
            for ours, theirs in zip(results(model, mesh, **options, **source), expected, strict=True):
                assert_same_bits(ours, theirs)
    norm = distribute_module(nn.BatchNorm1d(4, device="meta"), mesh["tp"])  # its buffers are DTensors too
    adam(norm, mesh, init_fn=draw)
    assert norm.running_var.full_tensor().tolist() == [1] * 4


def test_dtensor_parameters(ranks, tmp_path):
    with torch.random.fork_rng():
        save_file(drawn().state_dict(), file := tmp_path / "model.safetensors")
    ranks.run(4, matches_whole_under_tensor_parallelism, file=file)
