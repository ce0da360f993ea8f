"""`param.grad` of a parameter that was unfrozen since the last step, and so has no bucket yet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fp8_distopt.optim.buffers.param_table import ParamInfo
from fp8_distopt.optim.grads.readable import ReadableWrapper
from fp8_distopt.runtime import torch_private
from fp8_distopt.runtime.dtensors import local_tensor, local_values, placed_like

# Averages a parameter's gradient over the ranks in place, given whether this rank has one. Returns whether
# any rank has, or None if it is to stay this rank's own for now.
Average = Callable[[int, torch.Tensor, bool], bool | None]


class UnfrozenGrad(ReadableWrapper):
    """Wraps this rank's gradient, and averages it at its first use. The step unwraps it."""

    @staticmethod
    def __new__(cls: type, info: ParamInfo, average: Average) -> Any:
        dtype, shape, device = info.signature
        return torch_private.make_wrapper_tensor(cls, shape, strides=info.strides, dtype=dtype, device=device)

    def __init__(self, info: ParamInfo, average: Average) -> None:
        self.info, self._average, self._is_averaged = info, average, False
        self.exists = info.model_param.grad is not None
        dtype, shape, device = info.signature
        self.own = torch.empty_strided(shape, info.strides, dtype=dtype, device=device).zero_()
        if info.model_param.grad is not None:
            self.own.copy_(local_values(info.model_param.grad.detach(), info.model_param))

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.detach().copy_(values.detach())

    def install(self) -> None:
        self.info.model_param.grad = placed_like(self, self.info.model_param)

    def unwrap(self) -> None:
        self.info.model_param.grad = placed_like(self.own, self.info.model_param) if self.exists else None

    def _for(self, func: Any) -> torch.Tensor:
        # Autograd is adding to it, or a pipeline stage is.
        if torch_private.current_backward_id() != -1 or torch_private.running_stage_backward():
            self.exists, self._is_averaged = True, False
        elif not self._is_averaged and func is not torch.ops.aten.zero_.default:
            exists = self._average(self.info.index, self.own, self.exists)
            self.exists, self._is_averaged = self.exists or bool(exists), exists is not None
        return self.own

    @classmethod
    @torch_private.disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain = torch_private.tree_map_only(cls, lambda grad: grad._for(func), (args, kwargs or {}))
        result = func(*plain[0], **plain[1])
        return args[0] if args and isinstance(args[0], cls) and result is args[0].own else result


def is_plain_or_none(grad: torch.Tensor | None) -> bool:
    local = local_tensor(grad)
    return local is None or (type(local) is torch.Tensor and local.layout == torch.strided)
