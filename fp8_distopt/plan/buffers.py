"""Allocates the optimizer's real buffers on the meta device, so that a plan needs no formulas for bytes.

The result lacks gloo's staging buffer, and the engine's small per-tensor tables.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import nn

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

Allocation = tuple[ParamAndGradBuffer, Fp8Scales]


def allocate_model(model: nn.Module, config: TrainConfig, ranks: int, device: torch.device) -> Allocation:
    """Allocate rank 0's buffers in a data-parallel job."""
    table = ParamTable(
        [{"params": list(model.parameters()), "precision": config.precision}], [AdamW()], model
    )
    sharding = _sharding(ranks, config.shard_size or ranks, config.shard_grads)
    allocation = allocate(table, sharding, config.bucket_cap_mb, device, pools := SharedPools())
    pools.allocate()
    return allocation


def stage_memory(
    chunks: Sequence[nn.Module], config: NemoConfig, ranks: int, device: torch.device
) -> MemoryReport:
    """Return the memory report of one rank of a Megatron pipeline stage."""
    params = [param for chunk in chunks for param in chunk.parameters()]
    pools = SharedPools(sum(p.numel() * config.optim.precision.grad_bytes(p.dtype) for p in params))
    engines = [each for chunk in chunks for each in _allocate_chunk(chunk, config, ranks, device, pools)]
    pools.allocate()
    return sum_reports([memory_report(*each, backwards=config.micro_batches(ranks)) for each in engines])


def data_parallel_size(config: NemoConfig, ranks: int, name: str) -> int:
    """Return how many ranks have a copy of the parameter `name`."""
    parallel = config.parallel
    return parallel.data(ranks) * parallel.context // (parallel.expert if ".experts." in name else 1)


def _sharding(ranks: int, shards: int, shard_grads: bool) -> Sharding:
    return Sharding(0, shards, ranks // shards, shards > 1, shard_grads and shards > 1)


def _allocate_chunk(
    chunk: nn.Module, config: NemoConfig, ranks: int, device: torch.device, pools: SharedPools
) -> Iterator[Allocation]:
    """Allocate one engine's buffers for each of the chunk's data-parallel groups."""
    optim, cap_mb = config.optim, config.optim.bucket_cap_mb
    if optim.bucket_elements:
        sizes = (optim.precision.grad_bytes(param.dtype) for param in chunk.parameters())
        cap_mb = optim.bucket_elements * min(sizes) / MIB
    attributes = {id(p): ParamAttributes(_bucket_group(name, config)) for name, p in chunk.named_parameters()}
    by_group_size: dict[int, list[nn.Parameter]] = {}
    for name, param in chunk.named_parameters():
        by_group_size.setdefault(data_parallel_size(config, ranks, name), []).append(param)
    for size, params in by_group_size.items():
        table = ParamTable([{"params": params, "precision": optim.precision}], [AdamW()], chunk, attributes)
        sharding = _sharding(size, size // config.state_copies(ranks), optim.shard_grads)
        yield allocate(table, sharding, cap_mb, device, pools)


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
