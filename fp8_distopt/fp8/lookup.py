"""From a tensor to its FP8 storage, whichever library made it."""

from __future__ import annotations

import torch

from fp8_distopt.fp8 import transformer_engine
from fp8_distopt.fp8.foreign import ForeignStorage
from fp8_distopt.fp8.storage import Fp8Storage
from fp8_distopt.fp8.weight import Fp8Weight


def storage_of(tensor: torch.Tensor) -> Fp8Storage | None:
    return tensor.fp8 if isinstance(tensor, Fp8Weight) else foreign_storage_of(tensor)


def foreign_storage_of(tensor: torch.Tensor) -> ForeignStorage | None:
    """A new one on each call. None also if the tensor has a `foreign_obstacle`."""
    if transformer_engine.is_theirs(tensor) and not tensor.is_meta and not foreign_obstacle(tensor):
        return transformer_engine.TransformerEngineStorage(tensor)
    return None


def foreign_obstacle(tensor: torch.Tensor) -> str | None:
    """Why another library's tensor cannot be held, as the rest of a sentence about it."""
    return transformer_engine.obstacle(tensor) if transformer_engine.is_theirs(tensor) else None
