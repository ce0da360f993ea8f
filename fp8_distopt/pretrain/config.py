"""The public import path of the built-in trainer's `TrainConfig`."""

from fp8_distopt.pretrain.gpt.config import TrainConfig

__all__ = ["TrainConfig"]
