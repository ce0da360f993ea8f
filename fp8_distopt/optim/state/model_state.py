"""The state dict hook that release 0.1.0 put on a model's modules, and so into their pickles."""

from typing import Any

import torch
from torch import nn

from fp8_distopt.runtime.tensors import is_plain
from fp8_distopt.runtime.torch_private import parameter_dict


def narrow_storages(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """The parameters of such a pickle are views of one bucket, which savers would take for tied weights."""
    for key in (prefix + name for name in parameter_dict(module)):
        saved = state.get(key)
        if (
            type(saved) is torch.Tensor
            and is_plain(saved)
            and saved.nbytes < saved.untyped_storage().nbytes()
        ):
            state[key] = saved.clone()
