"""Tensor-parallel models on 2 x 2 ranks, against torch's optimizers in one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fp8_distopt as fd
from fp8_distopt.optim.buffers.param_table import ParamInfo
from tests.optim.parallel.dtensor_models import (
    ADAM,
    adam,
    assert_follows,
    backward,
    batch,
    both_backward,
    full,
    mesh_of,
    twins,
)

UNEVEN = {"hidden": 67, "tokens": 47}


def follow_adamw(mesh, sizes, steps=3, torch_clips=False, **options):
    model, whole = twins(mesh, **sizes)
    optimizer = adam(model, mesh, max_grad_norm=None if torch_clips else 0.5, **options)
    reference = torch.optim.AdamW(whole.parameters(), **ADAM)
    for step in range(steps):
        for part in (2 * step, 2 * step + 1):
            both_backward(model, whole, mesh, part)
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
        assert norm > 0.5
        if torch_clips:
            torch.testing.assert_close(full(nn.utils.clip_grad_norm_(model.parameters(), 0.5)), norm)
            norm = torch.tensor(0.5)
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        torch.testing.assert_close(optimizer.grad_norm, norm, msg=lambda text: f"The norm differs. {text}")
    assert_follows(model, whole)
    optimizer.check_replicas()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        state = optimizer.full_state(ours)
        torch.testing.assert_close(state["exp_avg"], reference.state[theirs]["exp_avg"])
        assert torch.equal(state["master"], full(ours)) and state["step"] == steps


def check_adamw():
    mesh = mesh_of(dp=2, tp=2)
    follow_adamw(mesh, UNEVEN)
    counts_all = mock.patch.object(ParamInfo, "in_norm", True)
    with counts_all, pytest.raises(AssertionError, match="The norm differs"):
        follow_adamw(mesh, UNEVEN, steps=1)


def test_tp2_dp2_follows_adamw_and_a_planted_double_count_does_not(ranks):
    ranks.run(4, check_adamw)


def check_other_layouts():
    mesh = mesh_of(dp=2, tp=2)
    follow_adamw(mesh, UNEVEN, torch_clips=True, shard_grads=True, process_group=None)
    follow_adamw(mesh, UNEVEN, shard_params=True, torch_clips=True)
    follow_adamw(mesh, UNEVEN, shard_size=1, process_group=mesh["dp"])
    follow_adamw(mesh_of(tp=2, dp=2), {}, process_group=None, transport="native")
    follow_adamw(mesh_of(dp=1, tp=4), UNEVEN, process_group=None, torch_clips=True)


@pytest.mark.slow
def test_other_layouts_follow_adamw(ranks):
    ranks.run(4, check_other_layouts)


def check_gradients(**options):
    mesh = mesh_of(dp=2, tp=2)
    model, whole = twins(mesh, **UNEVEN)
    for each in (model, whole):
        each.up.weight.requires_grad_(False)
    optimizer, reference = adam(model, mesh, **options), torch.optim.AdamW(whole.parameters(), **ADAM)

    def step():
        for each, net in ((optimizer, model), (reference, whole)):
            each.step()
            net.zero_grad()
        assert_follows(model, whole)

    for each in (model, whole):
        each.up.weight.requires_grad_()
        each.down.bias.requires_grad_(False)
    both_backward(model, whole, mesh, 0)
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        if theirs.grad is not None:
            assert isinstance(ours.grad, DTensor) == isinstance(ours, DTensor)
            torch.testing.assert_close(full(ours.grad), theirs.grad)
    step()

    both_backward(model, whole, mesh, 1)
    kept = model.head.weight.grad
    for each in (model, whole):
        each.up.weight.grad.clamp_(-0.01, 0.01)
        each.down.weight.grad = each.down.weight.grad * 3
        each.norm[1].weight.grad = None
        each.embed.weight.grad.zero_()
    torch.testing.assert_close(
        full(nn.utils.clip_grad_norm_(model.parameters(), 0.01, "inf")),
        nn.utils.clip_grad_norm_(whole.parameters(), 0.01, "inf"),
    )
    step()

    with torch.no_grad():
        for each in (model, whole):
            each.up.weight.mul_(0.5)
            each.load_state_dict({key: value + 0.01 for key, value in each.state_dict().items()})
    both_backward(model, whole, mesh, 2)
    with pytest.raises(fd.UsageError, match="earlier gradient"):
        kept.to_local().clone()
    step()

    # One rank's NaN, in a shard or in a copy that does not count, skips the step on all.
    for skipped, param in enumerate((model.up.weight, model.gain), 1):
        handle = param.register_hook(lambda grad: grad * (torch.nan if dist.get_rank() == 3 else 1.0))
        backward(model, batch(3, 0))
        handle.remove()
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.skipped_steps == skipped
    assert_follows(model, whole)

    # A gradient on one rank alone counts the step on all, as for an expert that only its tokens reach.
    before, loss = int(optimizer.full_state(model.head.weight)["step"]), model.head.weight.to_local().sum()
    if dist.get_rank() == 1:
        loss.backward()
    optimizer.step()
    assert optimizer.full_state(model.head.weight)["step"] == before + 1


@pytest.mark.parametrize("shard_params", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_reads_edits_freezing_and_skips_act_as_in_one_process(ranks, shard_params):
    ranks.run(4, check_gradients, shard_params=shard_params)


def check_muon():
    mesh = mesh_of(dp=2, tp=2)
    cases = [
        ((33, 20), Shard(0), {}),
        ((20, 33), Shard(1), {}),
        ((1, 24), Shard(0), {}),  # one shard is empty
        ((24, 16), Shard(0), {"split": (16, 4, 4)}),
        ((32, 16), _StridedShard(0, split_factor=2), {}),
        ((16, 16), Replicate(), {}),
        ((3, 32, 32), Shard(0), {"stacked": True}),
        ((4, 32, 32), Shard(2), {"stacked": True}),
    ]
    wholes = [nn.Parameter(torch.randn(shape)) for shape, _, _ in cases]

    def placed(values, case):
        return distribute_tensor(values.detach().clone(), mesh["tp"], [case[1]], src_data_rank=None)

    def muon(params, group):
        groups = [{"params": [p], "algorithm": "muon", **c[2]} for p, c in zip(params, cases, strict=True)]
        options = {"kernels": "torch", "ns_dtype": torch.float32, "process_group": group}
        return fd.DistributedMuon(groups, lr=0.1, **options)

    params = [nn.Parameter(placed(*pair)) for pair in zip(wholes, cases, strict=True)]
    alone = mesh_of(all=4, one=1)["one"].get_group()
    optimizer, reference = muon(params, mesh["dp"].get_group()), muon(wholes, alone)
    first = nn.Parameter(wholes[0].detach().clone())
    torchs = torch.optim.Muon([first], lr=0.1)
    for param, whole, case in zip(params, wholes, cases, strict=True):
        whole.grad = torch.randn_like(whole)
        param.grad = placed(whole.grad, case)
    first.grad = wholes[0].grad.clone()
    for each in (optimizer, reference, torchs):
        each.step()
    for param, whole in zip(params, wholes, strict=True):
        torch.testing.assert_close(full(param), whole.detach())
    torch.testing.assert_close(full(params[0]), first.detach(), atol=5e-3, rtol=0)  # it works in BF16
    torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm)


def test_muon_orthogonalizes_whole_matrices(ranks):
    ranks.run(4, check_muon)


def check_meshes():
    mesh = mesh_of(dp=2, tp=2)
    with_dp = [(mesh, [Replicate(), Shard(0)]), (mesh["tp"], [Shard(1)]), (mesh, [Replicate(), Replicate()])]
    square = mesh_of(unit=2, copy=2)
    nested = [(square, [Shard(0), Replicate()]), (square["copy"], [Shard(0)]), (square, [Shard(1), Shard(0)])]
    for cases, group in ((with_dp, mesh["dp"].get_group()), (nested, None)):
        grads = [torch.randn(5, 3) for _ in cases]
        params = [nn.Parameter(distribute_tensor(torch.zeros(5, 3), *case)) for case in cases]
        optimizer = fd.DistributedAdam(params, kernels="torch", process_group=group)
        for param, grad, case in zip(params, grads, cases, strict=True):
            param.grad = distribute_tensor(grad, *case)
        optimizer.step()
        torch.testing.assert_close(optimizer.grad_norm, torch.stack(grads).norm())


def test_the_norm_counts_each_element_once_on_meshes_of_two_dimensions(ranks):
    ranks.run(4, check_meshes)


def step_beside_an_uneven_shard(mesh):
    uneven = distribute_tensor(torch.zeros(3, 4096), mesh["tp"], [Shard(0)])
    params = [nn.Parameter(torch.zeros(8192)), nn.Parameter(uneven)]
    options = {"precision": "compact", "kernels": "torch", "process_group": mesh["dp"].get_group()}
    optimizer = fd.DistributedAdam(params, **options)
    torch.manual_seed(mesh["dp"].get_local_rank())
    params[0].grad = torch.randn(8192)
    optimizer.step()
    optimizer.check_replicas()


def check_one_layout():
    step_beside_an_uneven_shard(mesh := mesh_of(dp=2, tp=2))
    own_size = mock.patch.object(ParamInfo, "planned_numel", property(lambda info: info.param.numel()))
    with own_size, pytest.raises(fd.RankMismatchError, match="The replicas differ"):
        step_beside_an_uneven_shard(mesh)


def test_copies_stay_equal_in_low_precision_because_tensor_ranks_have_one_layout(ranks):
    ranks.run(4, check_one_layout)


def check_stages():
    mesh = mesh_of(pp=2, tp=2)
    grads = [[torch.randn(5, 3), torch.randn(4)], [torch.randn(6, 2), torch.randn(3)]]
    matrix, vector = grads[mesh["pp"].get_local_rank()]
    params = [nn.Parameter(distribute_tensor(0 * matrix, mesh["tp"], [Shard(0)])), nn.Parameter(0 * vector)]
    pipeline = mesh["pp"].get_group()
    optimizer = fd.DistributedAdam(params, kernels="torch", pipeline_group=pipeline, max_grad_norm=1.0)
    norm = torch.cat([grad.flatten() for pair in grads for grad in pair]).norm()
    for poison in (0, torch.nan if dist.get_rank() == 3 else 0):
        params[0].grad, params[1].grad = distribute_tensor(matrix, mesh["tp"], [Shard(0)]), vector + poison
        optimizer.step()
        torch.testing.assert_close(optimizer.full_state(params[1])["exp_avg"], 0.1 * vector / norm)
    assert optimizer.skipped_steps == 1


def test_clipping_and_skipping_span_tensor_ranks_and_stages(ranks):
    ranks.run(4, check_stages)


def check_setup():
    from torch.distributed import fsdp

    mesh = mesh_of(dp=2, tp=2)
    model = twins(mesh)[0]
    with pytest.raises(fd.ConfigError, match=r"sharded over data-parallel.*shard_params.*mesh\['dp'\]"):
        adam(model, mesh, process_group=dist.group.WORLD)
    with pytest.raises(fd.ConfigError, match="both in pipeline_group and in the DTensors' mesh"):
        adam(model, mesh, pipeline_group=mesh["tp"].get_group())
    flat = fsdp.FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
    for wrapped in (fsdp.fully_shard(nn.Linear(4, 4), mesh=mesh["dp"]), flat):
        with pytest.raises(fd.ConfigError, match=r"under FSDP.*shard_params=True"):
            fd.DistributedAdam(wrapped.parameters())

    plain = nn.Linear(4, 4)
    plain._tp_size = 2
    with pytest.raises(fd.ConfigError, match="none of its parameters is a DTensor"):
        adam(plain, mesh)

    by_hand = copy.deepcopy(model)
    by_hand.extra = nn.Parameter(torch.ones(1 + mesh["tp"].get_local_rank()))
    with pytest.raises(fd.RankMismatchError, match=r"'extra'.*make every sharded parameter a DTensor"):
        adam(by_hand, mesh)

    model.gain.data += dist.get_rank()
    with pytest.warns(UserWarning, match=r"differs between the tensor-parallel ranks.*'gain'"):
        optimizer = adam(model, mesh)
    assert model.gain.eq(1).all()
    model.gain.data += mesh["tp"].get_local_rank()
    with pytest.raises(fd.RankMismatchError, match=r"tensor-parallel ranks.*'gain'"):
        optimizer.check_replicas()


def test_a_wrong_setup_gets_an_error_that_names_the_fix(ranks):
    ranks.run(4, check_setup)
