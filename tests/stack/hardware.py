"""Stand-ins for the GPU that go beyond `run_on_cpu()`. They change the process for good."""

import functools
import queue
import sys
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F

from tests.stack import mamba


def install(te):
    warnings.simplefilter("ignore")
    mamba.install()
    from fp8_distopt.integrations.megatron import run_on_cpu

    run_on_cpu()
    properties = SimpleNamespace(major=9, minor=0, name="NVIDIA H100", total_memory=80 << 30)
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.Tensor.pin_memory = lambda tensor, *args: tensor
    if writer := sys.modules.get("megatron.core.dist_checkpointing.strategies.filesystem_async"):
        writer.get_write_results_queue = queue.Queue  # a manager process would import everything again
    sys.modules["megatron.core.distributed.param_and_grad_buffer"].dist_all_gather_func = _gather_bytes
    if te:
        sys.modules["transformer_engine.pytorch"].DotProductAttention.forward = _attention
        generators = sys.modules["transformer_engine.pytorch.distributed"]
        generators._get_cuda_rng_state = torch.cuda.get_rng_state
        generators._set_cuda_rng_state = torch.cuda.set_rng_state


def start_without_a_gpu(module):
    """Megatron-LM and Bridge make their groups and seeds only if they count a GPU."""
    for name in ("_initialize_distributed", "_set_random_seed"):
        setattr(module, name, patch("torch.cuda.device_count", lambda: 1)(getattr(module, name)))
    return functools.partial(module.initialize_megatron, allow_no_cuda=True)


def nothing(*args, **kwargs):
    pass


def _gather_bytes(whole, shard, **options):
    """Megatron coalesces the gathers of FP8 and BF16 buckets, and gloo would convert them to one dtype."""
    return torch.distributed.all_gather_into_tensor(
        whole.view(torch.uint8), shard.view(torch.uint8), **options
    )


def _attention(layer, query, key, value, attention_mask=None, **options):
    """Causal attention within this rank's tokens, on tensors of shape [sequence, batch, head, channel]."""
    heads_first = (tensor.float().movedim(0, 2) for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(
        *heads_first, is_causal=True, scale=layer.unfused_attention.softmax_scale, enable_gqa=True
    )
    return output.movedim(2, 0).flatten(2).to(query.dtype)
