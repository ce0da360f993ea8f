"""The `ExternalFp8Plugin` for Transformer Engine's FP8 weights. Users never import it: the engine does."""

import torch

from fp8_distopt.integrations.transformer_engine import tensors
from fp8_distopt.integrations.transformer_engine.weight_storage import TeBucketStorage as WeightStorage
from fp8_distopt.integrations.transformer_engine.wgrad_fusion import attach, lost_gradient_reason

__all__ = ["WeightStorage", "attach", "storage_of", "unsupported_reason"]


def storage_of(tensor: torch.Tensor) -> tensors.TeTensorStorage | None:
    if tensors.is_from_te(tensor) and not tensor.is_meta and not tensors.unsupported_reason(tensor):
        return tensors.TeTensorStorage(tensor)
    return None


def unsupported_reason(param: torch.Tensor, trainable: bool) -> str | None:
    reason = tensors.unsupported_reason(param) if tensors.is_from_te(param) else None
    return reason or (lost_gradient_reason(param) if trainable else None)
