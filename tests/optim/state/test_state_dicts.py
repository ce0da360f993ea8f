"""`state_dict()`, `full_state_dict()` and `load_state_dict()`."""

import io
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from tests import internals
from tests.models import Zoo, build, loss_of, mlp, train
from tests.oracle import Oracle, assert_same_snapshots, rank, snapshot


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def own_shard(optimizer):
    with pytest.warns(UserWarning, match=r"only this rank's part.*save_checkpoint"):
        return through_a_file(optimizer.state_dict())


def restore_in_either_order(kind, **options):
    model, optimizer = build(Zoo, **options)
    train(model, optimizer, 3)
    state = own_shard(optimizer) if kind == "shard" else optimizer.full_state_dict()
    saved = through_a_file([model.state_dict(), state])
    then = snapshot(model, optimizer)
    train(model, optimizer, 2, first=3)
    for order in itertools.permutations(range(2)):
        resumed = build(Zoo, seed=1, lr=1.0, **options)
        train(*resumed, 1)
        for which in order:
            resumed[which].load_state_dict(saved[which])
        assert_same_snapshots(snapshot(*resumed), then)
        train(*resumed, 2, first=3)
        assert_same_snapshots(snapshot(*resumed), snapshot(model, optimizer))


@pytest.mark.parametrize(
    ("kind", "precision", "recipe"),
    [
        ("shard", "full", "current"),
        ("shard", "balanced", "mxfp8"),
        ("shard", "compact", "delayed"),
        ("full", "full", "delayed"),
        ("full", "balanced", "blockwise"),
        ("full", "compact", "current"),
    ],
)
def test_model_and_optimizer_restore_bit_for_bit_in_either_order(ranks, kind, precision, recipe):
    ranks.run(2, restore_in_either_order, kind=kind, precision=precision, recipe=recipe)


def restore_after_an_edit(kind, forward):
    model, optimizer = build()
    train(model, optimizer, 2)
    for param in model.parameters():
        param.data.mul_(0.93)
    if forward:  # which rounds the edit
        loss_of(model, 0)
    state = own_shard(optimizer) if kind == "shard" else optimizer.full_state_dict()
    saved = through_a_file([model.state_dict(), state])
    train(model, optimizer, 1, first=2)
    for order in itertools.permutations(range(2)):
        resumed = build(seed=1)
        for which in order:
            resumed[which].load_state_dict(saved[which])
        train(*resumed, 1, first=2)
        assert_same_snapshots(snapshot(*resumed), snapshot(model, optimizer))


@pytest.mark.parametrize(("kind", "forward"), [("shard", False), ("full", True)])
def test_a_save_between_an_edit_and_the_next_step_restores_in_either_order(ranks, kind, forward):
    restore_after_an_edit("full", forward)
    ranks.run(2, restore_after_an_edit, kind=kind, forward=forward)


def two_groups(named):
    params = list(dict(named).values())
    return [
        {"params": params[:3], "lr": 0.02, "betas": (0.5, 0.8)},
        {"params": params[3:], "weight_decay": 1},
    ]


def move_to_and_from_adamw():
    model = mlp()
    oracle = Oracle(model, two_groups)

    def step_both(step):
        oracle.observe(loss_of(model, step)).backward()
        oracle.step()
        optimizer.step()
        optimizer.zero_grad()

    for step in range(2):
        oracle.observe(loss_of(model, step))
        oracle.step()
        model.load_state_dict(oracle.masters)
    params = list(model.parameters())
    groups = [{"params": params[:3]}, {"params": params[3:]}]
    optimizer = fd.DistributedAdam(groups, model=model, kernels="torch", bucket_cap_mb=0.004)
    optimizer.load_state_dict(through_a_file(oracle.optimizer.state_dict()))
    step_both(2)
    oracle.check(optimizer)

    # AdamW carries our masters along without updating them, so they must not come back.
    oracle.optimizer = torch.optim.AdamW(two_groups(oracle.masters), lr=9.0)
    oracle.optimizer.load_state_dict(through_a_file(optimizer.full_state_dict()))
    step_both(3)
    optimizer.load_state_dict(oracle.optimizer.state_dict())
    step_both(4)
    for state in oracle.optimizer.state.values():
        del state["master"]
    oracle.check(optimizer)


def test_state_moves_to_and_from_adamw(ranks):
    ranks.run(3, move_to_and_from_adamw)


def load_the_wrong_shard():
    model, optimizer = build()
    train(model, optimizer, 1)
    shards = [None, None]
    dist.all_gather_object(shards, own_shard(optimizer))
    train(model, optimizer, 1)
    later, before = own_shard(optimizer), snapshot(model, optimizer)
    with pytest.raises(fd.ConfigError, match=r"is shard 0 of 2.*each rank's own"):
        optimizer.load_state_dict(shards[0])
    with pytest.raises(fd.RankMismatchError, match=r"at step 1.*at step 2"):
        optimizer.load_state_dict(later if rank() else shards[0])
    assert_same_snapshots(snapshot(model, optimizer), before)
    other_model, other_buckets = build(bucket_cap_mb=1)
    other_buckets.load_state_dict(later)
    assert_same_snapshots(snapshot(other_model, other_buckets), before)
    mixed = own_shard(other_buckets)
    with pytest.raises(fd.ConfigError, match="does not make up"):
        optimizer.load_state_dict(later if rank() else mixed)
    file = io.BytesIO()
    torch.save(later, file)
    return file.getvalue()


def test_a_shard_loads_only_where_it_belongs(ranks):
    first, _ = ranks.run(2, load_the_wrong_shard)
    with pytest.raises(fd.ConfigError, match="shard 0 of 2"):
        build()[1].load_state_dict(torch.load(io.BytesIO(first)))


def save_on_the_first_rank():
    model, optimizer = build()
    for step in range(3):
        train(model, optimizer, 1, first=step)
        if rank() == 0:
            assert own_shard(optimizer)["state"]
    with pytest.raises(fd.RankMismatchError, match=r"full_state_dict\(\).*others called step\(\)"):
        train(model, optimizer, 1) if rank() else optimizer.full_state_dict()


def test_the_local_dict_needs_no_other_rank_and_the_full_one_says_that_it_does(ranks):
    ranks.run(2, save_on_the_first_rank)


def load_one_ranks_state(saved):
    model, optimizer = build(seed=1)
    optimizer.load_state_dict(saved[0])
    assert_same_snapshots(snapshot(model, optimizer), saved[1])


def test_one_ranks_state_is_whole_and_loads_anywhere(ranks):
    model, optimizer = build()
    train(model, optimizer, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        saved = optimizer.state_dict()
    ranks.run(2, load_one_ranks_state, saved=(saved, snapshot(model, optimizer)))


def test_no_buffer_moves(tmp_path):
    def addresses():
        holders = [bucket.shard for bucket in internals.buckets(optimizer)] + [w.fp8 for w in weights]
        flat = [value for holder in holders for value in vars(holder).values()]
        flat += [slot for bucket in internals.buckets(optimizer) for slot in bucket.shard.state]
        return [t.data_ptr() for t in (*flat, lr, model[0].bias) if isinstance(t, torch.Tensor)]

    lr = torch.tensor(0.01)
    model, optimizer = build(recipe="delayed", lr=lr)
    weights = [model[0].weight, model[2].weight]
    before = addresses()
    train(model, optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.load_state_dict(optimizer.full_state_dict())
    fd.save_checkpoint(tmp_path, model, optimizer)
    fd.load_checkpoint(tmp_path, model, optimizer)
    assert addresses() == before and len(before) > 20 and optimizer.param_groups[0]["lr"] is lr


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved.pop("state"), "not an optimizer's state dict"),
        (lambda saved: saved["fp8_distopt"].update(format=2), "format 2.*Upgrade"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"\[9\] parameters.*\[10\]"),
        (lambda saved: saved["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda saved: saved["param_groups"][0].update(decoupled_weight_decay=False), "decoupled"),
        (lambda saved: saved["param_groups"][0].pop("betas"), "no 'betas'"),
        (lambda saved: saved["state"][9].pop("exp_avg"), "'7.bias' has no 'exp_avg'"),
        (lambda saved: saved["state"][9].update(exp_avg_sq=torch.zeros(8)), r"'7.bias' has shape \(7,\)"),
    ],
)
def test_a_bad_state_dict_is_named_and_changes_nothing(spoil, message):
    model, optimizer = build()
    saved = optimizer.full_state_dict()
    spoil(saved)
    train(model, optimizer, 1)
    before = snapshot(model, optimizer)
    with pytest.raises(fd.ConfigError, match=message):
        optimizer.load_state_dict(saved)
    assert_same_snapshots(snapshot(model, optimizer), before)
