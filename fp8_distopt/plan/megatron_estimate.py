"""The buffers that the Megatron adapter gives one pipeline stage, laid out on the meta device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from fp8_distopt.layout import MIB
from fp8_distopt.optim import catalog
from fp8_distopt.optim.holdings import Holdings, Sharing, bucket_cap
from fp8_distopt.optim.joint import summed_reports
from fp8_distopt.optim.marks import Section
from fp8_distopt.optim.memory import MemoryReport, memory_report
from fp8_distopt.pretrain.nemo.config import NemoConfig


def estimate(
    chunks: Sequence[nn.Module], config: NemoConfig, ranks: int, device: torch.device
) -> MemoryReport:
    """It leaves out gloo's staging and about 100 bytes per tensor."""
    backwards = config.micro_batches(ranks)
    reports = {  # most chunks are one and the same
        chunk: [memory_report(held, backwards=backwards) for held in _holdings(chunk, config, ranks, device)]
        for chunk in set(chunks)
    }
    return summed_reports([report for chunk in chunks for report in reports[chunk]])


def sharers(config: NemoConfig, ranks: int, name: str) -> int:
    """How many ranks have a copy of this parameter."""
    parallel = config.parallel
    return parallel.data(ranks) * parallel.context // (parallel.expert if ".experts." in name else 1)


def _holdings(chunk: nn.Module, config: NemoConfig, ranks: int, device: torch.device) -> Iterator[Holdings]:
    optim, copies = config.optim, config.state_copies(ranks)
    kinds: dict[int, dict[str, nn.Parameter]] = {}
    for name, param in chunk.named_parameters():
        kinds.setdefault(sharers(config, ranks, name), {})[name] = param
    for count, params in kinds.items():
        sections = {id(param): _section(name, config) for name, param in params.items()}
        group = {"params": list(params.values()), "precision": optim.precision}
        entries = catalog.list_entries([group], chunk, sections=sections)
        shards = count // copies
        sharing = Sharing(0, shards, copies, shards > 1, optim.shard_grads and shards > 1)
        given_mb = optim.bucket_cap_mb
        if optim.bucket_elements:
            sizes = (optim.precision.grad_bytes(param.dtype) for param in chunk.parameters())
            given_mb = optim.bucket_elements * min(sizes) / MIB
        cap_mb = bucket_cap(given_mb, device, shards)
        yield Holdings(entries, catalog.arrival_order(entries, chunk), sharing, cap_mb)


def _section(name: str, config: NemoConfig) -> Section:
    """Gradients that `finalize_model_grads` sums over further ranks stay whole until then."""
    parallel, shard_grads = config.parallel, config.optim.shard_grads
    is_words = "word_embeddings" in name or name.startswith("output_layer")
    if is_words and config.shape.tied and parallel.pipeline > 1:
        return Section("tied", shard_grads)
    in_attention = "q_layernorm" in name or "k_layernorm" in name
    on_every_tensor_rank = any(part in name for part in ("layernorm", "router", "proj.bias", "fc2.bias"))
    summed_again = (in_attention and parallel.tensor > 1) or (on_every_tensor_rank and parallel.sequence)
    place = "first layer" * name.startswith("decoder.layers.0.") or "embedding" * name.startswith("embedding")
    return Section(place, shard_grads and summed_again)
