"""What a save and a load cost each rank, counted in bytes, opens and collectives."""

import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from fp8_distopt.checkpoint import data_files, load, sharing, snapshot
from fp8_distopt.checkpoint.export import export_tensors
from fp8_distopt.checkpoint.manifest import MANIFEST
from fp8_distopt.comm.control import LocalControlGroup
from fp8_distopt.runtime.torch_private import fake_store
from tests import oracle
from tests.checkpoint.cluster import traffic
from tests.checkpoint.test_failures import data_bytes, data_file
from tests.models import build, train
from tests.oracle import assert_is_cast_of, assert_same_snapshots, rank
from tests.tiers import slow

counts_reads = pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="counts reads in /proc")
SIDE = 64


def layers(count, side=SIDE):
    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(*(nn.Linear(side, side, bias=False) for _ in range(count)))

    return make


def same_weights(ours, theirs):
    assert_same_snapshots(ours.state_dict(), theirs.state_dict())


def load_100_weights(folder, saved_recipe, recipe):
    saved = build(layers(100), saved_recipe, bucket_cap_mb=0.4)
    saved[0].register_buffer("count", torch.tensor(7))
    fd.save_checkpoint(folder, *saved)
    model, optimizer = build(layers(100), recipe, seed=1, bucket_cap_mb=0.4)
    model.register_buffer("count", torch.tensor(0))
    fd.load_checkpoint(folder, model, optimizer)  # which imports what it needs
    model[0].weight.data.zero_()
    world = optimizer._engine.state.mesh.world
    with mock.patch.object(world, "all_reduce", wraps=world.all_reduce) as reduce, traffic(folder) as used:
        fd.load_checkpoint(folder, model, optimizer)

    files = [data_file(folder, rank()), *[folder / MANIFEST] * (rank() == 0)]
    assert used.opens == {path.name: 1 for path in files}
    assert 0 <= used.bytes_read - sum(path.stat().st_size for path in files) < 8192  # /proc and /sys
    assert reduce.call_count <= 2 + len(optimizer._engine.bucket_bytes()) * (recipe != saved_recipe) < 10
    assert sum(call.args[0].nbytes for call in reduce.call_args_list) < 100 * SIDE * SIDE // 16
    for ours, theirs in list(zip(model.parameters(), saved[0].parameters(), strict=True))[::9]:
        assert_is_cast_of(ours, saved[1].full_state(theirs)["master"])
    assert model.count == 7


@counts_reads
@pytest.mark.parametrize(
    ("saved", "recipe"), [("current", "current"), *slow((None, "blockwise"), ("mxfp8", "mxfp8"))], ids=str
)
def test_each_of_4_ranks_reads_its_own_file_once_and_reduces_no_weight(ranks, tmp_path, saved, recipe):
    ranks.run(4, load_100_weights, folder=tmp_path, saved_recipe=saved, recipe=recipe)


def cast_odd_shapes(folder):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.ModuleList(nn.Linear(*shape, bias=False) for shape in [(272, 144), (48, 32), (64, 48)])
        for layer in model:  # so that neighbouring blocks have different scales
            layer.weight.data *= 2 ** torch.linspace(0, 9, layer.in_features)
            layer.weight.data *= 2 ** torch.linspace(0, 9, layer.out_features).unsqueeze(1)
        return model

    dense, optimizer = build(make, None)
    fd.save_checkpoint(folder, dense, optimizer)
    for recipe in ("current", "delayed", "blockwise", "mxfp8"):
        model, optimizer = build(make, recipe, seed=1)
        fd.load_checkpoint(folder, model, optimizer)
        for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
            assert_is_cast_of(ours, theirs.detach())


def test_shards_that_cut_through_scaling_blocks_give_the_cast_of_the_whole_master(ranks, tmp_path):
    ranks.run(3, cast_odd_shapes, folder=tmp_path)


def load_a_frozen_base(folder):
    def make(seed):
        model = layers(12)(seed).requires_grad_(False)
        return model.append(nn.Linear(SIDE, 3))

    saved, state = build(make, None), build(make, None, seed=1)
    fd.save_checkpoint(folder, *saved)
    with mock.patch.object(sharing, "BATCH_BYTES", 40_000), traffic(folder) as used:
        fd.load_checkpoint(folder, *state)
    assert used.opens.keys() - {MANIFEST} == {data_file(folder, rank()).name}
    same_weights(state[0], saved[0])


@counts_reads
def test_frozen_weights_are_read_by_one_rank_each(ranks, tmp_path):
    ranks.run(4, load_a_frozen_base, folder=tmp_path)


def load_replicas(folder):
    saved, state = build(shard_size=1), build(seed=1, shard_size=1)
    train(*saved, 1)
    with mock.patch.object(snapshot, "_MOST_WRITING_REPLICAS", 2):
        fd.save_checkpoint(folder, *saved)
    with traffic(folder) as used:
        fd.load_checkpoint(folder, *state)
    assert used.opens.keys() - {MANIFEST} == {data_file(folder, number).name for number in (0, 1, rank())}
    assert_same_snapshots(oracle.snapshot(*state), oracle.snapshot(*saved))


@counts_reads
def test_only_a_few_replicas_write_so_that_each_opens_few_files(ranks, tmp_path):
    ranks.run(4, load_replicas, folder=tmp_path)


def save_a_bucket_for_each_tensor(folder):
    model, optimizer = build(layers(20), broadcast_buffers=False)
    for layer in model:
        layer.register_buffer("own", torch.tensor(rank()))
    fd.save_checkpoint(folder, model, optimizer, rank())
    assert len(optimizer._engine.bucket_bytes()) == 20


@counts_reads
def test_the_manifest_grows_by_a_few_numbers_a_rank_and_one_reader_opens_each_file_once(ranks, tmp_path):
    for size in (2, 4):
        ranks.run(size, save_a_bucket_for_each_tensor, folder=tmp_path / str(size))
    small, large = ((tmp_path / name / MANIFEST).stat().st_size for name in "24")
    assert large - small < 2 * 40
    with mock.patch.object(data_files, "_MOST_OPEN_FILES", 1), traffic(tmp_path / "4") as used:
        export_tensors(tmp_path / "4", "fp32")
    assert list(used.opens.values()) == [1] * 5


@pytest.mark.parametrize("number", [0, *slow(1, 2049, 4095)])
def test_3000_tensors_on_4096_ranks_send_rank_0_at_most_20_mb(tmp_path, number):
    model = nn.ParameterList(torch.zeros(2048 + 256 * (index % 5)) for index in range(3000)).bfloat16()
    dist.init_process_group("fake", rank=number, world_size=4096, store=fake_store())
    try:
        optimizer = fd.DistributedAdam(model.parameters(), bucket_cap_mb=4, precision="compact")
        with (
            mock.patch.object(LocalControlGroup, "gather_text", side_effect=lambda text: [text]) as gather,
            pytest.raises(fd.CheckpointError, match="Saving needs a real process group"),
        ):
            fd.save_checkpoint(tmp_path / "c", model, optimizer)
    finally:
        dist.destroy_process_group()
    assert 0 < 4096 * sum(len(call.args[0]) for call in gather.call_args_list) <= 20e6
    assert not list(tmp_path.iterdir())


@counts_reads
def test_a_host_without_room_reads_twice_and_holds_only_a_few_blocks(tmp_path):
    def make(seed):
        return nn.ParameterList([torch.full((2**21,), float(seed))])

    fd.save_checkpoint(tmp_path, *build(make, None, seed=3))
    (size,), state = data_bytes(tmp_path), build(make, None)
    fd.load_checkpoint(tmp_path, *state)
    for room, reads in ((0, 2), (size // 2, 1.5)):
        state[0][0].data.zero_()
        tracemalloc.start()
        try:
            with mock.patch.object(load, "spare_bytes", return_value=room), traffic(tmp_path) as used:
                fd.load_checkpoint(tmp_path, *state)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert room <= peak < room + size // 4 and used.bytes_read == pytest.approx(reads * size, rel=0.05)
        assert (state[0][0] == 3).all()
