"""The other distributed optimizers, by their names in `--peers`."""

from fp8_distopt.bench.baselines import pytorch, third_party

BASELINES = {
    "ddp": pytorch.DDP,
    "ddp-bf16": pytorch.DDP_BF16,
    "zero": pytorch.ZERO,
    "fsdp2": pytorch.FSDP2,
    "fsdp2-bf16": pytorch.FSDP2_BF16,
    "fsdp2-bf16-gather": pytorch.FSDP2_BF16_GATHER,
    "fsdp2-float8": pytorch.FSDP2_FLOAT8,
    "torchao": pytorch.TORCHAO,
    "deepspeed": third_party.DEEPSPEED,
    "megatron": third_party.MEGATRON,
    "apex": third_party.APEX,
}
