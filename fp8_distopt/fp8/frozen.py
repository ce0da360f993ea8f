"""Frees the master copy of a frozen FP8 weight, which is up to four times the size of its codes."""

from __future__ import annotations

import torch

from fp8_distopt.fp8.weight import Fp8Weight
from fp8_distopt.fp8.writes import drop_loaded_values


def drop_master_if_frozen(weight: torch.Tensor) -> None:
    """Free the master of a frozen FP8 weight, unless it holds updates.

    Updates must survive: a GAN freezes half of its model in every step, and an EMA copy is always frozen.
    """
    if isinstance(weight, Fp8Weight) and not weight.requires_grad:
        fp8 = weight.fp8
        if fp8.master is not None and not fp8.master.learned:
            fp8.master = None
            drop_loaded_values(fp8)
