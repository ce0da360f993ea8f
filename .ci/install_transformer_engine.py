"""Fetch Transformer Engine's Python code for the tests that run it without a GPU.

It goes into a folder of the environment that is not on `sys.path`. Without its compiled half, importing it
raises an error that Megatron and others, which probe for it, do not expect.

An argument names another version, which the tests use under FP8_DISTOPT_TEST_TE=VERSION.
"""

import subprocess
import sys
from pathlib import Path

VERSION = "2.16.1"
FOLDER = Path(sys.prefix, "transformer-engine")


def install(version: str = VERSION) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target"]
    subprocess.check_call([*pip, FOLDER / "requirements", "einops", "pydantic", "pyyaml"])
    # With its dependencies, nvdlfw-inspect would bring a second torch.
    subprocess.check_call([*pip, FOLDER / "requirements", "--no-deps", "nvdlfw-inspect"])
    name = "default" if version == VERSION else version
    subprocess.check_call([*pip, FOLDER / name, "--no-deps", f"transformer-engine=={version}"])


if __name__ == "__main__":
    install(*sys.argv[1:])
