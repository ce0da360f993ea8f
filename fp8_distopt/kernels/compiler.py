"""Whether Triton can launch a kernel here. Before its first launch, it compiles a module for the host."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache

# The variable and the programs that Triton tries, in its order, and the Debian package that provides one.
_C = "c", "CC", ("gcc", "clang"), "gcc"
_CXX = "c++", "CXX", ("icpx", "clang++", "g++"), "g++"
_PROBE_SECONDS = 60


@cache
def triton_build_problem(device_type: str) -> str | None:
    """Return what Triton lacks on this machine, and what to install, or None if nothing."""
    knobs = sys.modules.get("triton.knobs")
    has_own_builder = knobs is not None and knobs.build.impl is not None
    # The interpreter compiles nothing, and Triton for Windows brings a compiler.
    if has_own_builder or os.environ.get("TRITON_INTERPRET") == "1" or sys.platform != "linux":
        return None
    language, variable, programs, package = _CXX if device_type == "xpu" else _C
    name, chosen = language.upper(), os.environ.get(variable)
    if chosen is None and (chosen := next(filter(None, map(shutil.which, programs)), None)) is None:
        return f"Triton needs a {name} compiler, and finds none. Install {package}, or set {variable}."
    if (error := _compile(chosen, language, "stdlib.h")) is not None:
        return (
            f"Triton needs a {name} compiler, and {chosen!r} does not work ({error}). Install {package} and "
            f"the C library's headers (libc6-dev or glibc-devel), or set {variable} to another."
        )
    if (error := _compile(chosen, language, "Python.h")) is not None:
        version = sysconfig.get_python_version()
        return (
            f"Triton needs Python's C headers, and cannot compile them ({error}). Install "
            f"python{version}-dev or python{version}-devel."
        )
    return None


def _compile(compiler: str, language: str, header: str) -> str | None:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does on Debian
    include = sysconfig.get_paths(scheme)["include"]
    command = [compiler, "-fsyntax-only", f"-I{include}", "-x", language, "-"]
    source = f"#include <{header}>\n"
    try:
        result = subprocess.run(
            command, input=source, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None  # a slow file system, which Triton will wait for
    except OSError as error:
        return error.strerror
    return result.stderr.partition("\n")[0] or f"status {result.returncode}" if result.returncode else None
