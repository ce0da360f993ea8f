"""Runs each collective of training on the optimizer's own transports, checks its result, and times it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from fp8_distopt.comm import unequal
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.comm.mesh import Mesh
from fp8_distopt.comm.transport import Collectives, Transport
from fp8_distopt.comm.two_level import TwoLevels
from fp8_distopt.layout import ShardSizes
from fp8_distopt.runtime import devices

_REPEATS = 3  # after one run that connects


class Trial(NamedTuple):
    """One run of a collective. Afterwards, `result()` must equal `expected`."""

    run: Callable[[], object]
    result: Callable[[], torch.Tensor]
    expected: torch.Tensor
    sent_bytes: int  # by each rank; 0 for a small message, whose time is what matters


@dataclass(frozen=True)
class Collective:
    name: str
    prepare: Callable[[], Trial]


def collectives_of(mesh: Mesh, device: torch.device, nbytes: int) -> Iterator[tuple[str, list[Collective]]]:
    """Yield a title for each group that training uses, with its collectives."""

    def bucket_collectives(group: Transport) -> list[Collective]:
        kinds = {"reduce-scatter": _reduce_scatter, "all-to-all": _all_to_all, "all-gather": _all_gather}
        kinds |= {"via one owner": _through_an_owner}
        return [Collective(name, partial(kind, group, device, nbytes)) for name, kind in kinds.items()]

    for name, group in (("Shard groups", mesh.shards), ("Replica groups", mesh.replicas)):
        if isinstance(group, TwoLevels):
            yield f"{name}, within a node: {group.within.size} ranks", bucket_collectives(group.within)
            yield f"{name}, across nodes: {group.across.size} ranks", bucket_collectives(group.across)
            gather = Collective("all-gather", partial(_all_gather, group, device, nbytes))
            yield f"{name}, both levels: {group.size} ranks", [gather]
        elif group.size > 1:
            yield f"{name}: {group.size} ranks", bucket_collectives(group)
    if (world := mesh.world).size > 1:
        whole = [
            Collective("broadcast", partial(_broadcast, world, device, nbytes)),
            Collective("small all-reduces", partial(_all_reduces, world, device)),
            Collective("control message", partial(_control_message, mesh.control)),
        ]
        yield f"All {world.size} ranks", whole


def measure(collective: Collective, control: ControlGroup, device: torch.device) -> tuple[str, str | None]:
    """Collective. Return the speed on the slowest rank, and what is wrong with this rank's results."""
    seconds, problem = [], None
    for _ in range(1 + _REPEATS):
        trial = collective.prepare()
        devices.synchronize(device)
        control.all_reduce_max([0])
        began = time.perf_counter()
        trial.run()
        devices.synchronize(device)
        seconds.append(time.perf_counter() - began)
        if wrong := int((trial.result() != trial.expected).sum()):
            problem = f"{wrong} of {trial.expected.numel()} values are wrong"
    micros = max(1, round(statistics.median(seconds[1:]) * 1e6))
    (slowest,) = control.all_reduce_max([micros * control.size + control.rank])
    micros, rank = divmod(slowest, control.size)
    bandwidth = f"{trial.sent_bytes / micros / 1e3:.3g} GB/s, " if trial.sent_bytes else ""
    return f"{bandwidth}{micros / 1e3:.2f} ms on the slowest rank, {rank}", problem


def _positions(group: Collectives, device: torch.device, nbytes: int) -> torch.Tensor:
    """Return about `nbytes` of int32, each its own index, with a row for each rank."""
    width = max(1, nbytes // 4 // group.size)
    return torch.arange(group.size * width, dtype=torch.int32, device=device).view(group.size, width)


def _to_peers(rows: torch.Tensor) -> int:
    return rows.nbytes // len(rows) * (len(rows) - 1)


def _reduce_scatter(group: Transport, device: torch.device, nbytes: int) -> Trial:
    """The terms are small integers, so every order of the sums gives one result in FP32."""
    base = (_positions(group, device, nbytes) % 251).float()
    rows, offsets = base + (1 + group.rank % 127), sum(1 + rank % 127 for rank in range(group.size))
    expected = base[group.rank] * group.size + offsets
    return Trial(
        lambda: group.reduce_scatter(rows.view(-1)).wait(),
        lambda: rows[group.rank],
        expected,
        _to_peers(rows),
    )


def _all_to_all(group: Transport, device: torch.device, nbytes: int) -> Trial:
    positions = _positions(group, device, nbytes)
    outgoing, incoming = positions + 7 * group.rank, torch.full_like(positions, -1)
    peers = torch.tensor([r for r in range(group.size) if r != group.rank], dtype=torch.int32, device=device)
    expected = positions[group.rank] + 7 * peers[:, None]
    return Trial(
        lambda: group.all_to_all(outgoing, incoming).wait(),
        lambda: incoming.index_select(0, peers),
        expected,
        _to_peers(outgoing),
    )


def _all_gather(group: Collectives, device: torch.device, nbytes: int) -> Trial:
    expected = _positions(group, device, nbytes)
    rows = torch.full_like(expected, -1)
    rows[group.rank] = expected[group.rank]
    return Trial(lambda: group.all_gather(rows.view(-1)).wait(), lambda: rows, expected, _to_peers(rows))


def _through_an_owner(group: Transport, device: torch.device, nbytes: int) -> Trial:
    """Muon's three collectives, on one shard: the last rank gets a sum and its terms, and returns both."""
    base = (_positions(group, device, nbytes)[0] % 251).float()
    own, owner = base + group.rank % 127, group.size - 1
    sizes, summed = ShardSizes(group.size, {owner: len(own)}), own.clone()
    terms = own.expand(group.size, -1)[:, : len(own) * (group.rank == owner)].clone()

    def run() -> None:
        unequal.reduce_scatter(group, summed, sizes).wait()
        unequal.deliver(group, own, terms, sizes).wait()
        if group.rank == owner:
            summed.add_(terms[:owner].sum(0))
        unequal.all_gather(group, summed, sizes).wait()

    offsets = sum(rank % 127 for rank in (*range(group.size), *range(owner)))
    return Trial(run, lambda: summed, base * (group.size + owner) + offsets, 0)


def _broadcast(group: Transport, device: torch.device, nbytes: int) -> Trial:
    expected = _positions(group, device, nbytes).view(-1)
    values = torch.full_like(expected, -1) if group.rank else expected.clone()
    return Trial(partial(group.broadcast, values), lambda: values, expected, values.nbytes)


def _all_reduces(group: Transport, device: torch.device) -> Trial:
    """A step has one sum for the norm, and one maximum for the FP8 scales."""
    total = torch.tensor([1.0 + group.rank % 127], device=device)
    highest = torch.tensor([group.rank, -group.rank], dtype=torch.int32, device=device)
    expected = [float(sum(1 + rank % 127 for rank in range(group.size))), group.size - 1, 0]

    def run() -> None:
        group.all_reduce(total, "sum")
        group.all_reduce(highest, "max")

    return Trial(run, lambda: torch.cat([total, highest.float()]), torch.tensor(expected, device=device), 0)


def _control_message(control: ControlGroup) -> Trial:
    reply: list[int] = []
    return Trial(
        lambda: reply.extend(control.all_reduce_max([control.rank, -control.rank])),
        lambda: torch.tensor(reply),
        torch.tensor([control.size - 1, 0]),
        0,
    )
