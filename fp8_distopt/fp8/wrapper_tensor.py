"""The base class of tensors that have a shape and a dtype but no storage."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from fp8_distopt.errors import UsageError
from fp8_distopt.runtime.torch_private import WRAPPER_KEY, disabled_torch_function


class WrapperTensor(torch.Tensor):
    """Raises in the methods that bypass the dispatcher, which would dereference a null data pointer."""

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    # torch would look for the new tensor's device in the wrapper's own dispatch key.
    def new(self, *args: Any, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        return torch.empty(0, dtype=self.dtype, device=self.device).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device).new_tensor(*args, **kwargs)

    def share_memory_(self) -> NoReturn:
        raise UsageError(
            f"{self!r} cannot move to shared memory. Share a convert_from_fp8() copy of the model."
        )

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"{self!r} has no dense memory to export. Export a clone.")


def _refuse_plain_tensor(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise UsageError(
        "This tensor has no memory, because its .data was set to an FP8 weight or to a gradient that "
        "an optimizer holds. Set it to a clone() of that, or write with copy_()."
    )


# No subclass can intercept `plain.data = wrapper`, which leaves `plain` with a null pointer. But `plain` also
# gets the wrapper's own dispatch key, so these kernels run for that tensor and for no other.
_fallback, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_refuse_plain_tensor, WRAPPER_KEY)
_aten.impl("copy_", _refuse_plain_tensor, WRAPPER_KEY)  # its kernel for all keys would precede the fallback
