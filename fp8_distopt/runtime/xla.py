"""Every call into torch_xla, which is imported only when an XLA device is used or asked for."""

from __future__ import annotations

import importlib.util
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from fp8_distopt.errors import ConfigError, UsageError
from fp8_distopt.runtime import torch_private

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
_UNSUPPORTED_MODES = {
    "XLA_DISABLE_FUNCTIONALIZATION": ("XLA's views do not alias, so no write would reach a weight", ""),
    "XLA_USE_BF16": _ROUNDS_MASTERS,
    "XLA_DOWNCAST_BF16": _ROUNDS_MASTERS,
}
_compile_lock = threading.Lock()
_fallback_lock = threading.Lock()


class Replica(NamedTuple):
    """This device's place among the devices that XLA's collectives span."""

    ordinal: int
    replicas: int
    processes: int


def is_installed() -> bool:
    return importlib.util.find_spec("torch_xla") is not None


@cache
def library() -> Any:
    """Import and return `torch_xla`."""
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
    """Return the device type, such as "TPU" or "CPU", without starting the runtime and claiming chips."""
    return library().runtime.device_type() or "CPU"


def device_count() -> int:
    """Return how many processes on this machine can each have their own device."""
    return library()._internal.tpu.num_available_chips() if hardware() == "TPU" else 1


def init_replica(local_rank: int, local_ranks: int) -> None:
    """Make this process one replica of the machine's TPU. Call it before any use of the device."""
    from torch_xla._internal import pjrt

    pjrt.initialize_multiprocess(local_rank, local_ranks)


def require_plain_mode() -> None:
    """Raise if an environment variable puts XLA in a mode that loses writes or precision."""
    for name, (effect, fix) in _UNSUPPORTED_MODES.items():
        if os.environ.get(name, "0").lower() not in ("", "0", "false"):
            raise ConfigError(f"With {name} set, {effect}. Unset it{fix}.")


def require_no_dynamo() -> None:
    """Raise if the openxla backend was used. It treats a bucket as a constant, and so misses updates."""
    if library()._XLAC._xla_counter_value("DynamoExtractCompiledGraph"):
        raise UsageError(
            "torch.compile(backend='openxla') would keep using the weights from before this step. "
            "Remove it: XLA compiles the model anyway, and torch_xla.compile() works too."
        )


def replica_of(device: torch.device) -> Replica:
    xla = library()
    if xla.runtime.is_spmd():
        raise ConfigError(
            "XLA's SPMD mode shards tensors itself, and has no collectives to call. Remove use_spmd(), "
            "and start one replica per device with torch_xla.launch()."
        )
    # runtime.world_size() caches its result, which is 1 if it was called before the replicas were set up.
    count = max(xla._XLAC._xla_get_replication_devices_count(), 1)
    return Replica(xla._XLAC._xla_get_device_ordinal(str(device)), count, xla.runtime.process_count())


def register_fallbacks(device: torch.device) -> None:
    """Make `item()` and `equal()` safe for replicas that are threads, by calling them once under a lock.

    torch_xla adds each operator that falls back to the host, as these two do, to a table without a lock. Two
    threads that add one at the same time can crash the process. Later calls only read the table.
    """
    with _fallback_lock:
        value = torch.zeros(1, device="cpu").to(device)
        value.item()
        value.equal(value)


def run_pending(device: torch.device, wait: bool = False) -> None:
    """Compile and launch everything traced on the device so far, as one program."""
    xlac = library()._XLAC
    # The CPU device's collectives deadlock if programs queue up behind them.
    xlac._xla_step_marker(str(device), [], wait=wait or hardware() == "CPU", reset_scope=False)
    xlac._set_all_reduce_token(str(device), None)


def run_collective(device: torch.device) -> None:
    """Like `run_pending`, for a program that every replica has traced identically.

    On the CPU device, a collective without a channel id matches only the same executable. So the first thread
    compiles under a lock, and the others take that executable from the cache.
    """
    xlac = library()._XLAC
    with _compile_lock:
        xlac._xla_step_marker(str(device), [], wait=False, reset_scope=False)
    run_pending(device)
    if hardware() == "CPU":
        xlac._xla_wait_device_ops(xlac._xla_real_devices([str(device)]))


def with_working_views(run: Callable[[], Any], arguments: object) -> Any:
    """Call `run` inside a `__torch_dispatch__` with functionalization on, so that XLA's views alias.

    If functionalization has unwrapped `arguments`, it will wrap the results, so those are returned unwrapped.
    """
    plain = [leaf for leaf in torch_private.tree_leaves(arguments) if type(leaf) is torch.Tensor]
    unwrapped = any(t.device.type == "xla" and not torch_private.is_functional_tensor(t) for t in plain)
    with torch_private.functionalization_enabled():
        result = run()
        if not unwrapped:
            return result
        return torch_private.tree_map_only(torch.Tensor, torch_private.unwrap_functional, result)


def all_reduce(tensor: torch.Tensor, reduction: str, groups: list[list[int]]) -> torch.Tensor:
    return library()._XLAC._xla_all_reduce(reduction, tensor, 1.0, groups, False)


def bitcast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Reinterpret the bits on the device, where `view(dtype)` would fall back to the host."""
    if dtype == tensor.dtype:
        return tensor
    if dtype.itemsize > tensor.itemsize:  # XLA's bitcast gives the narrower dtype an extra last dimension
        tensor = tensor.unflatten(-1, (-1, dtype.itemsize // tensor.itemsize))
    result = _bitcast_operator()(tensor, to=_TYPE_NAMES[dtype])
    return result.flatten(-2) if dtype.itemsize < tensor.itemsize else result


@cache
def _bitcast_operator() -> Any:
    return library().core.xla_op_registry.register("bitcast", lambda operand, to: operand.bitcast(to))
