"""Allocates the optimizer's real buffers on the meta device, so that a plan needs no formulas for bytes.

The result lacks gloo's staging buffer, and the engine's small per-tensor tables. Under Muon the ranks hold
different amounts, and it is that of the fullest.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from fp8_distopt.comm.nodes import by_node
from fp8_distopt.integrations.megatron.muon_settings import QkvRows
from fp8_distopt.layout import CHUNK, MIB
from fp8_distopt.optim.algorithms import AlgorithmChooser
from fp8_distopt.optim.buffers.attributes import BucketGroup, ParamAttributes
from fp8_distopt.optim.buffers.bucket import shard_bytes_per_chunk
from fp8_distopt.optim.buffers.gather_costs import weight_bytes_per_chunk
from fp8_distopt.optim.buffers.param_and_grad_buffer import (
    ParamAndGradBuffer,
    Sharding,
    bucket_cap_bytes,
    plan_buckets,
)
from fp8_distopt.optim.buffers.param_table import BucketKey, ParamTable
from fp8_distopt.optim.buffers.pool import SharedPools
from fp8_distopt.optim.components import allocate
from fp8_distopt.optim.memory import MemoryReport, memory_report, sum_reports
from fp8_distopt.optim.rules.adamw import AdamW
from fp8_distopt.optim.rules.muon import Muon
from fp8_distopt.optim.sharded.selection import Kept
from fp8_distopt.optim.weights.change_gather import ChangeBytes
from fp8_distopt.optim.weights.fp8_scales import Fp8Scales
from fp8_distopt.owners import OwnerLoads
from fp8_distopt.plan.changes import change_costs
from fp8_distopt.precision import resolve_precision
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.gpt.model import GPT
from fp8_distopt.pretrain.gpt.trainer import param_groups
from fp8_distopt.pretrain.nemo.config import NemoConfig
from fp8_distopt.runtime import devices

_PARTITION_DIMS = {"linear_qkv": 0, "linear_fc1": 0, "linear_proj": 1, "linear_fc2": 1}


class Nodes(NamedTuple):
    """Each node has `size` consecutive ranks. With `flat`, the collectives ignore that."""

    size: int = 1
    flat: bool = False


class Allocation(NamedTuple):
    """One engine's buffers on one rank, and how many ranks of its two groups are on that rank's node."""

    buffer: ParamAndGradBuffer
    scales: Fp8Scales
    local_shards: int
    local_replicas: int
    uses_rings: bool  # as NCCL does. Between CPUs, each rank sends to each peer directly.
    device: torch.device
    surplus: float  # the bytes that this rank holds beyond the mean of all ranks
    changed: float | None = None  # under `gather_changes`, the share of FP8 codes that a step changes


class _Engine(NamedTuple):
    """What decides an engine's buffers. Those of one `group` balance their matrices together."""

    table: ParamTable
    group: range
    shards: int
    shard_grads: bool
    cap_mb: float | None
    shard_params: bool = False
    kept: Kept = Kept()


def allocate_model(
    model: nn.Module, config: TrainConfig, ranks: int, device: torch.device, nodes: Nodes
) -> Allocation:
    """Allocate the fullest rank's buffers in a data-parallel job."""
    groups: list[dict[str, Any]] = [{"params": list(model.parameters()), "algorithm": "adamw"}]
    if config.optimizer == "muon" and isinstance(model, GPT):
        groups = param_groups(config, model)
    elif config.optimizer == "muon":
        groups = AlgorithmChooser(model).split({"params": groups[0]["params"]})
    rules = {"adamw": AdamW(), "muon": Muon()}
    groups = [group | {"precision": resolve_precision(config.precision, config.wire)} for group in groups]
    table = ParamTable(groups, [rules[group["algorithm"]] for group in groups], model)
    shards, shard_grads = config.shard_size or ranks, config.shard_grads or config.shard_params
    every = frozenset(table.by_id)
    kept = Kept(
        *(every if keep else frozenset() for keep in (config.keep_for_backward, config.keep_until_step))
    )
    engine = _Engine(
        table, range(ranks), shards, shard_grads, config.bucket_cap_mb, config.shard_params, kept
    )
    return _allocate([engine], device, nodes, SharedPools())[0]


def allocate_stage(
    chunks: Sequence[nn.Module], config: NemoConfig, ranks: int, device: torch.device, nodes: Nodes
) -> list[Allocation]:
    """Allocate one rank of a Megatron pipeline stage: an engine for each chunk and data-parallel group.

    With experts, it is the fullest in both groups at once, which no real rank need be.
    """
    params = [param for chunk in chunks for param in chunk.parameters()]
    pools = SharedPools(sum(p.numel() * config.optim.precision.grad_bytes(p.dtype) for p in params))
    return _allocate(
        [each for chunk in chunks for each in _engines(chunk, config, ranks)], device, nodes, pools
    )


def rank_report(engines: Sequence[Allocation], backwards: int = 1) -> MemoryReport:
    return sum_reports([_report(each, backwards) for each in engines])


def _report(engine: Allocation, backwards: int) -> MemoryReport:
    buffer, changes = engine.buffer, None
    if engine.changed is not None:
        costs = [change_costs(bucket.weights, engine.changed) for bucket in buffer.buckets]
        changes = ChangeBytes(sum(cost.held for cost in costs), sum(cost.saved for cost in costs))
    return memory_report(buffer, engine.scales, backwards=backwards, device=engine.device, changes=changes)


def data_parallel_group(config: NemoConfig, ranks: int, name: str) -> range:
    """Return the ranks that have a copy of rank 0's parameter `name`, in Megatron's order of ranks."""
    parallel = config.parallel
    experts = parallel.expert if ".experts." in name else 1
    stride = parallel.tensor * experts * (parallel.pipeline if parallel.pipeline_before_data else 1)
    return range(0, parallel.data(ranks) * parallel.context // experts * stride, stride)


def _allocate(
    engines: Sequence[_Engine], device: torch.device, nodes: Nodes, pools: SharedPools
) -> list[Allocation]:
    shardings = [_sharding(engine, nodes) for engine in engines]
    trial_loads, loads = (
        defaultdict[range, OwnerLoads](OwnerLoads),
        defaultdict[range, OwnerLoads](OwnerLoads),
    )
    owned, by_group = [], defaultdict[range, Counter[int]](Counter)
    for engine, sharding in zip(engines, shardings, strict=True):
        owned.append(_owned_bytes(engine, sharding, device, pools, trial_loads[engine.group]))
        by_group[engine.group].update(owned[-1])

    allocations = []
    for engine, sharding, own in zip(engines, shardings, owned, strict=True):
        group, shards = engine.group, engine.shards
        fullest = max(by_group[group], key=by_group[group].__getitem__, default=0)
        sharding = replace(sharding, rank=fullest)
        built = allocate(
            engine.table, sharding, engine.cap_mb, device, pools, loads=loads[group], kept=engine.kept
        )
        row, column = (
            min(len(part), -(-nodes.size // part.step)) for part in (group[:shards], group[::shards])
        )
        surplus = own[fullest] - own.total() / shards
        allocations.append(Allocation(*built, row, column, not devices.is_host(device), device, surplus))
    pools.allocate()
    return allocations


def _sharding(engine: _Engine, nodes: Nodes) -> Sharding:
    shards = engine.shards
    row, column = engine.group[:shards], engine.group[::shards]
    within, across = (1 if nodes.flat else _first_level(part, nodes.size) for part in (row, column))
    grads, params = engine.shard_grads and shards > 1, engine.shard_params and shards > 1
    return Sharding(0, shards, len(column), shards > 1, grads, within, across, params)


def _owned_bytes(
    engine: _Engine, sharding: Sharding, device: torch.device, pools: SharedPools, loads: OwnerLoads
) -> Counter[int]:
    """Return the bytes that each shard holds for the buckets whose shards are unequal."""
    table, owned = engine.table, Counter[int]()
    if not any(info.matrices for info in table):
        return owned
    cap = bucket_cap_bytes(table, sharding, engine.cap_mb, pools.grad_bytes or table.grad_bytes(), device)
    for plan in plan_buckets(table, sharding, cap, engine.cap_mb is None, loads):
        if plan.sizes is not None and (formats := (key := cast(BucketKey, plan.key)).formats):
            per_chunk = shard_bytes_per_chunk(formats, sharding.shard_grads and not key.bucket_group.deferred)
            is_whole = engine.kept.leaves_whole(table[placement.index] for placement in plan.placements)
            per_chunk += weight_bytes_per_chunk(key) * (sharding.shard_params and not is_whole)
            owned.update({owner: size // CHUNK * per_chunk for owner, size in plan.sizes.by_owner.items()})
    return owned


@cache
def _first_level(ranks: range, node_size: int) -> int:
    return len(found[0]) if node_size > 1 and (found := by_node(ranks, node_size)) else 1


def _engines(chunk: nn.Module, config: NemoConfig, ranks: int) -> Iterator[_Engine]:
    optim, cap_mb = config.optim, config.optim.bucket_cap_mb
    if optim.bucket_elements:
        sizes = (optim.precision.grad_bytes(param.dtype) for param in chunk.parameters())
        cap_mb = optim.bucket_elements * min(sizes) / MIB
    rules = [AdamW(), *([optim.muon.rule()] if optim.muon else [])]
    attributes: dict[int, ParamAttributes] = {}
    by_group: dict[range, list[list[nn.Parameter]]] = {}  # the parameters of each rule
    for name, param in chunk.named_parameters():
        attributes[id(param)] = ParamAttributes(_bucket_group(name, config))
        if is_muon := bool(optim.muon) and param.dim() == 2 and not _is_embedding(name):
            attributes[id(param)] = _as_matrix(attributes[id(param)], name, len(param), config)
        by_group.setdefault(data_parallel_group(config, ranks, name), [[] for _ in rules])[is_muon].append(
            param
        )
    for group, by_rule in by_group.items():
        groups = [{"params": params, "precision": optim.precision} for params in by_rule]
        shards = len(group) // config.state_copies(ranks)
        yield _Engine(ParamTable(groups, rules, chunk, attributes), group, shards, optim.shard_grads, cap_mb)


def _is_embedding(name: str) -> bool:
    return "word_embeddings" in name or name.startswith("output_layer")


def _as_matrix(attributes: ParamAttributes, name: str, rows: int, config: NemoConfig) -> ParamAttributes:
    """Mirror how the adapter splits a matrix, and joins it with the other tensor-parallel ranks' shards."""
    shape, settings, layer = config.shape, config.optim.muon, name.split(".")[-2]
    assert settings is not None
    qkv = QkvRows.of(shape.heads, shape.query_groups, shape.head_width) if layer == "linear_qkv" else None
    split, parallel = settings.matrix_attributes(
        rows, qkv, _PARTITION_DIMS.get(layer), config.parallel.tensor
    )
    return replace(attributes, split=split, tensor_parallel=parallel)


def _bucket_group(name: str, config: NemoConfig) -> BucketGroup:
    """Mirror the adapter's bucket groups. Gradients that `finalize_model_grads` reduces are deferred."""
    parallel, shard_grads = config.parallel, config.optim.shard_grads
    if _is_embedding(name) and config.shape.tied and parallel.pipeline > 1:
        return BucketGroup("tied", shard_grads)
    is_qk_norm = "q_layernorm" in name or "k_layernorm" in name
    is_replicated = any(word in name for word in ("layernorm", "router", "proj.bias", "fc2.bias"))
    needs_finalize = (is_qk_norm and parallel.tensor > 1) or (is_replicated and parallel.sequence)
    group = "first layer" * name.startswith("decoder.layers.0.") or "embedding" * name.startswith("embedding")
    return BucketGroup(group, shard_grads and needs_finalize)
