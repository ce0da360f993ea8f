"""Layers, views and edits that reach a sharded weight by another road than a plain operator."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from tests.optim.sharded.twins import Lm, assert_twins_agree, build, loss_of, tokens, train
from tests.oracle import rank


def shallow(seed):
    return Lm(seed, depth=1)


def assert_layer_agrees(layer, forward, **options):
    def make(seed):
        torch.manual_seed(seed)
        return layer()

    def program(model, optimizer):
        torch.manual_seed(rank())
        (loss := forward(model)).backward()
        optimizer.step()
        return [loss.detach()]

    assert_twins_agree(program, make=make, **{"recipe": None} | options)


def complex_views():
    assert_layer_agrees(
        lambda: nn.ParameterList(torch.randn(8, 8, 2) for _ in range(2)),
        lambda pair: (torch.view_as_complex(pair[0]) * torch.view_as_complex(pair[1]).conj()).imag.sum(),
    )


def parameter_as_the_input_of_an_fp8_layer():
    def layer():  # the two large buckets take turns in one buffer
        model = nn.Sequential(nn.Linear(128, 128, bias=False), *(nn.Linear(16, 16) for _ in range(40)))
        model.queries = nn.Parameter(torch.randn(64, 128))
        return model

    assert_layer_agrees(layer, lambda model: model[0](model.queries).sin().sum(), recipe="current")


def recurrent_layer():
    assert_layer_agrees(lambda: nn.GRU(8, 8), lambda layer: layer(torch.randn(2, 8))[0].sum())
    layer = nn.GRU(8, 8)
    for shard_params in (True, False):
        fd.DistributedAdam(layer.parameters(), model=layer, kernels="torch", shard_params=shard_params)
        assert (type(layer.weight_hh_l0) is nn.Parameter) != shard_params


def sparse_tensor_of_a_weight():
    model, _optimizer = build(None, shard_params=True)
    row = model.positions.detach()[0]
    sparse = torch.sparse_coo_tensor(torch.arange(64)[None], row, (64,), check_invariants=False)
    loss_of(model, 0)  # other buckets take the pool
    assert torch.equal(sparse.to_dense(), row)


def parameter_made_of_a_slice():
    model, _optimizer = build(None, shallow, shard_params=True)
    for view in (model.embedding.weight.detach()[5:14], model.embedding.weight.detach()[:, :8]):
        param = nn.Parameter(view)
        fd.DistributedAdam([param], kernels="torch", shard_params=True)
        assert torch.equal(param, view)


def edits_of_a_kept_bucket_that_one_rank_has_freed():
    def free_on_rank_zero(model, optimizer):
        loss = loss_of(model, 0)
        if rank() == 0:
            torch.autograd.grad(loss, model.positions)
        optimizer.wait_for_readers()

    def program(model, optimizer):
        free_on_rank_zero(model, optimizer)
        model.positions.data.mul_(0.5)
        halved = model.positions.detach().clone()
        free_on_rank_zero(model, optimizer)
        with optimizer.gathered_params("positions"):
            model.positions.data.mul_(0.5)
        return [halved, model(tokens(0)).detach()]

    assert_twins_agree(program, make=shallow, recipe=None, sharded={"keep_for_backward": True})


def assignment_by_rank_zero():
    def program(model, optimizer):
        with optimizer.gathered_params(["positions", "blocks.0.up"]):
            for param in (model.positions, model.blocks[0].up.weight) if rank() == 0 else ():
                param.data = torch.full(param.shape, 0.25)
        return train(model, optimizer, steps=1, micro_batches=1)

    assert_twins_agree(program, make=shallow)


def step_inside_gathered_params():
    def program(model, optimizer):
        with optimizer.gathered_params():
            losses = train(model, optimizer, steps=1, micro_batches=1)
            losses += [loss_of(model, 1).detach()] if rank() == 0 else []
            dist.barrier()
        return losses

    assert_twins_agree(program, make=shallow, recipe=None)


def lost_writes_to_state_dicts():
    model = shallow(0)
    model.embedding.requires_grad_(False)
    trainable = [param for param in model.parameters() if param.requires_grad]
    optimizer = fd.DistributedAdam(trainable, model=model, kernels="torch", shard_params=True)
    for name in ("positions", "embedding.weight"):
        model.state_dict()[name].zero_()
        model.state_dict()
        with pytest.raises(fd.UsageError, match=f"entry of '{name}' was changed in place"):
            optimizer.step()


@pytest.mark.parametrize(
    "program",
    [
        complex_views,
        parameter_as_the_input_of_an_fp8_layer,
        recurrent_layer,
        sparse_tensor_of_a_weight,
        parameter_made_of_a_slice,
        edits_of_a_kept_bucket_that_one_rank_has_freed,
        assignment_by_rank_zero,
        step_inside_gathered_params,
        lost_writes_to_state_dicts,
    ],
)
def test_on_two_ranks(ranks, program):
    ranks.run(2, program)
