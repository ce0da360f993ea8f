"""Checkpoints across tensor ranks and pipeline stages."""

import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import fp8_distopt as fd
from fp8_distopt.checkpoint import save
from fp8_distopt.checkpoint.export import export_tensors
from fp8_distopt.checkpoint.manifest import MANIFEST
from fp8_distopt.checkpoint.reader import CheckpointReader, read_extra
from tests.checkpoint.cluster import traffic
from tests.checkpoint.parallel import (
    ROWS,
    adamw_after,
    assert_follows_adamw,
    assert_same_state,
    build,
    local_bits,
    mesh_of,
    stage_of,
    state_by_name,
    train,
    whole_model,
)
from tests.checkpoint.test_scaling import counts_reads
from tests.oracle import assert_is_cast_of, assert_same_bits, rank
from tests.tiers import slow

TP2, PP2, BOTH = {"tp": 2}, {"pp": 2}, {"tp": 2, "pp": 2}
DELAYED = fd.DelayedScaling(history=4)


def format_of(folder):
    return json.loads((folder / MANIFEST).read_text())["format"]


def continue_in(folder, layouts, first=0):
    """Each layout loads what the one before has saved, takes a step, and saves over it."""
    for step, layout in enumerate(layouts, first):
        model, optimizer = build(seed=step, **layout)
        if step:
            assert fd.load_checkpoint(folder, model, optimizer) == {"step": step}
        train(model, optimizer, [step])
        assert_follows_adamw(model, optimizer, step + 1)
        fd.save_checkpoint(folder, model, optimizer, {"step": step + 1}, background=step % 2).wait()
        assert format_of(folder) == (3 if layout.keys() & {"tp", "pp"} else 2)


@pytest.mark.parametrize("layout", [TP2, PP2], ids=["TP2 x DP2", "PP2 x DP2"])
def test_a_parallel_run_resumes_in_one_process_and_back_as_adamw_goes_on(ranks, tmp_path, layout):
    ranks.run(4, continue_in, folder=tmp_path, layouts=[layout])
    assert len(os.listdir(tmp_path)) == 5 and read_extra(tmp_path) == {"step": 1}

    expected = adamw_after(1)[0].state_dict()
    exported, alone = export_tensors(tmp_path, "fp32")[0], whole_model(1)
    fd.load_checkpoint(tmp_path, alone)
    torch.testing.assert_close(alone.state_dict(), expected)
    torch.testing.assert_close(exported, {k: t for k, t in expected.items() if torch.is_tensor(t)})
    with pytest.raises(fd.CheckpointError, match="partition="):
        CheckpointReader(tmp_path)

    continue_in(tmp_path, [{}], first=1)
    ranks.run(4, continue_in, folder=tmp_path, layouts=[layout], first=2)


@pytest.mark.slow
def test_a_run_moves_through_every_kind_of_layout(ranks, tmp_path):
    layouts = [BOTH, {"tp": 4, "plan": ROWS}, TP2, TP2 | {"plan": ROWS, "shard_size": 1}, PP2, {}, BOTH]
    ranks.run(4, continue_in, folder=tmp_path, layouts=layouts)
    ranks.run(3, continue_in, folder=tmp_path, layouts=[{"tp": 3}], first=len(layouts))


@pytest.mark.slow
def test_a_run_moves_between_layouts_with_sharded_weights(ranks, tmp_path):
    sharded = {"shard_params": True}
    ranks.run(4, continue_in, folder=tmp_path, layouts=[TP2 | sharded, PP2 | sharded, TP2 | sharded])


def interrupt(folder, cases):
    for case in cases:
        unbroken = build(**case)
        train(*unbroken, range(2))
        pending = fd.save_checkpoint(folder, *unbroken, rank(), background=True)
        train(*unbroken, [2])
        pending.wait()
        resumed = build(seed=1, **case)
        assert fd.load_checkpoint(folder, *resumed) == rank()
        train(*resumed, [2])
        for read in (state_by_name, local_bits):
            assert_same_state(read(*resumed), read(*unbroken))


def every_preset_and_recipe(layout):
    recipes = [None, "current", DELAYED, "blockwise", "mxfp8"]
    return [layout | {"precision": p, "recipe": r} for p in ("full", "balanced", "compact") for r in recipes]


SHARDED = TP2 | {"shard_params": True, "precision": "compact", "recipe": "mxfp8"}
MUON = {"kind": fd.DistributedMuon, "precision": "compact", "recipe": "blockwise"}


@pytest.mark.parametrize(
    ("size", "cases"),
    [
        (2, [TP2 | {"precision": "compact", "recipe": DELAYED}]),
        *slow(
            (2, every_preset_and_recipe(TP2)),
            (4, [BOTH | MUON, PP2 | {"precision": "compact", "recipe": DELAYED}, SHARDED]),
        ),
    ],
    ids=["compact", "presets and recipes", "stages, Muon and sharded weights"],
)
def test_a_run_that_is_resumed_in_its_layout_equals_an_unbroken_one(ranks, tmp_path, size, cases):
    ranks.run(size, interrupt, folder=tmp_path, cases=cases)


def reshard_low_precision(folder, options):
    saved = build(tp=2, precision="compact", **options)
    train(*saved, range(2))
    fd.save_checkpoint(folder, *saved)
    expected = state_by_name(*saved)
    for layout in ({"precision": "full"}, {"tp": 2, "plan": ROWS, "precision": "full"}):
        model, optimizer = build(seed=1, **layout | options)
        fd.load_checkpoint(folder, model, optimizer)
        assert_same_state(state_by_name(model, optimizer), expected)
    model, optimizer = build(seed=1, precision="compact", **options)
    fd.load_checkpoint(folder, model, optimizer)
    for name, actual in state_by_name(model, optimizer).items():  # requantized in other chunks
        torch.testing.assert_close(actual, expected[name], rtol=0, atol=0.04 * expected[name].abs().max())
    weight = model["0"].b.weight
    assert_is_cast_of(weight, optimizer.full_state(weight)["master"])
    if rank() == 0:
        exported = export_tensors(folder, "fp8")[0]
        decoded = exported["0.b.weight"].float() * exported["0.b.weight_scale"]
        torch.testing.assert_close(decoded, expected["0.b.weight/master"], rtol=2**-4, atol=1e-5)
    dist.barrier()


@pytest.mark.parametrize(
    "options", [{"recipe": DELAYED}, *slow({"recipe": "blockwise", "kind": fd.DistributedMuon})]
)
def test_quantized_state_and_fp8_weights_get_their_values_in_other_regions(ranks, tmp_path, options):
    ranks.run(2, reshard_low_precision, folder=tmp_path, options=options)


def sequential(seed, layers=2):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))


def adam(*modules, **options):
    return fd.DistributedAdam([p for m in modules for p in m.parameters()], kernels="torch", **options)


def groups(pipeline=True):
    mesh = mesh_of(pp=2)
    return {
        "process_group": mesh["dp"].get_group(),
        "pipeline_group": mesh["pp"].get_group() if pipeline else None,
    }


def collide(folder):
    stage = rank() // 2
    saved, loaded = sequential(stage, 2 + stage), sequential(7, 2 + stage)
    fd.save_checkpoint(folder / "c", saved, adam(saved, **groups()))
    fd.load_checkpoint(folder / "c", loaded, adam(loaded, **groups()))
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())

    both = [sequential(7, 2), sequential(7, 3)]
    fd.load_checkpoint(folder / "c", both, adam(*both))
    for number, module in enumerate(both):
        torch.testing.assert_close(module.state_dict(), sequential(number, 2 + number).state_dict())

    fd.save_checkpoint(folder / "whole", both[1], adam(both[1]))
    for name, model, options in [
        ("c", sequential(7, 3 - stage), groups()),  # cut elsewhere
        ("c", sequential(7, 5), {}),
        ("c", sequential(7, 3), {}),  # which has all of the names
        ("whole", sequential(7, 2 + stage), groups()),
    ]:
        before = [param.detach().clone() for param in model.parameters()]
        with pytest.raises(fd.CheckpointError, match="keep the whole model's names in each stage"):
            fd.load_checkpoint(folder / name, model, adam(model, **options))
        torch.testing.assert_close(list(model.parameters()), before)


def test_stages_with_the_same_names_load_into_the_same_stages_and_no_others(ranks, tmp_path):
    ranks.run(4, collide, folder=tmp_path)
    with pytest.raises(fd.CheckpointError, match=r"'0\.weight' of stage 0 and '0\.weight' of stage 1 differ"):
        export_tensors(tmp_path / "c", "fp32")


def interleave(folder):
    def stages(numbers, seed):
        return [SimpleNamespace(submod=sequential(seed + n), stage_index=n) for n in numbers]

    saved = stages([rank() // 2, rank() // 2 + 2], 0)
    fd.save_checkpoint(folder, saved, [adam(stage.submod, **groups()) for stage in saved])
    loaded = stages([rank() // 2, 3 - rank() // 2], 10)  # a V
    fd.load_checkpoint(folder, loaded, adam(*(stage.submod for stage in loaded), **groups()))
    for stage in loaded:
        torch.testing.assert_close(stage.submod.state_dict(), sequential(stage.stage_index).state_dict())
    (alone,) = stages([rank()], 10)
    fd.load_checkpoint(folder, alone)
    torch.testing.assert_close(alone.submod.state_dict(), sequential(rank()).state_dict())


def test_a_rank_passes_its_stages_as_a_list(ranks, tmp_path):
    ranks.run(4, interleave, folder=tmp_path / "ranks")
    stages, model = [stage_of(whole_model(0), number) for number in (0, 1)], whole_model(1)
    fd.save_checkpoint(tmp_path / "one", stages, adam(*stages))
    fd.load_checkpoint(tmp_path / "one", model, adam(model))
    torch.testing.assert_close(model.state_dict(), whole_model(0).state_dict())

    with torch.no_grad():
        stages[1]["head"].weight.mul_(1.001)
        fd.save_checkpoint(tmp_path / "drifted", stages, adam(*stages))
        stages[1]["head"].weight.normal_()
        fd.save_checkpoint(tmp_path / "untied", stages, adam(*stages))
    with pytest.warns(UserWarning, match=r"'embed\.weight' of stage 0 and 'head\.weight' of stage 1"):
        fd.load_checkpoint(tmp_path / "drifted", model)
    with pytest.raises(fd.CheckpointError, match="keep the copies of a tied weight equal"):
        fd.load_checkpoint(tmp_path / "untied", model)


def forget_the_pipeline_group(folder):
    model = sequential(rank() // 2)
    fd.save_checkpoint(folder / "both", model, adam(model, **groups()))
    optimizer, tokens = adam(model, **groups(pipeline=False)), sorted(os.listdir(folder / "both"))
    for name, refused in (("new", [1]), ("both", [0, 1])):
        for stage in (0, 1):
            if stage == rank() // 2 and stage in refused:
                with pytest.raises(fd.CheckpointError, match="pass pipeline_group="):
                    fd.save_checkpoint(folder / name, model, optimizer)
            elif stage == rank() // 2:
                fd.save_checkpoint(folder / name, model, optimizer)
            dist.barrier()
    assert sorted(os.listdir(folder / "both")) == tokens
    with pytest.raises(fd.CheckpointError, match="pass pipeline_group="):
        fd.load_checkpoint(folder / "both", model, optimizer)


def test_no_stage_replaces_another_silently(ranks, tmp_path):
    ranks.run(4, forget_the_pipeline_group, folder=tmp_path)

    first, second, longer = (
        (model, adam(model)) for model in (sequential(0), sequential(1), sequential(2, 3))
    )
    fd.save_checkpoint(tmp_path / "c", *first)
    with pytest.raises(fd.CheckpointError, match="save them in one call"):
        fd.save_checkpoint(tmp_path / "c", *longer)
    with pytest.warns(UserWarning, match="save them in one call"):
        fd.save_checkpoint(tmp_path / "c", *second)
    fd.load_checkpoint(tmp_path / "c", *first)
    fd.save_checkpoint(tmp_path / "c", *first)


def fail_on_one_stage(folder):
    model, optimizer = build(**BOTH)
    fd.save_checkpoint(folder, model, optimizer, rank())
    files, write = sorted(os.listdir(folder)), save.write_pieces
    train(model, optimizer, [0])
    with pytest.raises(fd.ConfigError, match="extra is a object"):
        fd.save_checkpoint(folder, model, optimizer, object() if rank() == 3 else None)
    with (
        mock.patch.object(
            save, "write_pieces", side_effect=OSError("the disk is full") if rank() == 2 else write
        ),
        pytest.raises(fd.CheckpointError, match="the disk is full"),
    ):
        fd.save_checkpoint(folder, model, optimizer, background=True).wait()
    assert sorted(os.listdir(folder)) == files
    with pytest.raises(fd.RankMismatchError, match=r"save_checkpoint.*load_checkpoint"):
        (fd.save_checkpoint if rank() < 2 else fd.load_checkpoint)(folder, model, optimizer)

    with pytest.warns(UserWarning, match="different values of extra"):
        assert fd.load_checkpoint(folder, *build(**PP2)) == 0
    if rank() == 0:
        with (folder / files[-1]).open("r+b") as file:
            file.seek(9000)
            file.write(b"damaged")
    dist.barrier()
    before = state_by_name(model, optimizer)
    with pytest.raises(fd.CheckpointError, match=r"rank-3\..*checksum"):
        fd.load_checkpoint(folder, model, optimizer)
    assert_same_state(state_by_name(model, optimizer), before)


def test_a_failure_on_one_rank_is_raised_on_all_and_changes_nothing(ranks, tmp_path):
    ranks.run(4, fail_on_one_stage, folder=tmp_path)


def count_reads(folder):
    def make(tp, pp):
        mesh, model = mesh_of(pp, tp), nn.ParameterDict()
        for name in "abcd"[mesh["pp"].get_local_rank() :: pp]:
            values = torch.arange(2.0**20).view(1024, 1024) + ord(name)
            placed = distribute_tensor(values, mesh["tp"], [Shard(0)], src_data_rank=None)
            model[name] = nn.Parameter(placed, requires_grad=name in "ab")
        return model, adam(model, process_group=mesh["dp"].get_group(), pipeline_group=mesh["pp"].get_group())

    fd.save_checkpoint(folder, *make(2, 1))
    share = sum(path.stat().st_size for path in folder.glob("*.bin")) / 4
    for tp, pp in ((2, 1), (4, 1), (1, 2), (1, 1)):
        model, optimizer = make(tp, pp)
        for param in model.values():
            param.detach().zero_()
        with traffic(folder) as used:
            fd.load_checkpoint(folder, model, optimizer)
        assert 0.5 * share < used.bytes_read < 1.3 * share, (tp, pp)
        for name, param in model.items():
            assert_same_bits(param.full_tensor(), torch.arange(2.0**20).view(1024, 1024) + ord(name))


@counts_reads
@pytest.mark.slow
def test_each_rank_reads_about_its_own_share(ranks, tmp_path):
    ranks.run(4, count_reads, folder=tmp_path)
