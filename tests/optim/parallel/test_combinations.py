"""Where data, tensor and pipeline parallelism meet."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble
from torch.distributed.pipelining._backward import get_param_groups
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fp8_distopt as fd
from tests.optim.parallel.dtensor_models import ADAM, adam, mesh_of
from tests.optim.parallel.pipelines import Pipeline, groups, whole_model

pytestmark = pytest.mark.slow


class Block(nn.Module):
    """`norm` has Partial gradients, and `inner` plain ones that a hook of transformers sums."""

    def __init__(self):
        super().__init__()
        self.position, self.mesh = nn.Parameter(torch.randn(4, 8)), None
        self.norm, self.inner = nn.LayerNorm(8), nn.LayerNorm(4)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        if self.mesh is not None:
            x = DTensor.from_local(x, self.mesh, [Replicate()], run_check=False)
        x = self.norm(x)
        x = x if self.mesh is None else x.full_tensor()
        return self.down(self.inner(self.up(x + self.position).unflatten(1, (-1, 4))).flatten(1).tanh())


def _blocks(mesh=None):
    from transformers.distributed.tensor_parallel import ReplicatedWithGradAllReduce

    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    for block in () if mesh is None else model:
        plan = {"norm": SequenceParallel(sequence_dim=0), "up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, mesh, plan).mesh = mesh
        ReplicatedWithGradAllReduce().install_forward(block.inner, mesh)
    return model


def _in_an_order_of_this_ranks_own(*args):
    """torch keeps a layer's weights in a set, whose order follows their addresses."""
    found = get_param_groups(*args)
    for group in found:
        group["params"] = sorted(
            group["params"], key=lambda node: node.variable.place, reverse=bool(dist.get_rank() % 2)
        )
    return found


@mock.patch("torch.distributed.pipelining._backward.get_param_groups", _in_an_order_of_this_ranks_own)
def _check_split_backward():
    mesh, whole = mesh_of(pp=1, dp=2, tp=2), _blocks()
    batches = torch.randn(2, 2, 8, 8)  # by replica: the inputs and the targets
    for inputs, targets in batches:
        for x, target in zip(inputs.chunk(2), targets.chunk(2), strict=True):
            (F.mse_loss(whole(x), target) / 4).backward()
    for options, was_frozen in (({}, False), ({"shard_params": True}, False), ({}, True)):
        model, group = _blocks(mesh["tp"]), mesh["pp"].get_group()
        stages = [PipelineStage(m, n, 2, torch.device("cpu"), group=group) for n, m in enumerate(model)]
        model[1].norm.requires_grad_(not was_frozen)
        optimizer, (x, target) = adam(model, mesh, **options), batches[mesh["dp"].get_local_rank()]
        model[1].norm.requires_grad_()
        for place, param in enumerate(model.parameters()):
            param.place = place
        ScheduleInterleavedZeroBubble(stages, 2, F.mse_loss).step(x, target=target)
        optimizer.step()
        actual = {name: optimizer.full_state(p)["exp_avg"] * 10 for name, p in model.named_parameters()}
        torch.testing.assert_close(actual, {name: p.grad for name, p in whole.named_parameters()})
        optimizer.check_replicas()


def test_a_split_backward_sums_each_kind_of_gradient_over_tensor_ranks_and_replicas(ranks):
    ranks.run(4, _check_split_backward)


def _check_unequal_replicas():
    mesh = mesh_of(pp=2, tp=2)
    grads = torch.randn(2, 4, 3)
    grad = grads[mesh["pp"].get_local_rank()]
    if mesh["pp"].get_local_rank():  # the other stage has no DTensor, so its two ranks count as replicas
        grad = distribute_tensor(grad, mesh["tp"], [Shard(0)])
    param = nn.Parameter(0 * grad)
    optimizer = fd.DistributedAdam([param], kernels="torch", pipeline_group=mesh["pp"].get_group())
    param.grad = grad
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, grads.norm())


def test_the_norm_is_right_if_stages_have_different_numbers_of_replicas(ranks):
    ranks.run(4, _check_unequal_replicas)


def _check_head():
    pp, dp, _ = groups()
    whole = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 11))
    stage = whole[2:] if pp.rank() else whole[:2]
    options = {"model": stage, "process_group": dp, "pipeline_group": pp, "kernels": "torch"}
    for first_kind in (fd.DistributedMuon, fd.DistributedAdam):
        optimizer = (fd.DistributedMuon if pp.rank() else first_kind)(stage.parameters(), **options)
        if isinstance(optimizer, fd.DistributedMuon):
            (muon,) = (group for group in optimizer.param_groups if group["algorithm"] == "muon")
            assert list(map(id, muon["params"])) == [id(whole[1 + pp.rank()].weight)]


def test_muon_finds_the_head_on_a_stage_without_the_embedding(ranks):
    ranks.run(4, _check_head)


def _check_stages_are_no_replicas():
    pipeline = Pipeline("GPipe", whole_model())
    optimizer = fd.DistributedAdam(pipeline.modules.parameters(), **ADAM, kernels="torch")
    stage = pipeline.stages[0]
    stage.num_stages, stage.stage_index = 1, 0  # so that no rank awaits another
    stage.has_backward, stage.chunks = True, 1
    stage.fwd_cache[0] = (output := stage.submod(torch.randn(4, 32)),), []
    with pytest.raises(RuntimeError) as error:
        stage.backward_one_chunk(0, loss=output.sum())
    assert isinstance(error.value.__cause__, fd.ConfigError)
    assert "Pass it pipeline_group=" in str(error.value.__cause__)
    optimizer.zero_grad()


def test_stages_of_one_shape_are_not_averaged_as_replicas(ranks):
    ranks.run(4, _check_stages_are_no_replicas)


def _check_buffer():
    model, table = nn.Linear(4, 4), torch.arange(2.0 * dist.get_world_size())
    model.register_buffer("table", distribute_tensor(table, mesh_of(dp=4), [Shard(0)]))
    fd.DistributedAdam(model.parameters(), model=model, kernels="torch")
    assert torch.equal(model.table.full_tensor(), table)


def test_a_buffer_that_is_sharded_over_the_data_parallel_ranks_keeps_its_values(ranks):
    ranks.run(4, _check_buffer)
