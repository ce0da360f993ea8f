"""A GPU machine on which Triton cannot build its launcher."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from fp8_distopt import kernels
from fp8_distopt.doctor import survey
from fp8_distopt.kernels.compiler import triton_build_problem
from tests.devices.fakes import faked

GPU = torch.device("cuda", 0)
HEADER = Path(sysconfig.get_paths()["include"], "Python.h")
pytestmark = pytest.mark.skipif(
    sys.platform != "linux"
    or not (importlib.util.find_spec("triton") and shutil.which("gcc") and HEADER.exists()),
    reason="needs Linux, Triton, gcc and Python's headers, in order to take them away",
)


@pytest.fixture(autouse=True)
def _real_gpu_machine(monkeypatch):
    pytest.importorskip("triton.runtime.build")  # before the interpreter's variable is removed
    for name in ("TRITON_INTERPRET", "FP8_DISTOPT_KERNELS", "CC"):
        monkeypatch.delenv(name, raising=False)
    caches = triton_build_problem, kernels._best_that_works
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


def triton_builds(folder):
    from triton.runtime import build

    if hasattr(build, "_find_compiler"):  # newer releases remember the first one
        build._find_compiler.cache_clear()
    (folder / "probe.c").write_text("#include <Python.h>\n")
    try:
        build._build("probe", str(folder / "probe.c"), str(folder), [], [], [], [])
    except Exception:
        return False
    return True


FAULTS = {
    "none": (lambda patch: None, None),
    "no compiler": (lambda patch: patch.setenv("PATH", "/nonexistent"), "Install gcc, or set CC"),
    "CC is missing": (lambda patch: patch.setenv("CC", "no-such-cc"), "'no-such-cc' does not work"),
    "CC is broken": (lambda patch: patch.setenv("CC", "false"), "'false' does not work (status 1)"),
    "no headers": (
        lambda patch: patch.setattr(sysconfig, "get_paths", lambda *_, **__: {"include": "/nonexistent"}),
        f"Install python{sysconfig.get_python_version()}-dev",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_falls_back_exactly_where_tritons_own_build_fails(monkeypatch, caplog, tmp_path, fault):
    cause, advice = FAULTS[fault]
    cause(monkeypatch)
    assert triton_builds(tmp_path) == (advice is None)
    assert [kernels.resolve_kernels("auto", GPU) for _ in range(2)] == ["torch" if advice else "triton"] * 2
    assert [advice in message for message in caplog.messages] == [True] * bool(advice)
    assert kernels.resolve_kernels("triton", GPU) == "triton"  # its cache may hold all that it needs


def test_doctor_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    monkeypatch.setattr(survey, "native_problem", lambda device: None)
    with faked("xpu") as device:
        rows = survey.capabilities(device)
    assert rows["kernels"] == "torch" and "Install g++, or set CXX" in rows["triton kernels"]


def test_a_program_may_give_triton_a_builder_of_its_own(monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    monkeypatch.setattr("triton.knobs.build.impl", lambda *arguments: "built.so")
    assert kernels.resolve_kernels("auto", GPU) == "triton"


@pytest.mark.gpu
def test_a_gpu_trains_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "/nonexistent")
    monkeypatch.setenv("TRITON_CACHE_DIR", os.fspath(tmp_path))
    script = "from tests.optim.rules.test_parity import follow_adamw; follow_adamw('auto', device='cuda')"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "plain torch kernels are used" in result.stderr
