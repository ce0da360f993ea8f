"""The control groups, and the connections that they share."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from fp8_distopt import comm
from fp8_distopt.comm import control_plane, gloo, watchdog
from fp8_distopt.comm.control import GlooControlGroup, open_control_group
from fp8_distopt.comm.join import JoinState
from tests.comm.threads import CountingStore, run_threads
from tests.models import build, loss_of, train
from tests.oracle import assert_same_snapshots, snapshot

CPU = torch.device("cpu")
counts_descriptors = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux's /proc")


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def finds_the_slow_rank_connected(marker):
    construct = gloo.gloo_backend

    def construct_slowly(*arguments):
        backend = construct(*arguments)
        time.sleep(0.3)
        marker.touch()
        return backend

    with mock.patch.object(gloo, "gloo_backend", construct_slowly if dist.get_rank() else construct):
        gloo.open_private_gloo(dist.group.WORLD)
    return marker.exists()


def test_opening_a_group_returns_only_after_every_rank_has_connected(ranks, tmp_path):
    assert ranks.run(2, finds_the_slow_rank_connected, marker=tmp_path / "connected") == [True, True]


def text_of(rank):
    return "" if rank % 3 == 1 else f"\0ränk \udc80 {rank}" * (1 + 20_000 * (rank == 2))


def use_every_collective(control, roots):
    rank, size = control.rank, control.size
    control.start_all_reduce_max([rank])
    assert control.all_reduce_max([rank, -rank, rank == 1]) == [size - 1, 0, 1]
    assert control.gather_text(text_of(rank)) == ([] if rank else list(map(text_of, range(size))))
    for root in roots:
        assert control.broadcast_text(root, text_of(rank)) == text_of(root)


@pytest.mark.parametrize("size", [2, 3, 5, 8, 13])
def test_the_trees_reach_every_rank_from_every_root(size):
    run_threads(size, lambda: use_every_collective(open_control_group(dist.group.WORLD), range(size)))


def cost_of_eight_chunks(size):
    """Return the descriptors, the store's requests and its bytes, each for one rank."""
    store, found = CountingStore(), []
    all_here = threading.Barrier(size, lambda: found.append(descriptors()), timeout=100)

    def run_rank():
        all_here.wait()
        meshes = [comm.connect(None, CPU, "native") for _ in range(8)]
        for mesh in meshes:
            mesh.split(None)
        for control in (meshes[0].control, meshes[-1].control.for_background_thread()):
            use_every_collective(control, [0, 7, size - 1])
        all_here.wait()
        for mesh in meshes:
            mesh.close()

    gc.collect()
    run_threads(size, run_rank, store)
    return (found[1] - found[0]) / size, store.counts["requests"] / size, store.counts["bytes"] / size


@counts_descriptors
def test_eight_chunks_on_64_ranks_take_few_descriptors_and_few_requests():
    opened, requests, read = cost_of_eight_chunks(64)
    peers = 11  # at distances of 1, 2, 4, 8 and 16 on either side, and of 32
    assert peers < opened <= 30
    assert peers < requests <= 2 * peers + 8  # a wait and a read of each address, and the meeting
    assert read <= 256 * (peers + 1)  # an address has about 200 bytes


def count_bytes_sent(action):
    control, sent = open_control_group(dist.group.WORLD), []
    backend = control._plane._gloo

    def send(tensors, *where):
        sent.append(tensors[0].nbytes)
        return backend.send(tensors, *where)

    control._plane._gloo = mock.Mock(recv=backend.recv, send=send)
    action(control)
    return sum(sent)


def test_a_text_travels_once_to_each_rank_and_as_bytes():
    sent = run_threads(16, lambda: count_bytes_sent(lambda control: control.broadcast_text(5, "x" * 1000)))
    assert sum(sent) == 15 * (8 + 1000) and max(sent) == 4 * (8 + 1000)


def test_a_step_under_join_sends_no_entry_for_each_rank():
    def run_rank():
        join = JoinState(control := open_control_group(dist.group.WORLD), 16, is_allowed=True)
        request = dict if dist.get_rank() >= 3 else None
        join.exchange(request)
        control.gather_text, control.all_reduce_max = (
            None,
            (reduce := mock.Mock(wraps=control.all_reduce_max)),
        )
        join.exchange(request)
        return join.leader, join.active_ranks, [len(call.args[0]) for call in reduce.mock_calls]

    assert run_threads(16, run_rank) == [(3, 13, [1])] * 16


def build_more_optimizers():
    same_ranks, kept = dist.new_group(), [build(transport="native")]
    train(*kept[0], 1)
    before = descriptors(), threading.active_count()
    for group in (None, None, same_ranks):
        kept.append(build(transport="native", process_group=group))
        train(*kept[-1], 1)
    assert descriptors() <= before[0] and threading.active_count() <= before[1]


@counts_descriptors
def test_further_optimizers_open_no_connection_and_start_no_thread(ranks):
    ranks.run(2, build_more_optimizers)


def interleave_channels():
    rank, controls = dist.get_rank(), [open_control_group(dist.group.WORLD) for _ in range(3)]
    futures = {
        (number, turn): controls[number].start_all_reduce_max([100 * number + 10 * turn + rank])
        for number in [(rank + step) % 3 for step in range(3)]
        for turn in range(2)
    }
    assert all(found.result() == [100 * number + 10 * turn + 2] for (number, turn), found in futures.items())


def test_ranks_may_launch_on_several_control_groups_in_different_orders():
    run_threads(3, interleave_channels)


def train_several_optimizers():
    def results(jobs):
        return {(n, key): value for n, job in enumerate(jobs) for key, value in snapshot(*job).items()}

    alone, crossed, threaded = ([build(seed=n, shard_size=n or None) for n in range(3)] for _ in range(3))
    for job in alone:
        train(*job, 2)
    for step in range(2):
        for model, _ in crossed[:: -1 if dist.get_rank() else 1]:
            loss_of(model, step).backward()
        for _, optimizer in crossed:
            optimizer.step()
            optimizer.zero_grad()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda job: train(*job, 2), threaded[:: -1 if dist.get_rank() else 1]))
    assert_same_snapshots(results(crossed), results(alone))
    assert_same_snapshots(results(threaded), results(alone))


def test_optimizers_train_in_any_interleaving_and_from_their_own_threads(ranks):
    ranks.run(2, train_several_optimizers)


def test_a_message_that_a_dropped_optimizer_left_unanswered_harms_no_other():
    def run_rank():
        kept = open_control_group(dist.group.WORLD)
        dropped = GlooControlGroup(kept._plane, timedelta(seconds=0.1))
        if dist.get_rank() == 0:
            dropped.start_all_reduce_max([1])
        time.sleep(0.4)
        assert kept.all_reduce_max([dist.get_rank()]) == [1]
        if dist.get_rank() == 1:
            dropped.all_reduce_max([1])  # which ends the other's thread

    run_threads(2, run_rank)


@pytest.mark.parametrize("pending", [False, True])
def test_a_timeout_fails_every_rank_and_the_next_optimizer_connects_again(pending):
    all_here = threading.Barrier(6, timeout=30)

    def run_rank():
        first = open_control_group(dist.group.WORLD)
        quick = GlooControlGroup(first._plane, timedelta(seconds=0.1))
        all_here.wait()
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"Timed out|Application timeout"):
                quick.start_all_reduce_max([0]).result() if pending else quick.all_reduce_max([0])
        all_here.wait()
        second = open_control_group(dist.group.WORLD)  # rank 3 has no connection to rank 0
        assert second._plane is not first._plane and second.all_reduce_max([dist.get_rank()]) == [5]

    run_threads(6, run_rank)


def test_a_rank_that_builds_alone_is_told_so():
    def build_alone(words):
        quick = mock.patch.object(comm.store, "group_timeout", lambda group: timedelta(seconds=0.1))
        with quick, pytest.raises(fd.RankMismatchError, match=words):
            open_control_group(dist.group.WORLD)

    def run_ranks():
        if dist.get_rank() == 0:
            build_alone("Only 1 of the group's 2 ranks")
        all_here.wait()
        assert open_control_group(dist.group.WORLD).all_reduce_max([dist.get_rank()]) == [1]
        if dist.get_rank() == 0:
            build_alone("did not begin to build this optimizer")
        all_here.wait()

    all_here = threading.Barrier(2, timeout=30)
    run_threads(2, run_ranks)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("killed", [[0], [1], [0, 2], [1, 2]], ids=str)
@pytest.mark.parametrize("late", [0, 1])
def test_a_restart_meets_although_the_last_run_was_killed_in_a_meeting(killed, late):
    store = CountingStore()

    def meet(rank):
        return comm.store.meet(comm.store.Members((0, 1, 2), rank, timedelta(seconds=30)), None, store)

    def arrive(rank):
        time.sleep(0.1 * (rank == late))
        return meet(rank).add("visitors", 1)

    def die_rather_than_wait(keys, *timeout):
        if not store.check(keys):
            raise Killed

    for _ in range(2):  # the second time after a complete meeting
        for rank in killed:
            with mock.patch.object(store, "wait", die_rather_than_wait), pytest.raises(Killed):
                meet(rank)
        with ThreadPoolExecutor(3) as pool:
            assert sorted(pool.map(arrive, range(3))) == [1, 2, 3]


def test_a_large_group_spares_the_store_while_it_waits():
    def looks(size):
        store = mock.Mock(**{"check.return_value": False})
        clock = iter(range(1000))
        with mock.patch.object(watchdog, "time", mock.Mock(monotonic=lambda: next(clock) / 4)):
            find_deadlock = watchdog.Watch(watchdog.Watchdog(store, 5, size), 0).begin_wait()
            assert not any(find_deadlock() for _ in range(200))
        return store.check.call_count / 2

    assert looks(8) == 200 and looks(16_384) == 1


def build_on_a_missing_interface():
    control_plane._planes.current().clear()  # as in a new process
    wrong = {"GLOO_SOCKET_IFNAME": "no-such0"} if dist.get_rank() else {}
    words = r"On rank 1: .*GLOO_SOCKET_IFNAME is 'no-such0'.* has .*lo"
    with mock.patch.dict(os.environ, wrong), pytest.raises(fd.ConfigError, match=words):
        build(transport="native")
    train(*build(), 1)


def test_a_wrong_interface_on_one_rank_is_named_on_all(ranks):
    ranks.run(2, build_on_a_missing_interface)


def test_a_transport_without_lazy_connections_connects_at_once():
    create = dist.ProcessGroupGloo.create_device

    def refuse_lazy(lazy_init, **where):
        if lazy_init:
            raise RuntimeError("UV transport does not support lazy init")
        return create(lazy_init=False, **where or {"hostname": "127.0.0.1"})

    with mock.patch.multiple(
        dist.ProcessGroupGloo, create_device=refuse_lazy, create_default_device=refuse_lazy
    ):
        run_threads(3, lambda: use_every_collective(open_control_group(dist.group.WORLD), [1]))
