"""Megatron on GPUs with the installed Transformer Engine, in place of the stand-in that `forks` loads."""

import contextlib
import importlib.util
import os

import pytest
import torch


def skip_unless_it_runs(recipe=None):
    """It does not import the library, which is slow and which only the ranks need."""
    if importlib.util.find_spec("transformer_engine") is None:
        pytest.skip("needs Transformer Engine")
    if recipe and torch.cuda.get_device_capability() < ((9, 0) if recipe == "blockwise" else (8, 9)):
        pytest.skip(f"Transformer Engine has no {recipe} scaling on this GPU")
    if recipe == "blockwise" and tuple(map(int, (torch.version.cuda or "0").split("."))) < (12, 9):
        pytest.skip("Transformer Engine's blockwise scaling needs CUDA 12.9")


def prepare():
    """It changes the process for good."""
    from megatron.core.tensor_parallel import layers

    from fp8_distopt.integrations.megatron import cpu

    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    torch.compiler.set_stance("force_eager")  # compiling Megatron's fusions would take most of the time
    if not layers._grad_accum_fusion_available:
        # The output layer is Megatron's own, and without Apex it refuses gradient_accumulation_fusion.
        cpu._patch_fused_accumulation(contextlib.ExitStack())
