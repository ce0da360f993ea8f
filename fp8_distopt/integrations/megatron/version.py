"""Which megatron-core is installed."""

from __future__ import annotations

import warnings
from functools import cache

from fp8_distopt.errors import ConfigError

OLDEST, NEWEST = (0, 16), (0, 19)
_MEND = "Install fp8-distopt's megatron extra, or: pip install 'megatron-core>=0.16,<0.20'"


@cache
def require_megatron() -> None:
    """Imports megatron-core, and checks its version."""
    try:
        with warnings.catch_warnings():
            # A dozen notes on its own deprecations, and on fused kernels that this package replaces.
            warnings.simplefilter("ignore")
            from megatron.core import package_info
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "megatron":
            raise
        raise ConfigError(f"megatron-core is not installed. {_MEND}") from None
    if not OLDEST <= (package_info.MAJOR, package_info.MINOR) <= NEWEST:
        raise ConfigError(
            f"megatron-core {package_info.__version__} is not supported, as its optimizer's contract changes "
            f"between releases. {_MEND}"
        )
