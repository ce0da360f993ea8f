"""A process's memory and traffic, as Linux or the device's allocator counts them. Elsewhere, None."""

from __future__ import annotations

import re
from pathlib import Path

import torch

from fp8_distopt.runtime import devices


def bytes_held(device: torch.device, peak: bool = False) -> int | None:
    """Resident in this process, or allocated on its GPU."""
    if not devices.is_host(device):
        module = torch.get_device_module(device)
        return module.max_memory_allocated(device) if peak else module.memory_allocated(device)
    kibibytes = _counter("status", "VmHWM" if peak else "VmRSS")
    return None if kibibytes is None else 1024 * kibibytes


def bytes_sent(device: torch.device) -> int | None:
    """All that this process has written, which is how gloo feeds its sockets. NCCL does not."""
    return _counter("io", "wchar") if devices.is_host(device) else None


def growth(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else after - before


def _counter(file: str, name: str) -> int | None:
    try:
        found = re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None
