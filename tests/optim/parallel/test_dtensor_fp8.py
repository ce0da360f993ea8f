"""FP8 weights inside DTensors, and DTensors under `shard_params`."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8_distopt as fd
from fp8_distopt.fp8 import module as fp8_module
from fp8_distopt.runtime.dtensors import local_tensor
from tests.optim.parallel.dtensor_models import Net, adam, backward, batch, full, mesh_of, parallelize, twins
from tests.oracle import assert_is_cast_of, assert_same_bits, assert_same_snapshots


def in_fp8(model):
    return {name for name, p in model.named_parameters() if isinstance(local_tensor(p), fd.Fp8Weight)}


def train(model, optimizer, mesh, steps=2):
    losses = []
    for step in range(steps):
        losses += [backward(model, batch(2 * step + part, mesh["dp"].get_local_rank())) for part in range(2)]
        optimizer.step()
        optimizer.zero_grad()
    masters = {
        name: optimizer.full_state(p)["master"] for name, p in model.named_parameters() if p.requires_grad
    }
    return masters | {"losses": torch.stack(losses), "norm": optimizer.grad_norm}


def check_layers():
    """No block of MXFP8 crosses a shard, so the layers' operands are those of one process."""
    mesh = mesh_of(dp=2, tp=2)
    whole = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 32))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = fd.convert_to_fp8(parallelize_module(copy.deepcopy(whole), mesh["tp"], plan), "mxfp8")
    fd.convert_to_fp8(whole, "mxfp8")
    inputs, results = torch.randn(32, 32), []
    for each in (model, whole):
        (y := each(x := inputs.clone().requires_grad_())).square().sum().backward()
        results.append([y.detach(), x.grad, *(full(param.grad) for param in each.parameters())])
    torch.testing.assert_close(*results)

    model.zero_grad()
    optimizer = adam(model, mesh)
    with mock.patch(
        "fp8_distopt.optim.grads.hooks.local_values", wraps=lambda g, _: local_tensor(g)
    ) as copied:
        model(inputs).square().sum().backward()
    assert copied.call_count == 3  # the biases: the matmuls write into the buckets themselves
    torch.testing.assert_close([full(param.grad) for param in model.parameters()], results[1][2:])
    del optimizer


def test_parallel_fp8_layers_give_the_results_of_whole_ones(ranks):
    ranks.run(4, check_layers)


def check_conversion():
    mesh = mesh_of(dp=2, tp=2)
    after, whole = twins(mesh, tokens=64)
    fd.convert_to_fp8(after)
    before = parallelize(fd.convert_to_fp8(copy.deepcopy(whole)), mesh)
    assert in_fp8(before) == in_fp8(after) == {f"{n}.weight" for n in ("mix", "norm.0", "up", "down", "head")}
    optimizers = [adam(model, mesh) for model in (before, after)]
    assert_same_bits(optimizers[0].full_state(before.down.weight)["master"], whole.down.weight)
    masters = train(after, optimizers[1], mesh, steps=1)
    assert_same_snapshots(train(before, optimizers[0], mesh, steps=1), masters)
    assert_is_cast_of(
        local_tensor(after.up.weight), masters["up.weight"].chunk(2)[mesh["tp"].get_local_rank()]
    )

    entries = after.state_dict()
    assert (
        isinstance(entries["up.weight"], DTensor) and type(local_tensor(entries["up.weight"])) is torch.Tensor
    )
    for assign in (False, True):
        after.load_state_dict(
            {key: value * 0 + assign + 0.3 for key, value in entries.items()}, assign=assign
        )
        optimizers[1].step()
        assert optimizers[1].full_state(after.up.weight)["master"].eq(assign + 0.3).all()
        assert in_fp8(after) == in_fp8(before)

    twin = copy.deepcopy(before).bfloat16()
    assert (
        in_fp8(twin) == in_fp8(before)
        and twin.up.weight.dtype == twin.up.weight.to_local().dtype != torch.float32
    )
    values = full(before.up.weight)
    assert not in_fp8(fd.convert_from_fp8(before)) and torch.equal(full(before.up.weight), values)

    # The head's 48 rows fit FP8, and its shards of 24 do not.
    assert "head.weight" not in in_fp8(fd.convert_to_fp8(twins(mesh)[0]))
    with mock.patch.object(fp8_module.logger, "warning") as warn:
        model = parallelize(fd.convert_to_fp8(Net()), mesh)
    assert type(model.head) is nn.Linear and warn.call_count == 1


@pytest.mark.slow
def test_converting_before_or_after_parallelizing_trains_alike(ranks):
    ranks.run(4, check_conversion)


def check_bits(cases):
    mesh = mesh_of(dp=2, tp=2)
    for recipe, precision, kind in cases:
        results = []
        for option in ("shard_grads", "shard_params"):
            model = twins(mesh, hidden=64 if recipe else 67, tokens=131)[0]  # some shards are uneven
            if recipe:
                fd.convert_to_fp8(model, recipe)
            model.down.weight.requires_grad_(kind is fd.DistributedMuon)  # it is left out of the optimizer
            optimizer = kind(
                [(name, param) for name, param in model.named_parameters() if param.requires_grad],
                lr=1e-2,
                model=model,
                kernels="torch",
                precision=precision,
                bucket_cap_mb=0.02,
                max_grad_norm=0.5,
                **{option: True},
            )
            results.append(train(model, optimizer, mesh))
            results[-1] |= {f"entry of {key}": full(value) for key, value in model.state_dict().items()}
            results[-1] |= {"held": optimizer.memory_report()}
            for param in model.parameters():
                if getattr(param, "placements", (Replicate(),)) == (Replicate(),):
                    own = local_tensor(param).detach().clone()
                    dist.broadcast(first := own.clone(), group=mesh["tp"].get_group(), group_src=0)
                    assert_same_bits(own, first)
        held = [result.pop("held")["held"] for result in results]
        assert held[1]["weights"] < held[0]["weights"]
        assert_same_snapshots(*results)


@pytest.mark.slow
def test_shard_params_gives_the_bits_of_shard_grads_and_copies_stay_equal(ranks):
    cases = [(None, "compact", fd.DistributedMuon), ("current", "full", fd.DistributedAdam)]
    cases += [("delayed", "balanced", fd.DistributedMuon), ("blockwise", "compact", fd.DistributedAdam)]
    ranks.run(4, check_bits, cases=[*cases, ("mxfp8", "balanced", fd.DistributedAdam)])


def check_edits():
    mesh = mesh_of(dp=2, tp=2)
    model = fd.convert_to_fp8(twins(mesh)[0])
    optimizer = adam(model, mesh, shard_params=True)
    with optimizer.gathered_params(), torch.no_grad():
        if mesh["dp"].get_local_rank() == 0:
            model.up.weight.fill_(0.25)
            model.embed.weight.fill_(0.5)
        if dist.get_rank() == 0:
            model.gain.fill_(2)
    assert full(model.up.weight).eq(0.25).all() and full(model.embed.weight).eq(0.5).all()
    assert model.gain.eq(2).all()
    model.state_dict()["embed.weight"].zero_()
    with pytest.raises(fd.UsageError, match=r"entry of 'embed\.weight' was changed"):
        optimizer.step()


@pytest.mark.slow
def test_edits_of_sharded_dtensors_reach_all_ranks(ranks):
    ranks.run(4, check_edits)
