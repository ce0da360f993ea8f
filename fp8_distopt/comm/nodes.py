"""Which ranks share a node, according to the launcher or the `node_size` keyword."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch.distributed as dist

from fp8_distopt.runtime import launcher

AllReduceMax = Callable[[Sequence[int]], Sequence[int]]


def launcher_node_size(all_reduce_max: AllReduceMax) -> int:
    """Collective. Return how many consecutive ranks the launcher put on each node, or 1 if it did not."""
    count, place = launcher.place_on_node(dist.get_world_size()) or (1, None)
    own = count if place == str(dist.get_rank() % count) else 1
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
