"""The connections that all control groups of one set of ranks share, and the collectives on them.

A rank talks only to those whose distance from it is a power of two, in either direction around the ring. That
makes about 2 log2(ranks) connections. Gloo opens each at its first use, with one key of the store.

Each control group has a *channel*, which is part of its messages' tags, so groups may interleave freely.
"""

from __future__ import annotations

import itertools
import struct
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from fp8_distopt.comm.gloo import Gloo, batch_scheduling, explaining_failure, meet_with_devices
from fp8_distopt.comm.store import JobCache, Members
from fp8_distopt.comm.thread import CommThread
from fp8_distopt.comm.watchdog import Watchdog
from fp8_distopt.errors import RankMismatchError
from fp8_distopt.runtime.torch_private import gloo_backend, no_dispatch_modes

_CHANNELS, _TAGS_PER_CHANNEL = 2**23 - 1, 2**8  # a tag has 31 bits, and the last channel is never used
_UNUSED_TAG = _CHANNELS * _TAGS_PER_CHANNEL
_LENGTH = struct.Struct("<q")
_GLOO_CONNECT_FACTOR = 5  # gloo waits that many timeouts for a connection

_planes: JobCache[tuple[int, ...], ControlPlane] = JobCache()


class ControlPlane:
    """Its collectives are thread-safe. The ranks must take channels in one order."""

    def __init__(self, gloo: Gloo, store: dist.Store | None = None) -> None:
        self._gloo, self.rank, self.size = gloo, gloo.rank(), gloo.size()
        self._distances = [2**hop for hop in range((self.size - 1).bit_length())]
        self._channels = itertools.count()
        self._idle_threads: list[CommThread] = []
        self.watchdog = None if store is None else Watchdog(store, self.rank, self.size)
        weakref.finalize(self, _close_all, self._idle_threads)

    def new_channel(self) -> int:
        return next(self._channels) % _CHANNELS

    def borrow_thread(self) -> CommThread:
        """A channel needs a thread to itself while it waits, since ranks serve channels in any order."""
        try:
            return self._idle_threads.pop()
        except IndexError:
            return CommThread("fp8_distopt-control")

    def return_thread(self, thread: CommThread) -> None:
        self._idle_threads.append(thread)

    def all_reduce_max(self, values: Sequence[int], tag: int, timeout: timedelta) -> list[int]:
        """By dissemination, which takes log2(ranks) hops where gloo's ring takes 2 * ranks."""
        with self._communicating():
            maxima = torch.tensor(list(values), dtype=torch.int64, device="cpu")
            received = torch.empty_like(maxima)
            for distance in self._distances:
                source, target = (self.rank - distance) % self.size, (self.rank + distance) % self.size
                launches = [(self._gloo.recv, received, source), (self._gloo.send, maxima, target)]
                # A first launch blocks until the peer makes its own. In one order, they would form a chain.
                launches = launches[::-1] if self.rank & distance else launches
                for work in [launch([tensor], peer, tag) for launch, tensor, peer in launches]:
                    work.wait(timeout)
                torch.maximum(maxima, received, out=maxima)
            return maxima.tolist()

    def broadcast(self, root: int, data: bytes, tag: int, timeout: timedelta) -> bytes:
        """Down a binomial tree."""
        place = (self.rank - root) % self.size
        with self._communicating():
            for distance in reversed(self._distances):
                if place % (2 * distance) == distance:
                    data = self._receive((self.rank - distance) % self.size, tag, timeout)
                elif place % (2 * distance) == 0 and place + distance < self.size:
                    self._send(data, (self.rank + distance) % self.size, tag, timeout)
        return data

    def gather(self, data: bytes, tag: int, timeout: timedelta) -> list[bytes]:
        """Up a binomial tree, to rank 0. The others get an empty list."""
        subtrees = [_LENGTH.pack(len(data)), data]
        with self._communicating():
            for distance in self._distances:
                if self.rank & distance:
                    self._send(b"".join(subtrees), self.rank - distance, tag, timeout)
                    return []
                if self.rank + distance < self.size:
                    subtrees.append(self._receive(self.rank + distance, tag, timeout))
        return [data, *(each for subtree in subtrees[2:] for each in _split_records(subtree))]

    def disconnect(self) -> None:
        """Close all connections, so that the peers fail too, and do not wait for this rank."""
        for peer in {(self.rank + sign * each) % self.size for each in self._distances for sign in (1, -1)}:
            with suppress(RuntimeError), no_dispatch_modes():  # a timeout is the only way to make gloo close
                nothing = torch.empty(1, dtype=torch.uint8, device="cpu")
                self._gloo.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        with no_dispatch_modes():  # control values are not part of a traced or fake step
            try:
                yield
            except BaseException:
                self.disconnect()  # a receive that is dropped unfinished would block its connection for good
                raise

    def _send(self, data: bytes, peer: int, tag: int, timeout: timedelta) -> None:
        parts = [_LENGTH.pack(len(data)), data] if data else [_LENGTH.pack(0)]
        for work in [self._gloo.send([_as_tensor(bytearray(part))], peer, tag) for part in parts]:
            work.wait(timeout)

    def _receive(self, peer: int, tag: int, timeout: timedelta) -> bytes:
        header = bytearray(_LENGTH.size)
        self._gloo.recv([_as_tensor(header)], peer, tag).wait(timeout)
        if data := bytearray(_LENGTH.unpack(header)[0]):
            self._gloo.recv([_as_tensor(data)], peer, tag).wait(timeout)
        return bytes(data)


def tags_of(channel: int) -> Iterator[int]:
    """Gloo keeps the order of messages with one tag, so a few can be used in turn."""
    return itertools.cycle(range(channel * _TAGS_PER_CHANNEL, (channel + 1) * _TAGS_PER_CHANNEL))


def shared_plane(members: Members) -> ControlPlane:
    """Collective. Return the process's plane of these ranks. Connect, the first time and after a failure."""
    planes = _planes.current()
    if (plane := planes.get(members.ranks)) is not None and _answers(plane, members):
        return plane
    planes.pop(members.ranks, None)
    store, devices = meet_with_devices(members, lazy=True)
    with batch_scheduling(), explaining_failure():
        timeout = max(members.timeout / _GLOO_CONNECT_FACTOR, min(members.timeout, timedelta(seconds=2)))
        gloo = gloo_backend(store, members.rank, members.size, timeout, devices, threads=1)
        plane = ControlPlane(gloo, store)
        _greet(plane, members.timeout)  # opens every connection, so that no later launch blocks
    planes[members.ranks] = plane
    return plane


def _greet(plane: ControlPlane, timeout: timedelta) -> None:
    plane.all_reduce_max([0], next(tags_of(plane.new_channel())), timeout)


def _answers(plane: ControlPlane, members: Members) -> bool:
    """All ranks get one answer, because a rank that has seen a failure has closed its connections."""
    began, seconds = time.monotonic(), members.timeout.total_seconds()
    try:
        _greet(plane, members.timeout)
    except RuntimeError as error:
        if time.monotonic() - began >= seconds:
            raise RankMismatchError(
                f"Some of the group's {members.size} ranks did not begin to build this optimizer within "
                f"{seconds:g} s. Build it on all of them, or look for an earlier error on the others."
            ) from error
        return False
    return True


def _as_tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _split_records(records: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(records):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(records, end)[0]
        yield records[start:end]


def _close_all(threads: list[CommThread]) -> None:
    while threads:
        threads.pop().close()
