"""Checks that a framework's release is supported. Another one may silently ignore an adapter's overrides."""

from __future__ import annotations

import re
import warnings
from functools import cache
from importlib import metadata

from fp8_distopt.errors import ConfigError

Version = tuple[int, ...]


def require(package: str, oldest: Version, extra: str) -> None:
    """Require `oldest`, or a later release with the same major version."""
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:
        installed = None
    _check(package, installed, oldest, (oldest[0] + 1,), extra)


@cache
def require_megatron() -> None:
    """Import megatron-core and check its version. A Megatron-LM checkout has no package metadata to read."""
    try:
        # The import warns about its own deprecations, and about fused kernels that this package replaces.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from megatron.core.package_info import __version__ as installed
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "megatron":
            raise
        installed = None
    _check("megatron-core", installed, (0, 16), (0, 22), "megatron")


def _check(package: str, installed: str | None, oldest: Version, below: Version, extra: str) -> None:
    if installed is None or not oldest <= tuple(map(int, re.findall(r"\d+", installed)[:2])) < below:
        low, high = (".".join(map(str, bound)) for bound in (oldest, below))
        problem = "is not installed" if installed is None else f"{installed} is not supported"
        fix = f"Install fp8-distopt's {extra} extra, or: pip install '{package}>={low},<{high}'"
        raise ConfigError(f"{package} {problem}. {fix}")
