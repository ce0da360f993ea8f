"""Chooses one node size for a whole model-parallel job.

Megatron all-reduces some `main_grad`s between tensor-parallel ranks and between pipeline stages after the
reduce-scatter. So those ranks must own the same shards, and two levels change which rank owns which.
"""

import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from fp8_distopt.comm import nodes
from fp8_distopt.optim.options import require_count


def node_size_of_job(
    asked: int | None,
    shard_groups: Sequence[dist.ProcessGroup | None],
    job_groups: Sequence[dist.ProcessGroup],
    device: torch.device,
) -> int:
    """Collective. Return the node size, or 1 unless the nodes divide every rank's `shard_groups` alike."""

    def all_reduce_max(values: Sequence[int]) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device=device)
        for group in job_groups:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return tensor.tolist()

    require_count("node_size", asked, "ranks")
    launched = nodes.launcher_node_size(all_reduce_max)
    size = asked or launched
    divisions = [nodes.by_node(dist.get_process_group_ranks(group), size) for group in shard_groups if group]
    digest = zlib.crc32(repr((size, divisions)).encode())
    highest, negated_lowest = all_reduce_max([digest, -digest])
    return size if highest == -negated_lowest else 1
