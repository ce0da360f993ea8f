"""What runs natively on a device, and what is installed."""

from __future__ import annotations

import importlib.metadata
import platform

import torch
import torch.distributed as dist

from fp8_distopt import devices
from fp8_distopt.kernels import resolve_kernels

_OPTIONAL = (
    "triton",
    "transformers",
    "accelerate",
    "lightning",
    "megatron-core",
    "transformer-engine",
    "apex",
)


def capabilities(device: torch.device) -> dict[str, str]:
    kernels, backend = resolve_kernels("auto", device), devices.collective_backend(device)
    obstacle = devices.fp8_matmul_obstacle(device)
    emulation = str(devices.emulation_dtype(device)).removeprefix("torch.")
    interpreted = " (interpreted)" if kernels == "triton" and devices.is_host(device) else ""
    return {
        "software": f"Python {platform.python_version()}, torch {torch.__version__}",
        "device": f"{device}: {devices.describe(device)}",
        "kernels": kernels + interpreted,
        "FP8 matmul": f"emulated in {emulation}: {obstacle}" if obstacle else "native",
        "FP8 casts": "native" if devices.casts_fp8_exactly(device) else "emulated, with the same bytes",
        "CUDA graphs": "yes" if devices.supports_graphs(device) else "no",
        "collectives": backend
        if dist.is_backend_available(backend)
        else f"{backend} is missing from this torch",
    }


def optional_packages() -> dict[str, str]:
    """From their metadata, since importing some of them takes many seconds."""
    return {name: _version(name) for name in _OPTIONAL}


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
