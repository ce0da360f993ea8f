"""Checkpoints with several optimizers, and loading with none."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import fp8_distopt as fd
from fp8_distopt.cli import main
from tests.models import TINY_BUCKETS, Zoo, build, loss_of, mlp, train
from tests.oracle import assert_is_cast_of, assert_same_bits, assert_same_snapshots, rank, snapshot
from tests.tiers import slow

FP8_PARTS = ("codes", "scale", "transposed_codes", "transposed_scale")


def save_a_zoo(folder, **options):
    model, optimizer = build(Zoo, **options)
    train(model, optimizer, 1)
    with torch.no_grad():
        model.first.weight.mul_(1 / 64)  # a delayed scale now differs from the master's own
    optimizer.param_groups[0]["lr"] = 1e-6
    train(model, optimizer, 1)
    fd.save_checkpoint(folder, model, optimizer, {"rank": rank()})
    if rank() == 1:  # alone, and while the other rank waits in another call
        assert fd.load_checkpoint(folder, Zoo(seed=1)) == {"rank": 0}
    return snapshot(model, optimizer)


@pytest.mark.parametrize(
    ("precision", "recipe"),
    [("compact", "delayed"), ("balanced", "mxfp8"), *slow(("full", "blockwise"), ("full", "current"))],
)
def test_a_model_alone_gets_the_masters_or_the_trained_codes(ranks, tmp_path, precision, recipe):
    saved, _ = ranks.run(2, save_a_zoo, folder=tmp_path, precision=precision, recipe=recipe)
    dense, converted = Zoo(seed=1), fd.convert_to_fp8(Zoo(seed=1), recipe)
    frozen = fd.convert_to_fp8(Zoo(seed=1).requires_grad_(False), recipe, frozen=True)
    other = fd.convert_to_fp8(Zoo(seed=1), "current" if recipe == "blockwise" else "blockwise")
    for model in (dense, converted, frozen, other):
        assert fd.load_checkpoint(tmp_path, model) == {"rank": 0}

    for name, tensor in dense.state_dict().items():
        assert_same_bits(tensor, saved.get(f"{name}/master", saved[name]).to(tensor.dtype))
    for model in (converted, frozen):
        assert_same_snapshots(model.state_dict(), {name: saved[name] for name in dense.state_dict()})
        for part in FP8_PARTS:
            if (tensor := getattr(model.first.weight, part)) is not None:
                assert_same_bits(tensor, saved[f"first.weight/{part}"])
    assert frozen.first.weight.fp8.master is None
    assert_is_cast_of(other.first.weight, saved["first.weight/master"])
    later = fd.DistributedAdam(converted.parameters(), kernels="torch")
    assert_same_bits(later.full_state(converted.first.weight)["master"], saved["first.weight/master"])


def test_a_model_alone_is_checked_first_and_its_optimizer_adopts_the_weights(tmp_path):
    model, optimizer = build()
    train(model, optimizer, 1)
    fd.save_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(fd.CheckpointError, match="another model"):
        fd.load_checkpoint(tmp_path, mlp(width=48))
    other, its_optimizer = build(seed=1)
    fd.load_checkpoint(tmp_path, other)
    for ours, theirs in zip(other.parameters(), model.parameters(), strict=True):
        state = its_optimizer.full_state(ours)
        assert_same_bits(state["master"], optimizer.full_state(theirs)["master"])
        assert state["step"] == 0

    (data,) = tmp_path.glob("*.bin")
    data.write_bytes(bytes(data.stat().st_size - 20) + data.read_bytes()[-20:])
    dense = mlp(seed=1)
    with pytest.raises(fd.DamagedCheckpointError):
        fd.load_checkpoint(tmp_path, dense)
    assert_same_snapshots(dense.state_dict(), mlp(seed=1).state_dict())


class Run:
    """Two optimizers for halves of a model, and a third. The last two each hold a parameter outside it."""

    def __init__(self, seed, **options):
        self.model = model = fd.convert_to_fp8(mlp(seed=seed), "delayed")
        self.outside = nn.ParameterList(torch.tensor([seed + value]) for value in (2.0, 3.0))
        options = {"bucket_cap_mb": TINY_BUCKETS, "kernels": "torch"} | options
        groups = [{"params": model[3:].parameters()}, {"params": [self.outside[0]], "weight_decay": 0.5}]
        self.optimizers = [
            fd.DistributedAdam(model[:3].parameters(), 0.01 + seed, precision="compact", **options),
            fd.DistributedAdam(groups, 0.02 + seed, **options | {"shard_size": 1}),
            fd.DistributedAdam([self.outside[1]], 0.03 + seed, **options),
        ]

    def step(self, step, factor=1.0):
        (loss_of(self.model, step) * self.outside[0] + self.outside[1].square() * factor).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def state(self, number):
        optimizer = self.optimizers[number]
        whole = optimizer.full_state_dict()
        settings = [(group["lr"], group["weight_decay"]) for group in whole["param_groups"]]
        histories = [fp8["parts"] for fp8 in whole["fp8_distopt"]["fp8"].values()]
        return whole["state"], histories, settings, optimizer.skipped_steps, optimizer.grad_norm

    def assert_equals(self, expected, numbers=range(3)):
        for number in numbers:
            torch.testing.assert_close(self.state(number), expected[number], rtol=0, atol=0)


def save_and_resume_three(folder):
    run, resumed = Run(0), Run(1, process_group=dist.new_group())
    run.step(0, torch.nan)  # which only the third optimizer skips
    run.step(1)
    pending = fd.save_checkpoint(
        folder, run.model, run.optimizers[:: 1 if rank() else -1], 7, background=True
    )
    saved = [run.state(number) for number in range(3)]
    assert [int(optimizer.skipped_steps) for optimizer in run.optimizers] == [0, 0, 1]
    run.step(2)
    pending.wait()
    assert fd.load_checkpoint(folder, resumed.model, resumed.optimizers[::-1]) == 7
    resumed.step(2)
    resumed.assert_equals([run.state(number) for number in range(3)])
    return saved


def test_several_optimizers_resume_in_any_order_on_any_ranks_and_each_alone(ranks, tmp_path):
    saved, _ = ranks.run(2, save_and_resume_three, folder=tmp_path / "c")
    run = Run(1)
    fd.load_checkpoint(tmp_path / "c", run.model, tuple(run.optimizers))
    run.assert_equals(saved)
    masters = {
        name: run.optimizers[int(name[0]) >= 3].full_state(param)["master"]
        for name, param in run.model.named_parameters()
    }
    for number in range(3):
        run = Run(1)
        fd.load_checkpoint(tmp_path / "c", run.model, run.optimizers[number])
        run.assert_equals(saved, [number])
        assert run.optimizers[number - 1].param_groups[0]["lr"] > 1

    dense = mlp(seed=1)
    fd.load_checkpoint(tmp_path / "c", dense)
    assert_same_snapshots(dense.state_dict(), masters)
    assert main(["export", str(tmp_path / "c"), str(tmp_path / "out.safetensors")]) == 0
    exported = load_file(tmp_path / "out.safetensors")
    assert_same_snapshots({name: exported[name] for name in masters}, masters)
    with pytest.raises(fd.CheckpointError, match=r"'2.weight' is in the saved optimizer"):
        fd.load_checkpoint(tmp_path / "c", dense, fd.DistributedAdam(dense[0].parameters()))


def test_one_optimizers_checkpoint_loads_into_two_and_back(tmp_path):
    model, optimizer = build()
    train(model, optimizer, 1)
    fd.save_checkpoint(tmp_path, model, [optimizer])
    other = fd.convert_to_fp8(mlp(seed=1))
    halves = [fd.DistributedAdam(half.parameters(), kernels="torch") for half in (other[:3], other[3:])]
    fd.load_checkpoint(tmp_path, other, halves)
    fd.save_checkpoint(tmp_path, other, halves)
    joined = build(seed=2)
    fd.load_checkpoint(tmp_path, *joined)
    assert_same_snapshots(snapshot(*joined), snapshot(model, optimizer))


def pass_bad_lists(folder):
    model, alone = mlp(), [dist.new_group([number]) for number in range(2)][rank()]
    first, second = (fd.DistributedAdam(half.parameters()) for half in (model[:3], model[3:]))
    with pytest.raises(fd.RankMismatchError, match="Pass the same optimizers"):
        fd.save_checkpoint(folder, model, [first, second][: rank() + 1])
    for optimizers, message in [
        ([first, first], "twice"),
        ([first, torch.optim.SGD(model.parameters())], "not a SGD.*in extra"),
        ([], "not a list"),
        ([first, fd.DistributedAdam(model[3:].parameters(), process_group=alone)], "different ranks"),
    ]:
        with pytest.raises(fd.ConfigError, match=message):
            fd.save_checkpoint(folder, model, optimizers)
    assert not folder.exists()


def test_a_bad_list_is_refused_on_every_rank(ranks, tmp_path):
    ranks.run(2, pass_bad_lists, folder=tmp_path / "c")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_gpus_model_loads_alone_and_its_state_through_dcp(tmp_path):
    def make(seed):
        return mlp(seed=seed).cuda()

    options = {"recipe": "delayed", "precision": "compact", "kernels": "auto"}
    saved, loaded = build(make, **options), build(make, seed=1, **options)
    train(*saved, 2)
    fd.save_checkpoint(tmp_path / "ours", *saved)
    alone = fd.convert_to_fp8(make(1), "delayed")
    fd.load_checkpoint(tmp_path / "ours", alone)
    assert_same_snapshots(alone.state_dict(), saved[0].state_dict())
    dcp.save({"optimizer": saved[1]}, checkpoint_id=tmp_path / "dcp")
    dcp.load({"optimizer": loaded[1]}, checkpoint_id=tmp_path / "dcp")
    assert_same_snapshots(snapshot(*loaded), snapshot(*saved))
