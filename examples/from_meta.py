"""Build a Llama of 1.2B parameters without ever holding it, and print the peak of resident memory.

Run with `torchrun --nproc-per-node 4 examples/from_meta.py`, on Linux with 18 GB free. It needs transformers.
Add a Hugging Face folder to stream that model instead of drawing random weights.
"""

import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import fp8_distopt as fd

LLAMA_1B = LlamaConfig(  # the sizes of Llama 3.2 1B
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)


def resident_gb(field: str) -> float:
    """VmRSS is the process's resident memory now, and VmHWM the most that it has ever had."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


dist.init_process_group("gloo")
folder = sys.argv[1] if len(sys.argv) > 1 else None
config = AutoConfig.from_pretrained(folder) if folder else LLAMA_1B

with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
fd.convert_to_fp8(model)
optimizer = fd.DistributedAdam(
    model.parameters(),
    lr=1e-4,
    model=model,
    precision="compact",
    shard_params=True,
    init_from=folder,
    init_fn=None if folder else model._init_weights,
    device="cpu",
)
peak, built = resident_gb("VmHWM"), resident_gb("VmRSS")
print(f"rank {dist.get_rank()}: peak while building {peak:.2f} GB, then {built:.2f} GB", flush=True)
if dist.get_rank() == 0:
    print(
        f"the optimizer's buffers, weights included: {optimizer.memory_report()['held_total'] / 1e9:.2f} GB"
    )
dist.destroy_process_group()
