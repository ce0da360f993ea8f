"""One truth per weight, whoever writes, moves or takes it."""

import copy
import gc
import io
import subprocess
import weakref

import pytest
import torch

import fp8_distopt as fd
from tests import internals
from tests.models import TINY_BUCKETS, Zoo, loss_of, mlp, train
from tests.oracle import assert_is_cast_of, assert_same_bits, assert_same_snapshots, snapshot
from tests.ranks import torchrun

on_1_and_3_ranks = pytest.mark.parametrize("size", [1, 3])


def build(model, **options):
    return fd.DistributedAdam(model.parameters(), model=model, bucket_cap_mb=TINY_BUCKETS, **options)


def masters(model, optimizer):
    return {
        name: optimizer.full_state(p)["master"] for name, p in model.named_parameters() if p.requires_grad
    }


def load_other_weights():
    for other in (Zoo(seed=1), fd.convert_to_fp8(Zoo(seed=1))):
        model = fd.convert_to_fp8(Zoo())
        optimizer = build(model)
        train(model, optimizer, 1)
        model.load_state_dict(other.state_dict())
        optimizer.param_groups[0]["lr"] = 0.0
        train(model, optimizer, 1)
        for name, master in masters(model, optimizer).items():
            loaded = other.state_dict()[name]
            assert torch.equal(master.to(loaded.dtype), loaded), name
            assert_is_cast_of(model.get_parameter(name), master)


@on_1_and_3_ranks
def test_loaded_weights_survive_a_step(ranks, size):
    ranks.run(size, load_other_weights)


def edit_weights():
    for model in (mlp(), mlp().bfloat16(), fd.convert_to_fp8(mlp())):
        optimizer = build(model)
        train(model, optimizer, 2)
        before = snapshot(model, optimizer)
        model.load_state_dict(model.state_dict())
        assert_same_snapshots(snapshot(model, optimizer), before)

        model[0].weight.data[20:22].fill_(0.125)
        model[2].weight.data = torch.full_like(model[2].weight, 0.5)
        torch.nn.init.zeros_(model[4].weight)
        optimizer.param_groups[0]["lr"] = 0.0
        train(model, optimizer, 1)
        after, expected = masters(model, optimizer), before["0.weight/master"]
        expected[20:22] = torch.where(before["0.weight"][20:22] == 0.125, expected[20:22], 0.125)
        assert_same_bits(after["0.weight"], expected)
        assert (after["2.weight"] == 0.5).all() and (after["4.weight"] == 0).all()
        for name, master in after.items():
            assert_is_cast_of(model.get_parameter(name), master)


@on_1_and_3_ranks
def test_an_edit_replaces_only_the_masters_it_touches(ranks, size):
    ranks.run(size, edit_weights)


def decay_by_hand():
    results = []
    for decay in (None, 1 - 1e-6):
        model = fd.convert_to_fp8(mlp())
        optimizer = build(model, lr=1e-4)
        for step in range(20):
            model[0].weight.grad = torch.ones(32, 32)
            optimizer.step()
            if decay and step % 2:
                model[0].weight.data.mul_(decay)
            elif decay:
                model[0].weight.data = model[0].weight.data * decay
        results.append(masters(model, optimizer)["0.weight"])
        assert_is_cast_of(model[0].weight, results[-1])
    torch.testing.assert_close(results[1], results[0] * decay**20, rtol=0, atol=1e-6)
    with pytest.warns(UserWarning, match="keeps being overwritten"):
        for _ in range(5):
            model[0].weight.data = torch.randn(32, 32)
            model[0].weight.grad = torch.ones(32, 32)
            optimizer.step()


@on_1_and_3_ranks
def test_small_writes_on_every_step_do_not_erase_small_updates(ranks, size):
    ranks.run(size, decay_by_hand)


def swap_in_an_average():
    for model in (mlp(), fd.convert_to_fp8(mlp())):
        optimizer = build(model)
        train(model, optimizer, 2)
        before, backups = snapshot(model, optimizer), [param.data for param in model.parameters()]
        for param in model.parameters():
            param.data = torch.ones(param.shape)
        assert (model[0].weight == 1).all()
        for param, backup in zip(model.parameters(), backups, strict=True):
            param.data = backup
        assert_same_snapshots(snapshot(model, optimizer), before)
        assert_is_cast_of(model[0].weight, before["0.weight/master"])


@on_1_and_3_ranks
def test_weights_swapped_out_through_data_come_back_whole(ranks, size):
    ranks.run(size, swap_in_an_average)


def test_a_rebound_parameter_keeps_training():
    model = mlp()
    optimizer = build(model)
    model[0].bias.data = torch.zeros(32)
    train(model, optimizer, 1)
    assert model[0].bias.all()


def hand_over():
    model = fd.convert_to_fp8(mlp())
    old = build(model)
    assert_same_snapshots(masters(model, old), mlp().state_dict())
    train(model, old, 2)
    trained = masters(model, old)["2.weight"]
    new = fd.DistributedAdam(model.parameters(), model=model)
    assert_same_bits(masters(model, new)["2.weight"], trained)
    with pytest.raises(fd.UsageError, match="newer optimizer"):
        old.step()
    del old, new
    gc.collect()
    assert type(model[0]._parameters) is dict
    newest = build(model)
    assert_same_bits(masters(model, newest)["2.weight"], trained)
    train(model, newest, 1)
    assert not torch.equal(masters(model, newest)["2.weight"], trained)


@on_1_and_3_ranks
def test_a_new_optimizer_takes_over_and_loses_no_precision(ranks, size):
    ranks.run(size, hand_over)


def build_and_drop():
    model = fd.convert_to_fp8(Zoo())
    generations = []
    for _ in range(5):
        optimizer = build(model)
        train(model, optimizer, 1)
        tensors = [
            t for b in internals.buckets(optimizer) for t in (b.grads, b.shard.state[0], b.weights.buffer)
        ]
        generations.append([weakref.ref(tensor.untyped_storage()) for tensor in tensors])
        del optimizer, tensors
    gc.collect()
    assert not any(storage() for generation in generations[:-1] for storage in generation)
    assert not any(storage() for i, storage in enumerate(generations[-1]) if i % 3 != 2)
    loss_of(model, 0).backward()
    assert all(type(p.grad) is torch.Tensor for p in model.parameters() if p.requires_grad)


@on_1_and_3_ranks
def test_a_dropped_optimizer_frees_its_buffers_and_its_hooks(ranks, size):
    ranks.run(size, build_and_drop)


def test_a_model_that_holds_its_optimizer_is_collected():
    model = fd.convert_to_fp8(mlp())
    model.optimizer = build(model)
    train(model, model.optimizer, 1)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_parameters_lie_in_one_buffer_per_dtype_that_never_moves():
    model = fd.convert_to_fp8(Zoo())
    optimizer = fd.DistributedAdam(model.parameters())

    def stored():
        return [p.codes if isinstance(p, fd.Fp8Weight) else p for p in model.parameters() if p.numel()]

    kinds = {(t.dtype, t.requires_grad) for t in stored()}
    buffer = internals.components(optimizer).buffer
    flats = [weights.buffer for weights in (*(bucket.weights for bucket in buffer.buckets), *buffer.frozen)]
    holders = [
        [i for i, f in enumerate(flats) if 0 <= t.data_ptr() - f.data_ptr() < f.nbytes] for t in stored()
    ]
    assert len({holder for (holder,) in holders}) == len(kinds) == 8
    addresses = [t.data_ptr() for t in stored()]
    train(model, optimizer, 2)
    model.load_state_dict(Zoo(seed=3).state_dict())
    model.to("cpu")
    assert [t.data_ptr() for t in stored()] == addresses


def test_a_state_dict_saves_without_its_bucket_and_still_aliases_the_weights():
    model = mlp(width=256)
    optimizer = fd.DistributedAdam(model.parameters(), model=model)
    file = io.BytesIO()
    torch.save(model[0].state_dict(), file)
    assert file.tell() < 1.1 * model[0].weight.nbytes
    model.state_dict()["0.bias"].fill_(2.0)
    assert (optimizer.full_state(model[0].bias)["master"] == 2).all()


@pytest.mark.parametrize("fp8", [False, True])
def test_a_copy_of_the_model_trains_by_itself(fp8):
    model = fd.convert_to_fp8(mlp()) if fp8 else mlp()
    optimizer = build(model)
    train(model, optimizer, 1)
    before, twin = snapshot(model, optimizer), copy.deepcopy(model).bfloat16()
    train(twin, build(twin, lr=0.1), 2)
    assert not torch.equal(twin[0].weight, model[0].weight.bfloat16())
    assert_same_snapshots(snapshot(model, optimizer), before)


@pytest.mark.parametrize("fp8", [False, True])
def test_changing_the_dtype_under_the_optimizer_is_a_named_error(fp8):
    model = fd.convert_to_fp8(mlp()) if fp8 else mlp()
    optimizer = build(model)
    with pytest.raises(fd.UsageError, match=r"build.* the optimizer"):
        train(model.bfloat16(), optimizer, 1)


LEAVE_EARLY = """
import time, torch, torch.distributed as dist, fp8_distopt as fd
dist.init_process_group("gloo")
model = torch.nn.Linear(2048, 2048)
optimizer = fd.DistributedAdam(model.parameters(), lr=1.0, weight_decay=0, model=model)
before = model.weight.detach().clone()
model(torch.ones(2048)).sum().backward()
optimizer.step()
if dist.get_rank() == 0:
    time.sleep(2)
    torch.testing.assert_close(model.state_dict()["weight"], before - 1)
    print("whole")
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_rank_that_exits_first_still_delivers_its_shard(tmp_path):
    (script := tmp_path / "leave.py").write_text(LEAVE_EARLY)
    result = subprocess.run([*torchrun(2), script], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout.strip()) == (0, "whole"), result.stderr
