"""What a device can do. No other module asks."""

from __future__ import annotations

import platform

import torch


def default_device(local_rank: int = 0) -> torch.device:
    return torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")


def device_count(device_type: str) -> int:
    module = getattr(torch, device_type, None)
    return module.device_count() if module is not None and module.is_available() else 0


def activate(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def collective_backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def default_kernels(device: torch.device) -> str:
    return "numba" if is_host(device) else "torch"


def smallest_default_bucket_mb(device: torch.device) -> float:
    """An accelerator ends a small bucket's kernels sooner than Python can launch the next."""
    return 16.0 if is_host(device) else 128.0


def emulation_dtype(device: torch.device) -> torch.dtype:
    """The dtype in which decoded FP8 operands are multiplied. Either holds every FP8 value exactly."""
    return torch.float32 if is_host(device) else torch.bfloat16


def describe(device: torch.device) -> str:
    if is_host(device):
        capability = torch.backends.cpu.get_cpu_capability()
        return f"CPU ({platform.machine()}, {capability}), {torch.get_num_threads()} thread(s)"
    module = getattr(torch, device.type)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else str(device)
