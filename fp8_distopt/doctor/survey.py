"""Lists which features a device supports natively, and which optional packages are installed."""

import importlib.metadata
import platform

import torch
import torch.distributed as dist

from fp8_distopt.fp8.matmul import native_problem
from fp8_distopt.kernels import kernels_problem, resolve_kernels
from fp8_distopt.runtime import devices

_PACKAGES = "triton", "transformers", "accelerate", "lightning", "megatron-core", "transformer-engine", "apex"


def capabilities(device: torch.device) -> dict[str, str]:
    kernels, problem = resolve_kernels("auto", device), native_problem(device)
    emulation = "float32" if devices.emulation_dtype(device) == torch.float32 else "each layer's dtype"
    interpreted = " (interpreted)" if kernels == "triton" and devices.is_host(device) else ""
    fastest = devices.default_kernels(device)
    lacking = kernels_problem(fastest, device.type)
    return {
        "software": f"Python {platform.python_version()}, torch {torch.__version__}",
        "device": f"{device}: {devices.describe(device)}",
        "kernels": kernels + interpreted,
        **({f"{fastest} kernels": f"cannot run. {lacking}"} if lacking else {}),
        "FP8 matmul": f"emulated in {emulation}: {problem}" if problem else "native",
        "FP8 casts": "native" if devices.casts_fp8_exactly(device) else "emulated, with the same bytes",
        "CUDA graphs": "yes" if devices.supports_graphs(device) else "no",
        "collectives": _collectives(device),
    }


def _collectives(device: torch.device) -> str:
    backend = devices.collective_backend(device)
    if not dist.is_backend_available(backend):
        return f"{backend} is missing from this torch"
    if devices.stages_collectives(device):
        return f"{backend}, through copies on the CPU"
    return devices.describe_collectives(device)


def optional_packages() -> dict[str, str]:
    """Return versions from package metadata, because importing some of these takes many seconds."""
    return {name: _version(name) for name in _PACKAGES}


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
