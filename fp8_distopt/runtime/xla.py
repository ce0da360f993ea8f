"""The calls into torch_xla, which is imported only once an XLA device has been seen or asked for."""

from __future__ import annotations

import importlib.util
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from fp8_distopt.errors import ConfigError, UsageError

_TYPE_NAMES = {
    torch.uint8: "u8",
    torch.int8: "s8",
    torch.int16: "s16",
    torch.int32: "s32",
    torch.int64: "s64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}

_ROUNDS_MASTERS = ("XLA holds FP32 masters in BF16", ", and use model.bfloat16() or autocast")
_SWITCHES = {
    "XLA_DISABLE_FUNCTIONALIZATION": ("XLA's views do not alias, so no write would reach a weight", ""),
    "XLA_USE_BF16": _ROUNDS_MASTERS,
    "XLA_DOWNCAST_BF16": _ROUNDS_MASTERS,
}
_compiling = threading.Lock()


class Replica(NamedTuple):
    """One device among those that XLA's collectives join."""

    ordinal: int
    replicas: int
    processes: int


def is_installed() -> bool:
    return importlib.util.find_spec("torch_xla") is not None


@cache
def library() -> Any:
    if not is_installed():
        raise ConfigError("XLA devices need torch_xla. Install the xla extra: pip install '.[xla]'.")
    try:
        import torch_xla.core.xla_model
        import torch_xla.core.xla_op_registry
        import torch_xla.runtime
    except ImportError as error:
        raise ConfigError(
            f"torch_xla cannot be imported ({error}). Install its release for torch {torch.__version__}."
        ) from error
    return torch_xla


def hardware() -> str:
    """Such as "TPU" or "CPU". Asking does not start the runtime, which would claim the chips."""
    return library().runtime.device_type() or "CPU"


def device_count() -> int:
    """That processes of this machine can take, one each."""
    return library()._internal.tpu.num_available_chips() if hardware() == "TPU" else 1


def take_chip(local_rank: int, local_ranks: int) -> None:
    """Makes this process one replica of a machine's TPU. It has to come before any use of the device."""
    from torch_xla._internal import pjrt

    pjrt.initialize_multiprocess(local_rank, local_ranks)


def require_plain_mode() -> None:
    for name, (harm, mend) in _SWITCHES.items():
        if os.environ.get(name, "0").lower() not in ("", "0", "false"):
            raise ConfigError(f"With {name} set, {harm}. Unset it{mend}.")


def require_no_dynamo() -> None:
    """Its bridge takes a parameter's bucket for a constant, so a compiled forward would miss every step."""
    if library()._XLAC._xla_counter_value("DynamoExtractCompiledGraph"):
        raise UsageError(
            "torch.compile(backend='openxla') would go on reading the weights from before this step. "
            "Leave it out: XLA compiles the model all the same, and torch_xla.compile() works too."
        )


def replica(device: torch.device) -> Replica:
    xla = library()
    if xla.runtime.is_spmd():
        raise ConfigError(
            "XLA's SPMD mode shards tensors itself, and has no collectives to call. Leave use_spmd() out, "
            "and start one replica per device with torch_xla.launch()."
        )
    # runtime.world_size() keeps its first answer, which is 1 if it came before the replicas were set up.
    count = max(xla._XLAC._xla_get_replication_devices_count(), 1)
    return Replica(xla._XLAC._xla_get_device_ordinal(str(device)), count, xla.runtime.process_count())


def run_pending(device: torch.device, wait: bool = False) -> None:
    """Compiles and starts all that has been traced on the device, as one program."""
    xlac = library()._XLAC
    # The CPU device's collectives deadlock if programs queue up behind them.
    xlac._xla_step_marker(str(device), [], wait=wait or hardware() == "CPU", reset_scope=False)
    xlac._set_all_reduce_token(str(device), None)


def run_collective(device: torch.device) -> None:
    """`run_pending`, for a program that all replicas have traced alike.

    On the CPU device a collective with no channel meets only its own executable. So the first thread to come
    compiles it, and the others find it in the cache.
    """
    xlac = library()._XLAC
    with _compiling:
        xlac._xla_step_marker(str(device), [], wait=False, reset_scope=False)
    run_pending(device)
    if hardware() == "CPU":
        xlac._xla_wait_device_ops(xlac._xla_real_devices([str(device)]))


def with_working_views(run: Callable[[], Any], arguments: object) -> Any:
    """For a `__torch_dispatch__`, where torch has turned off the layer that makes XLA's views alias.

    If that layer has unwrapped the `arguments`, it will wrap the results too.
    """
    unwrapped = any(
        type(leaf) is torch.Tensor and leaf.device.type == "xla" and not torch._is_functional_tensor(leaf)
        for leaf in tree_leaves(arguments)
    )
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
        result = run()
        return tree_map(_unwrap, result) if unwrapped else result


def _unwrap(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not torch._is_functional_tensor(value):
        return value
    torch._sync(value)
    return torch._from_functional_tensor(value)


def bitcast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`view(dtype)` would fall back to the host. XLA's own has a last dimension for the narrower dtype."""
    if dtype == tensor.dtype:
        return tensor
    if dtype.itemsize > tensor.itemsize:
        tensor = tensor.unflatten(-1, (-1, dtype.itemsize // tensor.itemsize))
    result = _bitcast_operator()(tensor, to=_TYPE_NAMES[dtype])
    return result.flatten(-2) if dtype.itemsize < tensor.itemsize else result


@cache
def _bitcast_operator() -> Any:
    return library().core.xla_op_registry.register("bitcast", lambda operand, to: operand.bitcast(to))
