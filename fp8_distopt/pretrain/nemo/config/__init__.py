"""Reading a NeMo YAML config into a `NemoConfig`. Nothing here imports Megatron."""

from fp8_distopt.pretrain.nemo.config.run import NemoConfig, read_config

__all__ = ["NemoConfig", "read_config"]
