"""The `ExternalFp8Plugin` for Transformer Engine's weights. Users never import it: the engine does."""

import torch

from fp8_distopt.integrations.transformer_engine import tensors
from fp8_distopt.integrations.transformer_engine.nvfp4 import tensor as nvfp4
from fp8_distopt.integrations.transformer_engine.weight_storage import bucket_storage
from fp8_distopt.integrations.transformer_engine.wgrad_fusion import attach, lost_gradient_reason
from fp8_distopt.optim.buffers.external_fp8 import ExternalWeight

__all__ = ["attach", "bucket_storage", "storage_of", "unsupported_reason"]


def storage_of(tensor: torch.Tensor) -> ExternalWeight | None:
    if not tensors.is_from_te(tensor) or tensor.is_meta or tensors.unsupported_reason(tensor):
        return None
    is_nvfp4 = type(tensor).__name__ == nvfp4.CLASS_NAME
    return nvfp4.Nvfp4Weight(tensor) if is_nvfp4 else tensors.TeTensorStorage(tensor)


def unsupported_reason(param: torch.Tensor, trainable: bool) -> str | None:
    reason = tensors.unsupported_reason(param) if tensors.is_from_te(param) else None
    return reason or (lost_gradient_reason(param) if trainable else None)
