"""Fetch Megatron-Bridge for `make test-megatron`, with the release of megatron-core that it runs on.

They go into a folder of the environment that is not on `sys.path`, because the other tests use a newer
megatron-core. Of Bridge's dependencies, many of which need CUDA, the tests use only transformers,
which the Makefile installs.
"""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(sys.prefix, "megatron-bridge", "default")

if __name__ == "__main__":
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", FOLDER, "--no-deps"]
    subprocess.check_call(
        [*pip, "--ignore-requires-python", "megatron-bridge==0.6.2", "megatron-core==0.19.2"]
    )
