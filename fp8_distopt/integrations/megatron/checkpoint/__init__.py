"""Checkpoints under Megatron. `checkpointer.py` is the entry, and each format has a file of its own."""

from fp8_distopt.integrations.megatron.checkpoint.checkpointer import Checkpointer

__all__ = ["Checkpointer"]
