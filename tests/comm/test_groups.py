"""Shard and replica groups: the caller's, and those that the optimizer creates beside the program's."""

import inspect
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import DeviceMesh

import fp8_distopt as fd
from fp8_distopt import comm
from fp8_distopt.comm import subgroups
from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.integrations.apex import DistributedFusedAdam
from fp8_distopt.layout import ShardSizes
from fp8_distopt.runtime import torch_private
from tests.comm.test_user_buffers import use_native_collectives
from tests.models import TINY_BUCKETS, build, loss_of, mlp, train
from tests.oracle import assert_same_snapshots, snapshot

CPU = torch.device("cpu")
unsorted = pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="this torch sorts every group"
)


def own_group(*parts, **options):
    groups = [dist.new_group(part, **options) for part in parts]
    return next((group for group, part in zip(groups, parts, strict=True) if dist.get_rank() in part), None)


def mesh_of(optimizer):
    return optimizer._engine._mesh


def follow_adamw(members=None, device="cpu", **options):
    """Train on the global ranks `members`, beside AdamW on all their batches in this one process."""
    members = members or list(range(dist.get_world_size()))
    model, twin = mlp(seed=dist.get_rank()).to(device), mlp(seed=members[0])
    settings = {"lr": 1e-2, "eps": 1e-3}  # with a large eps, a wrong factor on the gradients shows
    optimizer = fd.DistributedAdam(
        model.parameters(), model=model, bucket_cap_mb=TINY_BUCKETS, kernels="torch", **settings, **options
    )
    reference = torch.optim.AdamW(twin.parameters(), **settings)
    train(model, optimizer, 2)
    for step in range(2):
        for member in members:
            with mock.patch("tests.models.rank", lambda member=member: member):
                (loss_of(twin, step) / len(members)).backward()
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), check_device=False)
    return model, optimizer


def connect_parts(transport):
    mesh, rank = comm.connect(None, CPU, transport), dist.get_rank()
    for parts in ([[3, 0], [1, 2]], [[2], [3, 1, 0]], [[3, 1, 0, 2]], [[3, 0], [2, 1]]):
        part, own = mesh.connect(parts), next(part for part in parts if rank in part)
        assert len(own) == 1 or type(part) is type(mesh.world)
        ranks = torch.full((len(own),), rank)
        part.all_gather(ranks).wait()
        assert ranks.tolist() == own and part.rank == own.index(rank)
    mesh.close()


@pytest.mark.parametrize("transport", ["auto", "native", "staged"])
def test_any_partition_gets_a_transport_in_the_order_listed(ranks, transport):
    ranks.run(4, connect_parts, transport=transport)


def use_given_groups(transport, folder):
    shards, replicas = own_group([0, 2], [1, 3]), own_group([0, 1], [2, 3])
    both = {"shard_group": shards, "replica_group": replicas}
    mesh = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("dp_replicate", "dp_shard"))
    for options in ({"shard_group": shards}, {"replica_group": replicas}, {"process_group": mesh}, both):
        model, optimizer = follow_adamw(transport=transport, **options)
        assert mesh_of(optimizer).rows == [[0, 2], [1, 3]]
    if transport == "native":
        assert mesh_of(optimizer).shards.group is shards and mesh_of(optimizer).replicas.group is replicas
    fd.save_checkpoint(folder, model, optimizer)
    flat = build(recipe=None, seed=1)
    fd.load_checkpoint(folder, *flat)
    assert_same_snapshots(snapshot(*flat), snapshot(model, optimizer))
    follow_adamw([[0, 2], [1, 3]][dist.get_rank() % 2], process_group=mesh["dp_shard"], transport=transport)


@pytest.mark.parametrize("transport", ["auto", "native"])
def test_the_callers_groups_and_device_meshes_follow_adamw(ranks, tmp_path, transport):
    ranks.run(4, use_given_groups, transport=transport, folder=tmp_path / "saved")


def train_more_on_one_row():
    shards = own_group([0, 1], [2, 3])
    both = build(shard_group=shards, transport="native")
    if dist.get_rank() < 2:
        train(*build(process_group=shards, transport="native"), 1)
    train(*both, 1)


def test_a_shard_group_may_serve_another_optimizer_that_the_other_rows_lack(ranks):
    ranks.run(4, train_more_on_one_row)


def use_apex_groups():
    shards, replicas = own_group([0, 2], [1, 3]), own_group([0, 1], [2, 3])
    with use_native_collectives():
        optimizer = DistributedFusedAdam(
            mlp().parameters(), distributed_process_group=shards, redundant_process_group=replicas
        )
    assert mesh_of(optimizer).shards.group is shards and mesh_of(optimizer).replicas.group is replicas
    assert optimizer.distributed_rank == shards.rank()


def test_apex_groups_are_used_as_they_are(ranks):
    ranks.run(4, use_apex_groups)


def use_two_nodes():
    optimizer = DistributedFusedAdam(mlp().parameters(), node_size=2)
    assert (optimizer.distributed_rank, mesh_of(optimizer).shards.across.size) == (dist.get_rank(), 2)
    twins = [own_group(range(4)) for _ in range(2)]
    first, again, other = (
        mesh_of(build(process_group=group, node_size=2, transport="native")[1]).shards.within.group
        for group in (twins[0], *twins)
    )
    assert first is again is not other


def test_two_levels_keep_the_callers_ranks_and_keep_its_groups_apart(ranks):
    ranks.run(4, use_two_nodes)


def use_unsorted_groups(folder):
    group = dist.new_group([1, 0, 2, 3], sort_ranks=False)
    follow_adamw([1, 0, 2, 3], process_group=group, shard_size=2, transport="native")
    shards, replicas = (
        own_group([3, 1], [2, 0], sort_ranks=False),
        own_group([3, 2], [1, 0], sort_ranks=False),
    )
    saved = build(shard_group=shards, replica_group=replicas, transport="native")
    assert mesh_of(saved[1]).rows == [[3, 1], [2, 0]]  # rank 0 has the last shard of the last replica
    train(*saved, 2)
    fd.save_checkpoint(folder, *saved)
    fd.load_checkpoint(folder, *(flat := build(seed=1)))
    assert_same_snapshots(snapshot(*flat), snapshot(*saved))
    follow_adamw(shard_group=shards, replica_group=replicas, transport="native")


@unsorted
def test_groups_whose_ranks_are_not_sorted(ranks, tmp_path):
    ranks.run(4, use_unsorted_groups, folder=tmp_path / "saved")


def pass_wrong_groups():
    rank, pairs, crossed = dist.get_rank(), own_group([0, 1], [2, 3]), own_group([0, 3], [1, 2])
    chain = [dist.new_group(part) for part in ([0, 1], [1, 2], [2, 3])]
    for options, error, words in [
        ({"shard_group": pairs, "shard_size": 4}, fd.ConfigError, "make 2 shards"),
        ({"shard_group": pairs, "replica_group": dist.group.WORLD}, fd.ConfigError, "sizes multiply"),
        ({"shard_group": chain[0]}, fd.ConfigError, "not a process group that this rank belongs to"),
        ({"shard_group": chain[min(rank, 2)]}, fd.ConfigError, "not all of its members passed"),
        ({"shard_group": pairs if rank else None, "shard_size": 2}, fd.RankMismatchError, "no shard_group"),
        ({"shard_group": own_group([0], [1, 2, 3])}, fd.RankMismatchError, "shard_size=1"),
        ({"process_group": pairs, "shard_group": crossed}, fd.ConfigError, "not in the data-parallel group"),
        ({"process_group": DeviceMesh("cpu", [[[0, 1]], [[2, 3]]])}, fd.ConfigError, "3 dimensions"),
    ]:
        with pytest.raises(error, match=words):
            build(**options)
    with pytest.warns(UserWarning, match="replica_group is not used"):
        follow_adamw(shard_group=pairs, replica_group=crossed, transport="native")


def test_groups_that_make_no_grid_fail_on_every_rank(ranks):
    ranks.run(4, pass_wrong_groups)


def train_beside_other_groups():
    rank, data = dist.get_rank(), own_group([0, 1, 2, 3])
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]])
    if rank < 4:
        model, optimizer = follow_adamw([0, 1, 2, 3], process_group=mesh, transport="native")
        with Join([optimizer]):
            train(model, optimizer, 1 + (rank == 2))
        optimizer.check_replicas()
    others = [own_group([0, 4])]
    if rank < 4:
        options = {"process_group": data, "shard_size": 2, "transport": "native"}
        first, second = (mesh_of(follow_adamw([0, 1, 2, 3], **options)[1]).shards.group for _ in range(2))
        assert first is second
    others.append(own_group([0, 4]))
    for group in others if rank in (0, 4) else ():
        dist.all_reduce(total := torch.tensor(rank + 1), group=group)
        assert total == 6


def create_locally_afterwards():
    """Up to torch 2.13, such a group's name counts the groups that this rank belongs to."""
    rank = dist.get_rank()
    if rank < 2:
        subgroups.subgroup(dist.group.WORLD, [1, 0])
    if (group := dist.new_group([1, 2], use_local_synchronization=True)) is not None and rank in (1, 2):
        dist.barrier(group)


def test_our_groups_need_no_other_rank_and_disturb_no_other_group(ranks):
    ranks.run(5, train_beside_other_groups)
    ranks.run(3, create_locally_afterwards)


@pytest.mark.parametrize("ending", ["shutdown", "abort"])
def test_our_groups_end_with_the_job(ending):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    subgroups.subgroup(dist.group.WORLD, [0])
    with mock.patch.object(dist.ProcessGroup, ending) as end:
        dist.distributed_c10d._abort_process_group() if ending == "abort" else dist.destroy_process_group()
    assert end.call_count == 2, "the default group, and ours"


def fail_on_our_own_group():
    transport = NativeTransport(subgroups.subgroup(dist.group.WORLD, [0]))
    rows, sizes = torch.zeros(1, 4), ShardSizes(1, {0: 4})
    launches = {
        "reduce_scatter": [rows],
        "all_gather": [rows],
        "all_to_all": [rows, rows],
        "reduce_scatter_unequal": [rows[0], sizes],
        "all_gather_unequal": [rows[0], sizes],
        "all_to_all_unequal": [rows, rows, sizes],
        "all_reduce": [rows, "sum"],
        "broadcast": [rows],
    }
    fault = RuntimeError("the back end's own words")
    for name, arguments in launches.items():
        failing = mock.patch.object(dist.distributed_c10d, "_check_single_tensor", side_effect=fault)
        with failing, pytest.raises(RuntimeError, match="own words"):
            getattr(transport, name)(*arguments)


def test_an_error_on_our_own_group_reaches_the_caller_as_it_is(ranks):
    ranks.run(1, fail_on_our_own_group)


@pytest.mark.parametrize("strided", [False, True])
def test_a_fake_group_gets_the_rows_of_its_device_mesh(strided):
    layout = torch.arange(64).view(8, 8).t() if strided else torch.arange(64).view(8, 8)
    dist.init_process_group("fake", store=torch_private.fake_store(), rank=13, world_size=64)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            _, optimizer = build(process_group=DeviceMesh("cpu", layout))
        assert mesh_of(optimizer).rows == layout.tolist()
        assert mesh_of(build(shard_size=8)[1]).replicas.rank == 1
    finally:
        dist.destroy_process_group()


def train_beside_a_bound_group(store):
    rank, device = dist.get_rank(), torch.device("cuda", torch.cuda.current_device())
    dist.destroy_process_group()
    dist.init_process_group("nccl", f"file://{store}", world_size=5, rank=rank, device_id=device)
    if (data := own_group([0, 1, 2, 3])) is not None:
        follow_adamw([0, 1, 2, 3], device, process_group=data, shard_size=2)
    dist.barrier(dist.new_group())


@pytest.mark.gpu
def test_our_groups_over_nccl_with_device_id(ranks, tmp_path):
    ranks.run(5, train_beside_a_bound_group, backend="nccl", store=tmp_path / "store")
    ranks.stop()  # the pool's default group has been replaced
