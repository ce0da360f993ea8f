"""Allocates the optimizer's real buffers on the meta device, so that a plan needs no formulas for bytes.

The result lacks gloo's staging buffer, and the engine's small per-tensor tables.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from fp8_distopt.comm.nodes import by_node
from fp8_distopt.layout import MIB
from fp8_distopt.optim.buffers.attributes import BucketGroup, ParamAttributes
from fp8_distopt.optim.buffers.param_and_grad_buffer import ParamAndGradBuffer, Sharding
from fp8_distopt.optim.buffers.param_table import ParamTable
from fp8_distopt.optim.buffers.pool import SharedPools
from fp8_distopt.optim.components import allocate
from fp8_distopt.optim.memory import MemoryReport, memory_report, sum_reports
from fp8_distopt.optim.rules.adamw import AdamW
from fp8_distopt.optim.weights.fp8_scales import Fp8Scales
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.nemo.config import NemoConfig
from fp8_distopt.runtime import devices


class Nodes(NamedTuple):
    """Each node has `size` consecutive ranks. With `flat`, the collectives ignore that."""

    size: int = 1
    flat: bool = False


class Allocation(NamedTuple):
    """One engine's buffers on rank 0, and how many ranks of its two groups are on that rank's node."""

    buffer: ParamAndGradBuffer
    scales: Fp8Scales
    local_shards: int
    local_replicas: int
    uses_rings: bool  # as NCCL does. Between CPUs, each rank sends to each peer directly.


def allocate_model(
    model: nn.Module, config: TrainConfig, ranks: int, device: torch.device, nodes: Nodes
) -> Allocation:
    """Allocate rank 0's buffers in a data-parallel job."""
    table = ParamTable(
        [{"params": list(model.parameters()), "precision": config.precision}], [AdamW()], model
    )
    shards, pools = config.shard_size or ranks, SharedPools()
    settings = config.shard_grads, config.bucket_cap_mb, device, nodes, pools
    allocation = _allocate(table, range(ranks), shards, *settings)
    pools.allocate()
    return allocation


def allocate_stage(
    chunks: Sequence[nn.Module], config: NemoConfig, ranks: int, device: torch.device, nodes: Nodes
) -> list[Allocation]:
    """Allocate one rank of a Megatron pipeline stage: an engine for each chunk and data-parallel group."""
    params = [param for chunk in chunks for param in chunk.parameters()]
    pools = SharedPools(sum(p.numel() * config.optim.precision.grad_bytes(p.dtype) for p in params))
    engines = [
        each for chunk in chunks for each in _allocate_chunk(chunk, config, ranks, device, nodes, pools)
    ]
    pools.allocate()
    return engines


def rank_report(engines: Sequence[Allocation], backwards: int = 1) -> MemoryReport:
    return sum_reports([memory_report(each.buffer, each.scales, backwards=backwards) for each in engines])


def data_parallel_group(config: NemoConfig, ranks: int, name: str) -> range:
    """Return the ranks that have a copy of rank 0's parameter `name`, in Megatron's order of ranks."""
    parallel = config.parallel
    experts = parallel.expert if ".experts." in name else 1
    stride = parallel.tensor * experts * (parallel.pipeline if parallel.pipeline_before_data else 1)
    return range(0, parallel.data(ranks) * parallel.context // experts * stride, stride)


def _allocate(
    table: ParamTable,
    group: range,
    shards: int,
    shard_grads: bool,
    cap_mb: float | None,
    device: torch.device,
    nodes: Nodes,
    pools: SharedPools,
) -> Allocation:
    row, column = group[:shards], group[::shards]
    levels = (1 if nodes.flat else _first_level(part, nodes.size) for part in (row, column))
    sharding = Sharding(0, shards, len(column), shards > 1, shard_grads and shards > 1, *levels)
    local_shards, local_replicas = (min(len(part), -(-nodes.size // part.step)) for part in (row, column))
    buffer, scales = allocate(table, sharding, cap_mb, device, pools)
    return Allocation(buffer, scales, local_shards, local_replicas, not devices.is_host(device))


@cache
def _first_level(ranks: range, node_size: int) -> int:
    return len(found[0]) if node_size > 1 and (found := by_node(ranks, node_size)) else 1


def _allocate_chunk(
    chunk: nn.Module, config: NemoConfig, ranks: int, device: torch.device, nodes: Nodes, pools: SharedPools
) -> Iterator[Allocation]:
    optim, cap_mb = config.optim, config.optim.bucket_cap_mb
    if optim.bucket_elements:
        sizes = (optim.precision.grad_bytes(param.dtype) for param in chunk.parameters())
        cap_mb = optim.bucket_elements * min(sizes) / MIB
    attributes = {id(p): ParamAttributes(_bucket_group(name, config)) for name, p in chunk.named_parameters()}
    by_group: dict[range, list[nn.Parameter]] = {}
    for name, param in chunk.named_parameters():
        by_group.setdefault(data_parallel_group(config, ranks, name), []).append(param)
    for group, params in by_group.items():
        table = ParamTable([{"params": params, "precision": optim.precision}], [AdamW()], chunk, attributes)
        shards = len(group) // config.state_copies(ranks)
        yield _allocate(table, group, shards, optim.shard_grads, cap_mb, device, nodes, pools)


def _bucket_group(name: str, config: NemoConfig) -> BucketGroup:
    """Mirror the adapter's bucket groups. Gradients that `finalize_model_grads` reduces are deferred."""
    parallel, shard_grads = config.parallel, config.optim.shard_grads
    is_embedding = "word_embeddings" in name or name.startswith("output_layer")
    if is_embedding and config.shape.tied and parallel.pipeline > 1:
        return BucketGroup("tied", shard_grads)
    is_qk_norm = "q_layernorm" in name or "k_layernorm" in name
    is_replicated = any(word in name for word in ("layernorm", "router", "proj.bias", "fc2.bias"))
    needs_finalize = (is_qk_norm and parallel.tensor > 1) or (is_replicated and parallel.sequence)
    group = "first layer" * name.startswith("decoder.layers.0.") or "embedding" * name.startswith("embedding")
    return BucketGroup(group, shard_grads and needs_finalize)
