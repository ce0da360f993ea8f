"""The staged transport on real ranks, with CPU tensors in the device's place."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_distopt.comm import connect, staged
from tests import internals
from tests.models import build, mlp, train
from tests.oracle import assert_same_bits, assert_same_snapshots, snapshot

CPU = torch.device("cpu")
SHARD = 1024


class HostCopyCounter(TorchDispatchMode):
    """Counts the bytes that operators read from `buffers`, or write to them."""

    def __init__(self, *buffers):
        super().__init__()
        self.storages, self.nbytes = {buffer.untyped_storage()._cdata for buffer in buffers}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func is not torch.ops.aten.empty_like.default:
            tensors = (arg for arg in args if isinstance(arg, torch.Tensor))
            self.nbytes += sum(t.nbytes for t in tensors if t.untyped_storage()._cdata in self.storages)
        return func(*args, **(kwargs or {}))


def rows_of(rank, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + rank)
    rows = torch.randn(dist.get_world_size(), SHARD, generator=generator)
    rows[:, 0] = -0.0
    return rows


def each_collective():
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh, plain = connect(None, CPU, "staged"), connect(None, CPU, "auto")
    peers, row = [peer for peer in range(size) if peer != rank], SHARD * 4

    def crossing_bytes(name, *buffers):
        with HostCopyCounter(*buffers) as copies:
            if work := getattr(mesh.world, name)(*(buffer.view(-1) for buffer in buffers)):
                work.wait()
                work.wait()
        return copies.nbytes

    ours, theirs = rows_of(rank), rows_of(rank)
    assert crossing_bytes("reduce_scatter", ours) == (size + (size > 2)) * row
    plain.world.reduce_scatter(theirs.view(-1)).wait()
    assert_same_bits(ours[rank], theirs[rank])
    torch.testing.assert_close(ours[rank], sum(rows_of(other)[rank] for other in range(size)))

    ours = rows_of(rank)
    assert crossing_bytes("all_gather", ours) == size * row
    assert_same_bits(ours, torch.stack([rows_of(other)[other] for other in range(size)]))

    incoming = torch.zeros(size, SHARD)
    assert crossing_bytes("all_to_all", rows_of(rank), incoming) == 2 * (size - 1) * row
    assert_same_bits(incoming[peers], torch.stack([rows_of(peer)[rank] for peer in peers]))

    ours = rows_of(rank)
    assert crossing_bytes("broadcast", ours) == size * row
    assert_same_bits(ours, rows_of(0))

    ours = torch.tensor([rank, -rank], dtype=torch.int32)
    mesh.world.all_reduce(ours, "max")
    assert ours.tolist() == [size - 1, 0]
    for opened in (mesh, plain):
        opened.close()


@pytest.mark.parametrize("size", [2, 3])
def test_each_collective_copies_only_the_bytes_it_exchanges(ranks, size):
    ranks.run(size, each_collective)


def many_in_flight(peer_lags):
    rank, mesh = dist.get_rank(), connect(None, CPU, "staged")
    transport, count, nbytes = mesh.world, 3 * staged.HOST_BUFFERS, rows_of(0).nbytes
    bound = staged.HOST_BUFFERS * nbytes + nbytes // 2  # with the sends' own buffer, for one shard
    with torch.inference_mode():
        transport.all_gather(rows_of(rank).view(-1)).wait()
    buffers = [rows_of(rank, seed) for seed in range(count)]
    with pytest.MonkeyPatch.context() as patch:
        if peer_lags:
            patch.setattr(staged, "TIMEOUT_SECONDS", 0.01)
        if peer_lags and rank == 1:
            dist.barrier()
        works = [transport.reduce_scatter(buffer.view(-1)) for buffer in buffers]
        if peer_lags and rank == 0:
            assert transport.staging_bytes() >= count * nbytes and not works[0].ends_within(0)
            dist.barrier()
    assert peer_lags or staged.HOST_BUFFERS * nbytes <= transport.staging_bytes() <= bound
    for seed in reversed(range(count)):
        works[seed].wait()
        assert_same_bits(buffers[seed][rank], (rows_of(0, seed) + rows_of(1, seed))[rank])
    works = [transport.all_gather(buffer.view(-1)) for buffer in buffers]
    assert transport.staging_bytes() == bound
    for seed, work in enumerate(works):
        work.wait()
        assert_same_bits(buffers[seed], rows_of(0, seed) + rows_of(1, seed))
    mesh.close()


@pytest.mark.parametrize("peer_lags", [False, True])
def test_host_memory_is_bounded_unless_that_would_hang(ranks, peer_lags):
    ranks.run(2, many_in_flight, peer_lags=peer_lags)


def follows_the_plain_run(**options):
    runs = []
    for transport in ("auto", "staged"):
        model, optimizer = build(lambda seed: mlp(depth=6), None, transport=transport, **options)
        train(model, optimizer, 2)
        assert internals.components(optimizer).param_sync._pending  # they overlap the next forward
        runs.append((snapshot(model, optimizer), optimizer.memory_report()["held"]["staging"]))
    assert len(internals.buckets(optimizer)) > staged.HOST_BUFFERS
    assert_same_snapshots(runs[1][0], runs[0][0])
    assert runs[1][1] > runs[0][1]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["full", "balanced", "compact"])
@pytest.mark.parametrize(("size", "options"), [(3, {"shard_grads": True}), (4, {"shard_size": 2})], ids=str)
def test_training_is_bit_equal_to_that_without_staging(ranks, size, options, precision):
    ranks.run(size, follows_the_plain_run, precision=precision, **options)
