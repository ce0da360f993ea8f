"""Checks that a framework's release is supported. Another one may silently ignore an adapter's overrides."""

from __future__ import annotations

import re
import warnings
from functools import cache
from importlib import metadata

from fp8_distopt.errors import ConfigError

Version = tuple[int, ...]
_OLDEST_MEGATRON, _NEWEST_MEGATRON = (0, 16), (0, 21)


def require(package: str, oldest: Version, extra: str) -> None:
    """Require `oldest`, or a later release with the same major version."""
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:
        installed = None
    _check(package, installed, oldest, (oldest[0] + 1,), extra)


@cache
def require_megatron() -> None:
    """Import megatron-core and check its version. A release after the newest tested one gets a warning.

    A Megatron-LM checkout has no package metadata to read.
    """
    try:
        # The import warns about its own deprecations, and about fused kernels that this package replaces.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from megatron.core.package_info import __version__ as installed
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "megatron":
            raise
        installed = None
    _check("megatron-core", installed, _OLDEST_MEGATRON, None, "megatron")
    if _release(installed) > _NEWEST_MEGATRON:
        warnings.warn(
            f"megatron-core {installed} is newer than {_text(_NEWEST_MEGATRON)}, the last release that "
            "fp8_distopt was tested with. Compare a short run's losses with those of Megatron's optimizer.",
            stacklevel=1,
        )


def _check(package: str, installed: str | None, oldest: Version, below: Version | None, extra: str) -> None:
    if installed is None or _release(installed) < oldest or (below and _release(installed) >= below):
        problem = "is not installed" if installed is None else f"{installed} is not supported"
        requirement = f"{package}>={_text(oldest)}" + (f",<{_text(below)}" if below else "")
        fix = f"Install fp8-distopt's {extra} extra, or: pip install '{requirement}'"
        raise ConfigError(f"{package} {problem}. {fix}")


def _release(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _text(release: Version) -> str:
    return ".".join(map(str, release))
