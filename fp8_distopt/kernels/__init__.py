"""Selects the kernel backend: plain torch (`reference`), Numba (`cpu`) or Triton (`gpu`)."""

from __future__ import annotations

import importlib.util
import logging
import os
from functools import cache
from typing import cast

import torch

from fp8_distopt.errors import ConfigError
from fp8_distopt.kernels.compiler import triton_build_problem
from fp8_distopt.kernels.interface import Kernels
from fp8_distopt.runtime import devices, forks  # noqa: F401  (forks registers its hooks on import)

logger = logging.getLogger(__name__)

ENVIRONMENT_VARIABLE = "FP8_DISTOPT_KERNELS"
_PACKAGES = {"torch": "reference", "numba": "cpu", "triton": "gpu"}


def resolve_kernels(name: str, device: torch.device) -> str:
    """Return the backend that `name` selects on `device`. "auto" defers to the environment variable."""
    source = "kernels"
    if name == "auto":
        source = ENVIRONMENT_VARIABLE
        name = os.environ.get(ENVIRONMENT_VARIABLE, "").strip().lower() or "auto"
    if name == "auto":
        return _best_that_works(devices.default_kernels(device), device.type)
    if name not in _PACKAGES:
        raise ConfigError(f"Unknown {source}={name!r}. Choose from: auto, {', '.join(_PACKAGES)}.")
    if name == "numba" and not devices.is_host(device):
        raise ConfigError(f"{source}='numba' runs on the CPU only, not on {device}. Use 'auto'.")
    if name == "triton" and devices.is_host(device) and os.environ.get("TRITON_INTERPRET") != "1":
        raise ConfigError(
            f"{source}='triton' needs a GPU. Use 'auto', or start Python with TRITON_INTERPRET=1 "
            "to run the kernels in Triton's slow interpreter."
        )
    return name


def kernels_problem(name: str, device_type: str) -> str | None:
    """Return why a backend cannot run on this machine, and what to install, or None if it can."""
    if importlib.util.find_spec(name) is None:
        return f"{name} is not installed. Install it with pip."
    return triton_build_problem(device_type) if name == "triton" else None


@cache
def _best_that_works(name: str, device_type: str) -> str:
    if (problem := kernels_problem(name, device_type)) is None:
        return name
    logger.warning("The %s kernels cannot run, so the slower plain torch kernels are used. %s", name, problem)
    return "torch"


def select_kernels(name: str, device: torch.device) -> Kernels:
    return _load(resolve_kernels(name, device))


@cache
def _load(name: str) -> Kernels:
    try:
        return cast(Kernels, importlib.import_module(f"{__name__}.{_PACKAGES[name]}"))
    except ImportError as error:
        raise ConfigError(
            f"The {name} kernels cannot be loaded ({error}). Install {name}, "
            f"or set {ENVIRONMENT_VARIABLE}=torch for the slower plain kernels."
        ) from error
