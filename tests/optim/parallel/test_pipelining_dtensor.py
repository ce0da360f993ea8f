"""Two pipeline stages of two tensor ranks. A split backward adds DTensors to `.grad`."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8_distopt as fd
from tests.optim.parallel.pipelines import Pipeline, groups, whole_model


def _trained(name, recipe, is_parallel):
    _, row, alone = groups()
    model, mesh = whole_model(), DeviceMesh.from_group(row, "cpu")
    for block in model if is_parallel else ():
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    pipeline = Pipeline(name, fd.convert_to_fp8(model, recipe) if recipe else model)
    pipeline.dp = alone
    optimizer = pipeline.optimizer()
    for step in range(2):
        pipeline.run(step)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer.grad_norm, [optimizer.full_state(p)["exp_avg"] for p in pipeline.modules.parameters()]


def _compare():
    for recipe in (None, "delayed"):  # FP8 scales are for each shard, so those need a tensor-parallel twin
        expected = _trained("Interleaved1F1B", recipe, is_parallel=bool(recipe))
        actual = _trained("InterleavedZeroBubble", recipe, is_parallel=True)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-8)


@pytest.mark.slow
def test_a_split_backward_trains_tensor_parallel_stages(ranks):
    ranks.run(4, _compare)
