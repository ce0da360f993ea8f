"""The public import path of the built-in trainer's `Trainer`."""

from fp8_distopt.pretrain.gpt.trainer import Trainer

__all__ = ["Trainer"]
