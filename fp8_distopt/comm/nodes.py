"""Which ranks share a node, according to the launcher or the `node_size` keyword."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

# Each launcher's variables for the number of ranks on this node, and for this rank's place among them.
_LAUNCHERS = (
    ("LOCAL_WORLD_SIZE", "LOCAL_RANK"),  # torchrun, Accelerate
    ("LOCAL_SIZE", "LOCAL_RANK"),  # DeepSpeed
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MPI_LOCALNRANKS", "MPI_LOCALRANKID"),  # MPICH, Intel MPI
    ("SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID"),  # as "8(x4)"
)

AllReduceMax = Callable[[Sequence[int]], Sequence[int]]


def launcher_node_size(job_rank: int, all_reduce_max: AllReduceMax) -> int:
    """Collective. Return how many consecutive ranks the launcher put on each node, or 1 if it did not."""
    own = 1
    for count, place in _LAUNCHERS:
        if found := re.match(r"[1-9]\d{0,8}", os.environ.get(count, "")):
            own = int(found[0]) if os.environ.get(place) == str(job_rank % int(found[0])) else 1
            break
    highest, negated_lowest = all_reduce_max([own, -own])
    return own if highest == -negated_lowest else 1


def by_node(job_ranks: Sequence[int], node_size: int) -> list[list[int]] | None:
    """Return the positions in `job_ranks` of each node's ranks, or None if two levels cannot divide them.

    That takes several nodes, each with the same number of these ranks, and more than one.
    """
    found: defaultdict[int, list[int]] = defaultdict(list)
    for position, rank in enumerate(job_ranks):
        found[rank // node_size].append(position)
    nodes = list(found.values())
    is_even = all(len(node) == len(nodes[0]) for node in nodes)
    return nodes if is_even and 1 < len(nodes) < len(job_ranks) else None
