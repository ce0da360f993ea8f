"""The base class of what stands in `param.grad`."""

from typing import Any

import torch

from fp8_distopt.fp8.wrapper_tensor import WrapperTensor


class ReadableWrapper(WrapperTensor):
    """Runs the methods that bypass the dispatcher on a clone."""

    def tolist(self) -> Any:
        return self._clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._clone().numpy(force=force)
        array.flags.writeable = False  # it is a copy, so a write would be lost
        return array

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._clone().__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self._clone(), spec) if spec or not self.dim() else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._clone())

    def _clone(self) -> torch.Tensor:
        return self.detach().clone()
