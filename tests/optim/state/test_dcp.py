"""`torch.distributed.checkpoint` (DCP) and its state-dict helpers."""

import copy
import functools
import itertools
import math
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.utils._pytree import tree_map_only

import fp8_distopt as fd
from fp8_distopt.optim.state.shard_tensor import StateShard
from tests.models import TINY_BUCKETS, Zoo, build, loss_of, mlp, train
from tests.optim.state.test_state_dicts import through_a_file
from tests.oracle import Oracle, assert_same_bits, assert_same_snapshots, rank, snapshot
from tests.tiers import slow

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class App:
    """The `Stateful` wrapper that DCP's users write."""

    def __init__(self, model, optimizers, **options):
        self.both, self.options = (model, optimizers), StateDictOptions(**options)

    def state_dict(self):
        return dict(zip("mo", get_state_dict(*self.both, options=self.options), strict=True))

    def load_state_dict(self, state):
        set_state_dict(
            *self.both, model_state_dict=state["m"], optim_state_dict=state["o"], options=self.options
        )


def without_our_warnings(function):
    @functools.wraps(function)
    def wrapper(**arguments):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="fp8_distopt")
            return function(**arguments)

    return wrapper


def everything(model, optimizer):
    """A snapshot, with the counters, the learning rate and the amax histories."""
    histories = optimizer.full_state_dict()["fp8_distopt"]["fp8"]
    found = {f"{i}/{name}": part for i, fp8 in histories.items() for name, part in fp8["parts"].items()}
    found |= {"skipped": optimizer.skipped_steps, "norm": optimizer.grad_norm}
    return snapshot(model, optimizer) | found | {"lr": torch.tensor(optimizer.param_groups[0]["lr"])}


def trained(make=Zoo, **options):
    model, optimizer = build(make, **options)
    (loss_of(model, 0) * math.nan).backward()
    optimizer.step()
    optimizer.zero_grad()
    train(model, optimizer, 2)
    return model, optimizer


def fresh(make=Zoo, **options):
    return build(make, seed=1, lr=1.0, **options)


@without_our_warnings
def save_and_resume(folder, helper, **options):
    original, resumed = trained(**options), fresh(**options)
    dcp.save({"app": App(*original, **helper)}, checkpoint_id=folder)
    saved = everything(*original)
    assert saved["skipped"] == 1 and saved["first.weight/step"] == 2
    dcp.load({"app": App(*resumed, **helper)}, checkpoint_id=folder)
    assert_same_snapshots(everything(*resumed), saved)
    for both in (original, resumed):
        train(*both, 1, first=2)
    assert_same_snapshots(everything(*resumed), everything(*original))
    return saved


@without_our_warnings
def load_elsewhere(folder, helper, saved, **options):
    loaded = fresh(**options)
    dcp.load({"app": App(*loaded, **helper)}, checkpoint_id=folder)
    assert_same_snapshots(everything(*loaded), saved)


FLAT = {"flatten_optimizer_state_dict": True}


@pytest.mark.parametrize(
    ("helper", "precision", "recipe"),
    [
        ({}, "compact", "delayed"),
        (FLAT | {"cpu_offload": True}, "balanced", "mxfp8"),
        *slow(
            ({}, "full", "blockwise"),
            (FLAT, "compact", "delayed"),
            ({"cpu_offload": True}, "compact", "mxfp8"),
            ({"full_state_dict": True}, "compact", "current"),
        ),
    ],
)
def test_a_resume_is_bit_equal_and_the_state_loads_on_any_ranks(ranks, tmp_path, helper, precision, recipe):
    options = {"folder": tmp_path, "helper": helper, "precision": precision, "recipe": recipe}
    saved, _ = ranks.run(2, save_and_resume, **options)
    load_elsewhere(saved=saved, bucket_cap_mb=1, **options)
    ranks.run(3, load_elsewhere, saved=saved, bucket_cap_mb=0.01, **options)


@without_our_warnings
def save_during_a_swap_and_after_an_edit(folder):
    original, resumed = trained(mlp), fresh(mlp)
    before, kept = everything(*original), [param.data for param in original[0].parameters()]
    for param in original[0].parameters():
        param.data = torch.full(param.shape, 0.3)
    App(*original).state_dict()
    App(*original, full_state_dict=True).state_dict()
    for param, data in zip(original[0].parameters(), kept, strict=True):
        param.data = data
    assert_same_snapshots(everything(*original), before)

    for param in original[0].parameters():
        param.data.mul_(0.999)
    dcp.save({"app": App(*original)}, checkpoint_id=folder)
    dcp.load({"app": App(*resumed)}, checkpoint_id=folder)
    for both in (original, resumed):
        train(*both, 1, first=2)
    assert_same_snapshots(everything(*resumed), everything(*original))


def test_a_save_keeps_swapped_out_weights_and_holds_edits(ranks, tmp_path):
    ranks.run(2, save_during_a_swap_and_after_an_edit, folder=tmp_path)


@without_our_warnings
def save_replicas_and_load_in_a_subgroup(folder):
    original = trained(shard_size=2, precision="compact")
    dcp.save({"app": App(*original)}, checkpoint_id=folder)
    saved, group = everything(*original), dist.new_group([1, 2, 3])
    if rank():
        loaded = fresh(process_group=group, precision="compact")
        dcp.load({"app": App(*loaded)}, checkpoint_id=folder, process_group=group)
        assert_same_snapshots(everything(*loaded), saved)
        whole = get_optimizer_state_dict(*loaded, options=StateDictOptions(full_state_dict=True))
        assert_same_bits(whole["state"]["first.weight"]["master"], saved["first.weight/master"])
    dist.barrier()


@pytest.mark.slow
def test_replicated_shards_and_subgroups(ranks, tmp_path):
    ranks.run(4, save_replicas_and_load_in_a_subgroup, folder=tmp_path)


@without_our_warnings
def save_in_the_background(folder):
    model, optimizer = trained(precision="compact")
    expected, group = everything(model, optimizer), dist.new_group()
    writers = {"default": None, "blocking": dcp.FileSystemWriter(folder / "blocking")}
    for name, writer in writers.items():
        state = {"app": App(model, optimizer)}
        pending = dcp.async_save(
            state, checkpoint_id=folder / name, storage_writer=writer, process_group=group
        )
        train(model, optimizer, 1)
        pending.result()
        dcp.load(state, checkpoint_id=folder / name)
        assert_same_snapshots(everything(model, optimizer), expected)
    sent = pickle.loads(ForkingPickler.dumps(App(model, optimizer).state_dict()))  # as to a saving process
    dcp.save({"app": sent}, checkpoint_id=folder / "sent")
    return expected


def test_an_asynchronous_save_holds_the_state_at_its_call(ranks, tmp_path):
    saved, _ = ranks.run(2, save_in_the_background, folder=tmp_path)
    load_elsewhere(folder=tmp_path / "sent", helper={}, saved=saved, precision="compact")


@without_our_warnings
def gather_and_broadcast():
    options = {"precision": "compact", "recipe": "delayed"}
    original = trained(**options)
    expected = everything(*original)
    whole = App(*original, full_state_dict=True).state_dict()
    for name, record in whole["o"]["state"].items():
        for key in ("master", "exp_avg", "exp_avg_sq"):
            assert type(record[key]) is torch.Tensor
            assert_same_bits(record[key], expected[f"{name}/{key}"])
    first_only = App(*original, full_state_dict=True, cpu_offload=True).state_dict()
    assert bool(first_only["o"]) == (rank() == 0)
    flat = App(*original, full_state_dict=True, **FLAT).state_dict()
    for saved, helper in [
        (whole, {"full_state_dict": True}),
        (whole, {}),
        (flat, FLAT),
        (flat, {"full_state_dict": True}),
        (first_only, {"full_state_dict": True, "broadcast_from_rank0": True}),
    ]:
        loaded = fresh(bucket_cap_mb=1, **options)
        saved = through_a_file(saved)
        set_optimizer_state_dict(*loaded, saved["o"], options=StateDictOptions(**helper))
        weights = {name: tensor.contiguous() for name, tensor in saved["m"].items()}  # for torch's broadcast
        set_model_state_dict(loaded[0], weights, options=StateDictOptions(**helper))
        assert_same_snapshots(everything(*loaded), expected)
    with pytest.raises(fd.RankMismatchError, match=r"full_state_dict\(\)"):
        train(*original, 1) if rank() else App(*original, full_state_dict=True).state_dict()


def test_the_full_state_is_whole_and_loads_with_or_without_a_broadcast(ranks):
    ranks.run(2, gather_and_broadcast)


@without_our_warnings
def save_without_the_helpers(folder):
    model, optimizer = trained(precision="balanced")
    dcp.save({"m": model, "o": optimizer}, checkpoint_id=folder / "stateful")
    dcp.save({"m": model.state_dict(), "o": optimizer.state_dict()}, checkpoint_id=folder / "dicts")
    dcp.save({"o": optimizer}, checkpoint_id=folder / f"alone-{rank()}", no_dist=True)
    return everything(model, optimizer)


def test_the_optimizers_own_state_dict_reshards_and_converts_to_one_file(ranks, tmp_path):
    saved, _ = ranks.run(2, save_without_the_helpers, folder=tmp_path)
    model, optimizer = fresh(precision="balanced")
    dcp.load({"m": model, "o": optimizer}, checkpoint_id=tmp_path / "dicts")
    assert_same_snapshots(everything(model, optimizer), saved)

    dcp_to_torch_save(tmp_path / "stateful", tmp_path / "file")
    state, (model, optimizer) = torch.load(tmp_path / "file", weights_only=True), fresh(precision="balanced")
    model.load_state_dict(state["m"])
    optimizer.load_state_dict(state["o"])
    assert_same_snapshots(everything(model, optimizer), saved)

    with pytest.raises(dcp.CheckpointException, match="not all of the optimizer's ranks took part"):
        dcp.load({"o": optimizer}, checkpoint_id=tmp_path / "alone-0")


@without_our_warnings
def load_with_other_formats(folder):
    def contiguous(seed):
        return Zoo(seed).to(memory_format=torch.contiguous_format)

    original = trained(precision="compact", recipe="delayed")
    dcp.save({"app": App(*original)}, checkpoint_id=folder)
    saved = snapshot(*original)
    for recipe in ("blockwise", fd.DelayedScaling(history=2), None):
        loaded = fresh(contiguous, recipe=recipe)
        state = {"o": get_optimizer_state_dict(*loaded)}
        dcp.load({"app": state}, checkpoint_id=folder)
        set_optimizer_state_dict(*loaded, state["o"])
        for name, tensor in snapshot(*loaded).items():
            if name.endswith(("/master", "/exp_avg", "/exp_avg_sq", "/step")):
                assert_same_bits(tensor, saved[name])


def test_the_state_loads_under_another_precision_recipe_and_memory_order(ranks, tmp_path):
    ranks.run(2, load_with_other_formats, folder=tmp_path)


@without_our_warnings
def use_two_optimizers(folder):
    def two(seed, frozen=()):
        model = fd.convert_to_fp8(mlp(seed=seed))
        for layer in (6, *frozen):
            model[layer].requires_grad_(False)
        halves = model[:3].parameters(), model[3:].parameters()
        rates = (0.01 + seed, 0.02 + seed)
        options = {"bucket_cap_mb": TINY_BUCKETS, "kernels": "torch", "precision": "compact"}
        return model, [fd.DistributedAdam(p, lr, **options) for p, lr in zip(halves, rates, strict=True)]

    def state_of(optimizers):
        whole = [optimizer.full_state_dict() for optimizer in optimizers]
        return [(each["state"], each["param_groups"][0]["lr"]) for each in whole]

    model, optimizers = two(0)
    loss_of(model, 0).backward()
    for optimizer in optimizers:
        optimizer.step()
    for number, helper in enumerate([{}, FLAT, {"full_state_dict": True}]):
        helper = helper | {"ignore_frozen_params": True, "strict": False}
        dcp.save({"app": App(model, optimizers, **helper)}, checkpoint_id=folder / str(number))
        other, loaded = two(1, frozen=[7])
        other[7].requires_grad_(True)  # its optimizer has no state for it yet
        in_order = loaded[::-1] if helper.keys() >= FLAT.keys() else loaded  # only flat groups have names
        dcp.load({"app": App(other, in_order, **helper)}, checkpoint_id=folder / str(number))
        torch.testing.assert_close(state_of(loaded), state_of(optimizers), rtol=0, atol=0)


def test_several_optimizers_and_frozen_parameters(ranks, tmp_path):
    ranks.run(2, use_two_optimizers, folder=tmp_path)


@without_our_warnings
def move_to_and_from_adamw(folder):
    def step_both(step):
        oracle.observe(loss_of(model, step)).backward()
        oracle.step()
        optimizer.step()
        optimizer.zero_grad()

    dense = mlp()
    adamw = torch.optim.AdamW(dense.parameters(), lr=0.01)
    for step in range(2):
        dense(torch.full((1, 32), step + 1.0)).square().sum().backward()
        adamw.step()
        adamw.zero_grad()
    dcp.save({"app": App(dense, adamw)}, checkpoint_id=folder / "adamw")
    whole = copy.deepcopy(App(dense, adamw).state_dict())
    broadcast = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for source in ("folder", "rank 0"):
        model, optimizer = fresh(mlp, recipe=None)
        state = {"o": get_optimizer_state_dict(model, optimizer)}
        set_model_state_dict(model, whole["m"])  # so the masters in `state` are stale
        if source == "folder":
            dcp.load({"app": state}, checkpoint_id=folder / "adamw")
            set_optimizer_state_dict(model, optimizer, state["o"])
        else:
            set_optimizer_state_dict(model, optimizer, {} if rank() else whole["o"], options=broadcast)
        oracle = Oracle(dense)
        oracle.model = model
        oracle.optimizer.load_state_dict(copy.deepcopy(adamw.state_dict()))
        step_both(2)
        oracle.check(optimizer)

    dcp.save({"app": App(model, optimizer)}, checkpoint_id=folder / "ours")
    dcp.load({"app": App(dense, adamw)}, checkpoint_id=folder / "ours")
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        assert_same_bits(adamw.state[theirs]["exp_avg"], optimizer.full_state(ours)["exp_avg"])

    # AdamW carries our masters along without updating them, so they must not come back.
    full = App(model, optimizer, full_state_dict=True).state_dict()
    App(dense, adamw, full_state_dict=True).load_state_dict(full)
    dense(torch.ones(1, 32)).square().sum().backward()
    adamw.step()
    model.load_state_dict(dense.state_dict())
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(dense, adamw))
    assert_same_snapshots(model.state_dict(), dense.state_dict())
    assert optimizer.full_state(model[0].bias)["step"] == 4


def test_checkpoints_move_to_and_from_adamw(ranks, tmp_path):
    ranks.run(2, move_to_and_from_adamw, folder=tmp_path)


def handle_a_shard(folder):
    model, optimizer = trained(mlp, precision="compact")
    before, state = snapshot(model, optimizer), optimizer.state_dict()
    moved = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().clone(), state)
    torch.testing.assert_close(moved["state"], copy.deepcopy(state)["state"], rtol=0, atol=0)
    fd.save_checkpoint(folder, model, optimizer, state)
    for saved in (moved, fd.load_checkpoint(folder, model, optimizer)):
        train(model, optimizer, 1)
        optimizer.load_state_dict(saved)
        assert_same_snapshots(snapshot(model, optimizer), before)
    for record in state["state"].values():
        record["exp_avg"].mul_(2)
        record["exp_avg_sq"] = torch.zeros_like(record["exp_avg_sq"])
    optimizer.load_state_dict(state)
    edited = optimizer.full_state(model[0].weight)
    assert torch.equal(edited["exp_avg"], 2 * before["0.weight/exp_avg"]) and not edited["exp_avg_sq"].any()
    with pytest.raises(fd.UsageError, match=r"needs a whole tensor.*shard . of 2"):
        state["state"][0]["exp_avg"].sum()


def test_a_shard_can_be_copied_compared_and_edited_but_not_read_whole(ranks, tmp_path):
    ranks.run(2, handle_a_shard, folder=tmp_path)


def test_the_boxes_of_any_range_hold_exactly_its_elements():
    for order in [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)]:
        whole = torch.arange(12).view(2, 1, 3, 2).permute(order)
        for start, stop in itertools.combinations_with_replacement(range(13), 2):
            shard = StateShard(
                "k", "", whole.shape, whole.stride(), start, stop, {"k": torch.arange(start, stop)}
            )
            found = []
            for _, offsets, sizes in shard.boxes():
                box = whole[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]
                assert torch.equal(shard.view(offsets, sizes), box)
                found += box.flatten().tolist()
            assert sorted(found) == list(range(start, stop))
