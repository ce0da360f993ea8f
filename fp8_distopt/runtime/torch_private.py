"""Every use of a private PyTorch API, under a name that says what it does.

A new release of torch may move any of these. `tests/runtime/test_torch_private.py` has a test for each.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import Variable, profiler
from torch.utils import _python_dispatch, _pytree

# Autograd's state during a backward pass.
current_autograd_node = torch._C._current_autograd_node
current_backward_id = torch._C._current_graph_task_id
will_execute_node = torch._C._will_engine_execute_node
call_after_backward = Variable._execution_engine.queue_callback

disable_dynamo = torch._disable_dynamo  # unlike torch.compiler.disable, it does not import Dynamo
no_dispatch_modes = _python_dispatch._disable_current_modes
tree_leaves = _pytree.tree_leaves
make_wrapper_tensor = torch.Tensor._make_wrapper_subclass

foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
foreach_maximum_ = torch._foreach_maximum_
FOREACH_ZERO_OP = torch.ops.aten._foreach_zero_.default
TO_COPY_OP = torch.ops.aten._to_copy.default
AMP_UNSCALE_OP = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default

OptimizerHook = Literal[
    "step_post", "state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"
]


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def storage_id(storage: torch.UntypedStorage) -> int:
    """Identifies a storage on devices that have no data pointers too."""
    return storage._cdata


def count_grad_hooks(tensor: torch.Tensor) -> int:
    """How many hooks `tensor.register_hook` has added."""
    return len(tensor._backward_hooks or ())


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its own parameters. For TorchScript it is a dict-like object."""
    return module._parameters


def set_parameter_dict(module: nn.Module, parameters: dict[str, Any]) -> None:
    module._parameters = parameters


def state_dict_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._state_dict_hooks.values())


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: OptimizerHook) -> list[Callable[..., Any]]:
    """The hooks that `optimizer.register_<kind>_hook` has added, in the order in which they run."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def scaler_state(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The scaler's mutable "stage" and "found_inf_per_device" for one optimizer."""
    return scaler._per_optimizer_states[id(optimizer)]


def scaler_scale(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """The loss scale on the device, or None before the first `scaler.scale()`."""
    return scaler._scale


def default_store() -> dist.Store:
    """Return the store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def fake_store() -> dist.Store:
    """Register the "fake" backend, whose collectives do nothing, and return a store to initialize it with."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()
