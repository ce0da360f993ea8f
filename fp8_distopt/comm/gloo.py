"""Private gloo groups, which carry control messages, and the tensors of CPUs and of staged devices."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch.distributed as dist

from fp8_distopt.comm.store import Members, meet
from fp8_distopt.errors import ConfigError
from fp8_distopt.runtime.torch_private import gloo_backend

Gloo = Any  # dist.ProcessGroupGloo, whose type stub lacks its methods

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


class Tag(IntEnum):
    """The kinds of message that share a transport's gloo group."""

    REDUCE = 0
    GATHER = 1
    SMALL = 2
    DELIVER = 3


def message_tag(kind: Tag, number: int) -> int:
    return number % 2**28 * len(Tag) + kind


def open_private_gloo(group: dist.ProcessGroup, part: Sequence[int] | None = None) -> Gloo:
    """Collective over `part`. Connect each of those ranks of `group`, or of all its ranks, to every other."""
    members = Members.of(group, part)
    store, devices = meet_with_devices(members, lazy=False)
    with batch_scheduling(), explaining_failure():
        gloo = gloo_backend(store, members.rank, members.size, members.timeout, devices)
        gloo.barrier().wait()  # a rank that closed earlier would fail those still connecting
    return gloo


def join_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Gloo:
    """Collective. As `open_private_gloo`, for ranks that share a store but no process group."""
    gloo = gloo_backend(store, rank, size, timeout, network_devices(lazy=False))
    gloo.barrier().wait()
    return gloo


def meet_with_devices(members: Members, lazy: bool) -> tuple[dist.Store, list[Any]]:
    """Collective. Return a store and gloo's devices. If a rank has no such network interface, all raise."""
    devices, problem = [], None
    try:
        with batch_scheduling():
            devices = network_devices(lazy)
    except ConfigError as error:
        problem = str(error)
    return meet(members, problem), devices


def network_devices(lazy: bool) -> list[Any]:
    """Listen on the interfaces that torch would use. A `lazy` device connects to a peer at its first use."""
    gloo: Any = dist.ProcessGroupGloo
    names = os.environ.get(INTERFACE_VARIABLE, "")
    if lazy:
        with suppress(RuntimeError):  # only plain TCP can, and not TLS or the libuv of macOS and Windows
            if len(names) > 1:
                return [gloo.create_device(interface=names.split(",")[0], lazy_init=True)]
            return [gloo.create_default_device(lazy_init=True)]
    try:
        if len(names) > 1:  # torch ignores a shorter value
            return [gloo.create_device(interface=name, lazy_init=False) for name in names.split(",")]
        return [gloo.create_default_device(lazy_init=False)]
    except RuntimeError as error:
        raise ConfigError(f"gloo cannot listen on the network ({_cause(error)}). {_advice()}") from error


@contextmanager
def explaining_failure() -> Iterator[None]:
    """Wrap the first use of a group's connections."""
    try:
        yield
    except RuntimeError as error:
        raise ConfigError(
            f"gloo cannot connect {socket.gethostname()} to the other ranks ({_cause(error)}). Unless one of "
            f"them has failed first, the network is at fault. {_advice()}"
        ) from error


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Start new threads under SCHED_BATCH, where waking does not preempt.

    On a busy core, gloo's thread would otherwise preempt the sender that holds its lock, and spin on the
    lock.
    """
    try:
        if changed := os.sched_getscheduler(0) == os.SCHED_OTHER:  # 0 is this thread; new threads inherit
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    except (AttributeError, OSError):
        changed = False
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _cause(error: Exception) -> str:
    """Return the first line of gloo's message, without the source file that it begins with."""
    line = str(error).partition("\n")[0]
    return line.partition("] ")[2] if line.startswith("[") and "] " in line else line


def _advice() -> str:
    names = os.environ.get(INTERFACE_VARIABLE)
    state = f"{INTERFACE_VARIABLE} is {names!r}" if names else f"{INTERFACE_VARIABLE} is not set"
    known = ""
    with suppress(OSError):
        known = f" {socket.gethostname()} has {', '.join(name for _, name in socket.if_nameindex())}."
    return (
        f"{state}. Set it to the exact name of an interface that has an address and reaches all nodes.{known}"
    )
