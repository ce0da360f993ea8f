"""DTensor parameters over NCCL. Where there are fewer GPUs than ranks, they share."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8_distopt as fd

pytestmark = pytest.mark.gpu


def follow_one_process(recipe):
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    whole = nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 128)).cuda()
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(whole), mesh["tp"], plan)
    inputs = torch.randn(128, 128).cuda()
    for each in (model, whole) if recipe else ():
        fd.convert_to_fp8(each, recipe)
    optimizer = fd.DistributedAdam(model.parameters(), model=model, process_group=mesh["dp"].get_group())
    for each in (model, whole):
        each(inputs).square().mean().backward()
    optimizer.step()
    norm = nn.utils.get_total_norm([param.grad for param in whole.parameters()])
    torch.testing.assert_close(optimizer.grad_norm, norm, atol=0, rtol=1e-2)
    optimizer.check_replicas()


@pytest.mark.parametrize("recipe", [None, "blockwise"])
def test_tp2_dp2_has_the_norm_of_one_process(ranks, recipe):
    ranks.run(4, follow_one_process, backend="nccl", recipe=recipe)
