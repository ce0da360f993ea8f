"""What a device can do. No other module asks."""

from __future__ import annotations

import logging
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Protocol, TypeVar

import torch

from fp8_distopt.errors import ConfigError
from fp8_distopt.runtime import xla

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ADA = (8, 9)
_HOPPER = (9, 0)
_BLACKWELL = (10, 0)


class Block(Protocol):
    @property
    def scale_dtype(self) -> torch.dtype: ...


def default_device() -> torch.device:
    """A GPU that has float8 dtypes, or else the CPU."""
    kind = next((kind for kind in ("cuda", "xpu") if device_count(kind)), None)
    return torch.device(kind, 0) if kind else torch.device("cpu")


def best_kind() -> str:
    """Of all that can train here. XLA's CPU device is for checks, and is never the best."""
    for kind in ("cuda", "xpu", "mps"):
        if device_count(kind):
            return kind
    try:
        return "xla" if xla.is_installed() and xla.hardware() != "CPU" else "cpu"
    except ConfigError as error:
        logger.warning("%s Using the CPU.", error)
        return "cpu"


def for_rank(kind: str, local_rank: int) -> torch.device:
    """Asking does not claim the device, so a launcher may ask for its ranks."""
    if kind == "cpu":
        return torch.device(kind)
    is_shared = kind == "mps" or (kind == "xla" and xla.hardware() == "CPU")
    available = device_count(kind)
    if not available or (local_rank >= available and not is_shared):
        raise ConfigError(
            f"{local_rank + 1} rank(s) need a {kind} device each, but this machine has {available}; "
            + ("start fewer ranks, or set device=cpu" if available else "set device=cpu")
        )
    return torch.device(kind, 0 if kind in ("mps", "xla") else local_rank)  # a process sees one XLA device


def device_count(device_type: str) -> int:
    if device_type == "xla":
        return xla.device_count() if xla.is_installed() else 0
    module = getattr(torch, device_type, None)
    return module.device_count() if module is not None and module.is_available() else 0


def parse(text: str) -> torch.device:
    """A device that this machine has."""
    try:
        device = torch.device(text)
    except RuntimeError:
        raise ConfigError(f"{text!r} names no device. Use one such as cpu, cuda or cuda:1.") from None
    if is_host(device):
        return torch.device("cpu")
    if (device.index or 0) >= (count := device_count(device.type)):
        raise ConfigError(f"There is no {text}: torch sees {count} {device.type} device(s). Choose another.")
    return torch.device(device.type, device.index or 0)


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


@cache
def _has_streams(device: torch.device) -> bool:
    """False too for fake tensors that name a device which is absent."""
    return device.type in ("cuda", "xpu") and device_count(device.type) > 0


def describe(device: torch.device) -> str:
    if is_host(device):
        capability = torch.backends.cpu.get_cpu_capability()
        return f"CPU ({platform.machine()}, {capability}), {torch.get_num_threads()} thread(s)"
    if is_traced(device):
        return f"XLA's {xla.hardware()} device"
    name = torch.get_device_module(device).get_device_name(device) if _has_streams(device) else str(device)
    generation = compute_capability(device)
    return f"{name} (compute capability {generation[0]}.{generation[1]})" if generation else name


def free_bytes(device: torch.device) -> int | None:
    if not _has_streams(device):
        return None
    module = torch.get_device_module(device)
    module.empty_cache()
    return module.mem_get_info(device)[0]


def activate(device: torch.device, local_rank: int = 0, local_ranks: int = 1) -> None:
    if _has_streams(device):
        torch.accelerator.set_device_index(device)
    elif is_traced(device) and xla.hardware() != "CPU" and local_ranks > 1:
        xla.take_chip(local_rank, local_ranks)


def random_state(device: torch.device) -> Any:
    if is_traced(device):
        return xla.library().core.xla_model.get_rng_state(device)
    return torch.get_device_module(device).get_rng_state(device)


def set_random_state(state: Any, device: torch.device) -> None:
    if is_traced(device):
        xla.library().core.xla_model.set_rng_state(state, device)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    elsewhere = _has_streams(device) and torch.accelerator.current_device_index() != device.index
    return torch.accelerator.device_index(device.index) if elsewhere else nullcontext()


def synchronize(device: torch.device) -> None:
    if _has_streams(device):
        torch.accelerator.synchronize(device)
    elif is_traced(device):
        xla.run_pending(device, wait=True)
    elif device.type == "mps" and device_count("mps"):
        torch.mps.synchronize()


def collective_backend(device: torch.device) -> str:
    """Of the process group. On XLA that only lets the ranks agree, and the runtime carries the tensors."""
    return {"cuda": "nccl", "xpu": "xccl"}.get(device.type, "gloo")


def stages_collectives(device: torch.device) -> bool:
    """Whether its tensors must be copied to the host to reach another process.

    On XLA that is so unless the processes are replicas of one runtime, which its CPU device cannot make.
    """
    return device.type == "mps" or (is_traced(device) and xla.replica(device).replicas == 1)


def describe_collectives(device: torch.device) -> str:
    if stages_collectives(device):
        return "staged through the host and gloo"
    return "XLA's own" if is_traced(device) else collective_backend(device)


def has_pointers(device: torch.device) -> bool:
    """Whether a storage can be sliced. On MPS its address is a Metal object's, and XLA has none."""
    return device.type not in ("mps", "xla")


def is_traced(device: torch.device) -> bool:
    """Whether its operations are recorded, to be compiled and run later.

    Such tensors have no addresses: views alias only within one dtype, and tell neither strides nor offsets.
    """
    return device.type == "xla"


def run_traced(device: torch.device) -> None:
    """Ends a traced program. One that ends at the same place each time is compiled once."""
    if is_traced(device):
        xla.run_pending(device)


def require_supported_mode(device: torch.device, stepping: bool = False) -> None:
    """Refuses the ways of running XLA in which weights would silently stand still."""
    if is_traced(device):
        xla.require_plain_mode()
        if stepping:
            xla.require_no_dynamo()


def in_dispatch(device: torch.device, run: Callable[[], T], arguments: object) -> T:
    """Runs the body of a `__torch_dispatch__` that makes or writes to views on the device."""
    return xla.with_working_views(run, arguments) if is_traced(device) else run()


def default_kernels(device: torch.device) -> str:
    return {"cpu": "numba", "cuda": "triton", "xpu": "triton"}.get(device.type, "torch")


def smallest_default_bucket_mb(device: torch.device, ranks: int) -> float:
    """An accelerator ends a small bucket's kernels sooner than Python can launch the next.

    Among several ranks that is weighed against overlap, which needs many buckets.
    """
    return 16.0 if is_host(device) else 128.0 if ranks > 1 else 512.0


@cache
def compute_capability(device: torch.device) -> tuple[int, int] | None:
    """Of an NVIDIA GPU. ROCm's devices are also called cuda, but their numbers mean something else."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None and _has_streams(device)
    return torch.cuda.get_device_capability(device) if is_nvidia else None


def fp8_matmul_obstacle(device: torch.device) -> str | None:
    """Why FP8 operands must be decoded before they are multiplied. None if they need not be."""
    if device.type == "xpu":
        offered = torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm", "XPU")
        return None if offered else f"torch {torch.__version__} has no FP8 matmul for xpu"
    capability = compute_capability(device)
    if capability is None:
        if device.type == "cuda" and torch.version.hip is not None:
            return "FP8 matmuls are not used on ROCm, where gfx942 would read the bytes as its fnuz formats"
        return f"FP8 matmuls are used on NVIDIA and Intel GPUs only, not on {device.type}"
    if capability < _ADA:
        major, minor = capability
        return f"FP8 matmuls need compute capability 8.9 or more, and this GPU has {major}.{minor}"
    if capability == _ADA and _cuda_version() < (12, 1):
        return f"FP8 matmuls on Ada GPUs need CUDA 12.1 or later, and this torch has {torch.version.cuda}"
    return None


def block_matmul_obstacle(device: torch.device, block: Block) -> str | None:
    """The same for block scales, on a device that has FP8 matmuls."""
    if device.type == "xpu":
        return "FP8 matmuls with block scales are not used on xpu"
    major = (compute_capability(device) or (0, 0))[0]
    if block.scale_dtype == torch.uint8:
        return None if major >= _BLACKWELL[0] else "MXFP8 matmuls need compute capability 10.0 or more"
    if major != _HOPPER[0] or _cuda_version() < (12, 9) or torch.__version__ < "2.11":
        return "Blockwise FP8 matmuls need compute capability 9.0, CUDA 12.9 or later and torch 2.11 or later"
    return None


def _cuda_version() -> tuple[int, ...]:
    return tuple(map(int, (torch.version.cuda or "13.0").split(".")[:2]))


def casts_fp8_exactly(device: torch.device) -> bool:
    """Whether Triton's FP32 to FP8 cast is one instruction that rounds once and saturates."""
    return (compute_capability(device) or (0, 0)) >= _HOPPER


def emulation_dtype(device: torch.device) -> torch.dtype:
    """The dtype in which decoded FP8 operands are multiplied. Either holds every FP8 value exactly."""
    return torch.float32 if is_host(device) else torch.bfloat16


def current_stream(device: torch.device) -> torch.Stream | None:
    return torch.accelerator.current_stream(device.index) if _has_streams(device) else None


def keep_for_current_stream(tensor: torch.Tensor) -> None:
    """Stops the allocator from reusing the tensor's memory before the current stream is done with it."""
    if _has_streams(tensor.device):
        tensor.record_stream(torch.accelerator.current_stream(tensor.device.index))


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    return supports_graphs(device) and _has_streams(device) and torch.cuda.is_current_stream_capturing()


def warm_up(run: Callable[[], T], device: torch.device) -> T:
    """Runs on a side stream, as CUDA graphs ask of the iterations before a capture."""
    side, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result = run()
    main.wait_stream(side)
    return result


def capture(run: Callable[[], T], device: torch.device) -> tuple[Callable[[], None], T]:
    """Records `run` without executing it. Returns the replay, and the result that each replay rewrites."""
    graph = torch.cuda.CUDAGraph()
    # By default a capture fails when NCCL's watchdog thread queries an event.
    with made_current(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = run()
    return graph.replay, result
