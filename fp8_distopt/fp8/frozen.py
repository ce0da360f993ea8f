"""When a frozen FP8 weight gives up its master, which is up to four times the size of its bytes."""

from __future__ import annotations

import torch

from fp8_distopt.fp8.weight import Fp8Weight


def drop_master_if_frozen(weight: torch.Tensor) -> None:
    """Leaves alone any other tensor, and a master in which updates add up.

    A GAN freezes half of its model on every step, and a moving average is frozen all along.
    """
    if isinstance(weight, Fp8Weight) and not weight.requires_grad:
        fp8 = weight.fp8
        if fp8.master is not None and fp8.link is None and not fp8.master.learned:
            fp8.master = None
