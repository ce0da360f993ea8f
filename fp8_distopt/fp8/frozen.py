"""When a frozen FP8 weight gives up its master, which is up to four times the size of its bytes."""

from __future__ import annotations

import weakref

import torch

from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.weight import Fp8Weight

# Another optimizer's updates add up in their masters, and a GAN freezes half of its model on every step.
_trained_elsewhere: weakref.WeakSet[Fp8Storage] = weakref.WeakSet()


def note_gradient(fp8: Fp8Storage) -> None:
    if fp8.link is None:
        _trained_elsewhere.add(fp8)


def drop_master_if_frozen(weight: torch.Tensor) -> None:
    """Leaves alone any other tensor, and a weight that an optimizer holds or may be training."""
    if isinstance(weight, Fp8Weight) and not weight.requires_grad:
        fp8 = weight.fp8
        if fp8.master is not None and fp8.link is None and fp8 not in _trained_elsewhere:
            fp8.master = None
