"""The base class of tensors that have a shape and a dtype but no storage."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.runtime.torch_private import disabled_torch_function


class WrapperTensor(torch.Tensor):
    """Raises in the methods that bypass the dispatcher, which would dereference a null data pointer."""

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    def share_memory_(self) -> NoReturn:
        raise UsageError(
            f"{self!r} cannot move to shared memory. Share a convert_from_fp8() copy of the model."
        )

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"{self!r} has no dense memory to export. Export a clone.")
