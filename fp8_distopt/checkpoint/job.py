"""The ranks that share a checkpoint.

A *partition* is the part of the model that one data-parallel group holds: its tensor-parallel shards of its
pipeline stages. Each partition saves and loads over its own group. The `Job` joins them for the commit, and
so that they fail together.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

import torch.distributed as dist

from fp8_distopt.checkpoint.heartbeat import slow_io
from fp8_distopt.checkpoint.stages import Model, are_numbered, stage_labels
from fp8_distopt.comm.agreement import all_gather_json, first_difference
from fp8_distopt.comm.control import ControlGroup, GlooControlGroup, LocalControlGroup
from fp8_distopt.comm.control_plane import shared_plane
from fp8_distopt.comm.mesh import Peers
from fp8_distopt.comm.store import Members
from fp8_distopt.errors import RankMismatchError
from fp8_distopt.optim.engine import CollectiveCall
from fp8_distopt.optim.optimizer import DistributedOptimizer
from fp8_distopt.runtime.torch_private import group_timeout


@dataclass(frozen=True)
class Job:
    control: ControlGroup  # of all its ranks
    data_parallel: ControlGroup
    layout: list[list[str]]  # the stage labels of each partition, by pipeline rank and then by global rank
    partition: int  # this rank's place in `layout`
    members: list[int]  # the ranks of its partition, as `control` numbers them
    may_lack_stages: bool = False  # a rank that loads only its own stages, without an optimizer

    @property
    def stages(self) -> list[str]:
        return self.layout[self.partition]

    def together(self) -> AbstractContextManager[object]:
        """Collective. A block that communicates within each partition, and fails on all if it does on one."""
        return nullcontext() if len(self.layout) == 1 else slow_io(self.control)

    def from_each_partition(self, value: Any) -> list[Any]:
        """Collective. Return the JSON value that each partition's first rank passed, in no fixed order."""
        if len(self.layout) == 1:
            return [value]
        return all_gather_json(self.control, value if self.data_parallel.rank == 0 else None)

    def for_background_thread(self) -> Job:
        control, data_parallel = (each.for_background_thread() for each in (self.control, self.data_parallel))
        return replace(self, control=control, data_parallel=data_parallel)


def open_job(call: CollectiveCall, model: Model, optimizers: Sequence[DistributedOptimizer]) -> Job:
    """Collective over the data, tensor and pipeline ranks. Without an optimizer, a rank is a job alone."""
    if not optimizers:
        alone = LocalControlGroup()
        return Job(alone, alone, [stage_labels(model, 0, 1)], 0, [0], are_numbered(model))
    meshes = [optimizer._engine.state.mesh for optimizer in optimizers]
    tensor, pipeline = (
        max((m.tensor for m in meshes), key=_size),
        max((m.pipeline for m in meshes), key=_size),
    )
    own, labels = meshes[0].control, stage_labels(model, pipeline.rank, pipeline.size)
    links = [peers for peers in (tensor, pipeline) if peers.control.size > 1]
    if not links:
        return Job(own, own, [labels], 0, list(range(own.size)))

    ranks = own_ranks = meshes[0].job_ranks
    # Twice, since the tensor ranks of a stage without DTensors find each other only through another stage.
    for peers in links * 2:
        ranks = sorted({rank for each in all_gather_json(peers.control, ranks) for rank in each})
    timeout = group_timeout(cast(dist.ProcessGroup, links[0].group))
    members = Members(tuple(ranks), ranks.index(dist.get_rank()), timeout)
    control = GlooControlGroup(shared_plane(members), timeout)
    if difference := first_difference(control, [f"called {call.value}"]):
        raise RankMismatchError(f"{difference} Make the same call on all tensor and pipeline ranks.")
    place = [pipeline.rank, own_ranks[0], labels]
    places = sorted(all_gather_json(control, place if own.rank == 0 else None))
    numbers = {rank: number for number, rank in enumerate(ranks)}
    return Job(
        control, own, [stages for *_, stages in places], places.index(place), [numbers[r] for r in own_ranks]
    )


def _size(peers: Peers) -> int:
    return peers.size
