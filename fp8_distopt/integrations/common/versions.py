"""Which release of a framework is installed."""

from __future__ import annotations

import re
from importlib import metadata

from fp8_distopt.errors import ConfigError


def require(package: str, oldest: tuple[int, int], extra: str) -> None:
    """Adapters override a framework's methods, and an override that it no longer calls would fail unseen."""
    wanted = f"{package}>={oldest[0]}.{oldest[1]},<{oldest[0] + 1}"
    mend = f"Install fp8-distopt's {extra} extra, or: pip install '{wanted}'"
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise ConfigError(f"{package} is not installed. {mend}") from None
    if not oldest <= tuple(map(int, re.findall(r"\d+", installed)[:2])) < (oldest[0] + 1, 0):
        raise ConfigError(f"{package} {installed} is not supported. {mend}")
