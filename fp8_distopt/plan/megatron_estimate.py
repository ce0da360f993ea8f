"""The buffers that the Megatron adapter gives one pipeline stage, laid out on the meta device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from fp8_distopt.layout import MIB
from fp8_distopt.optim.buffers.attributes import BucketGroup, ParamAttributes
from fp8_distopt.optim.buffers.param_and_grad_buffer import Sharding
from fp8_distopt.optim.components import allocate
from fp8_distopt.optim.memory import MemoryReport, memory_report, sum_reports
from fp8_distopt.plan.estimate import Allocation, table_of
from fp8_distopt.pretrain.nemo.config import NemoConfig


def estimate(
    chunks: Sequence[nn.Module], config: NemoConfig, ranks: int, device: torch.device
) -> MemoryReport:
    """Report one rank's bytes. It leaves out gloo's staging and about 100 bytes per tensor."""
    backwards = config.micro_batches(ranks)
    reports = {  # most chunks are one and the same
        chunk: [memory_report(*each, backwards=backwards) for each in _allocate(chunk, config, ranks, device)]
        for chunk in set(chunks)
    }
    return sum_reports([report for chunk in chunks for report in reports[chunk]])


def copies_of(config: NemoConfig, ranks: int, name: str) -> int:
    """Return how many ranks have a copy of this parameter."""
    parallel = config.parallel
    return parallel.data(ranks) * parallel.context // (parallel.expert if ".experts." in name else 1)


def _allocate(chunk: nn.Module, config: NemoConfig, ranks: int, device: torch.device) -> Iterator[Allocation]:
    optim, copies = config.optim, config.state_copies(ranks)
    by_copies: dict[int, dict[str, nn.Parameter]] = {}
    for name, param in chunk.named_parameters():
        by_copies.setdefault(copies_of(config, ranks, name), {})[name] = param
    for count, params in by_copies.items():
        attributes = {
            id(param): ParamAttributes(_bucket_group(name, config)) for name, param in params.items()
        }
        shards = count // copies
        sharding = Sharding(0, shards, copies, shards > 1, optim.shard_grads and shards > 1)
        cap_mb = optim.bucket_cap_mb
        if optim.bucket_elements:
            sizes = (optim.precision.grad_bytes(param.dtype) for param in chunk.parameters())
            cap_mb = optim.bucket_elements * min(sizes) / MIB
        yield allocate(
            table_of(chunk, params.values(), optim.precision, attributes), sharding, cap_mb, device
        )


def _bucket_group(name: str, config: NemoConfig) -> BucketGroup:
    """Gradients that `finalize_model_grads` sums over further ranks stay whole until then."""
    parallel, shard_grads = config.parallel, config.optim.shard_grads
    is_words = "word_embeddings" in name or name.startswith("output_layer")
    if is_words and config.shape.tied and parallel.pipeline > 1:
        return BucketGroup("tied", shard_grads)
    in_attention = "q_layernorm" in name or "k_layernorm" in name
    on_every_tensor_rank = any(part in name for part in ("layernorm", "router", "proj.bias", "fc2.bias"))
    summed_again = (in_attention and parallel.tensor > 1) or (on_every_tensor_rank and parallel.sequence)
    place = "first layer" * name.startswith("decoder.layers.0.") or "embedding" * name.startswith("embedding")
    return BucketGroup(place, shard_grads and summed_again)
