"""Runs Transformer Engine's own Python code on the CPU. It changes the process for good.

`kernels.py` and `layer_kernels/` replace its compiled half, and its source is read with CUDA's names turned
into the CPU's. As a script, this runs another script that way.
"""

import contextlib
import importlib
import importlib.machinery
import os
import runpy
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.integrations.te import kernels, layer_kernels

FOLDER = Path(sys.prefix, "transformer-engine")
WHEEL = FOLDER / os.environ.get("FP8_DISTOPT_TEST_TE", "default")
REWRITES = {
    'torch.device("cuda", torch.cuda.current_device())': 'torch.device("cpu")',
    "torch.cuda.": "_NO_GPU.",
    "torch.version.cuda": '"13.0"',
    '"cuda"': '"cpu"',
    "and get_device_compute_capability() < (10, 0)": "",  # 2.7 has blockwise scaling on Hopper only
    "inp.is_cuda": "True",
    "self._data.is_cuda": "True",
    ".cuda()": ".cpu()",
    'load_framework_extension("torch")': "pass",
}


class NoGpu:
    """Offers every recipe, as Blackwell does, but its matmuls read transposes, as Hopper's do."""

    device = contextlib.nullcontext
    nvtx = SimpleNamespace(range=contextlib.nullcontext, range_push=len, range_pop=int)

    def __getattr__(self, name):
        answers = {
            "is_available": True,
            "current_device": "cpu",
            "get_device_capability": (9, 0),
            "get_device_properties": SimpleNamespace(major=10, minor=0, multi_processor_count=1),
            "is_current_stream_capturing": False,
            "synchronize": None,
        }
        return (lambda *args: answers[name]) if name in answers else getattr(torch.cuda, name)


class Rewriter(importlib.machinery.SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name.startswith("transformer_engine.jax"):
            raise ImportError(name)
        if name.partition(".")[0] != "transformer_engine":
            return None
        if spec := importlib.machinery.PathFinder.find_spec(name, path):
            spec.loader = spec.loader and cls(name, spec.origin)
        return spec

    def source_to_code(self, data, path, **options):
        source = data.decode()
        for old, new in REWRITES.items():
            source = source.replace(old, new)
        return super().source_to_code(source, path, **options)

    def path_stats(self, path):
        """Bytecode from other rewrites, or from none, looks stale."""
        return super().path_stats(path) | {"mtime": zlib.crc32(repr(REWRITES).encode())}

    def exec_module(self, module):
        module._NO_GPU = NoGpu()
        super().exec_module(module)


def load():
    if Rewriter not in sys.meta_path:
        os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_UNFUSED_FP8_UPDATE="1", NVTE_TORCH_COMPILE="0")
        sys.path.insert(0, str(WHEEL))
        sys.path.append(str(FOLDER / "requirements"))
        sys.meta_path.insert(0, Rewriter)
        sys.modules["transformer_engine_torch"] = kernels
        for name in layer_kernels.MODULES:
            vars(kernels).update(importlib.import_module(f"{layer_kernels.__name__}.{name}").KERNELS)
        # Its fusions would be compiled, which on the CPU needs a C++ compiler and takes minutes.
        torch.compiler.set_stance("force_eager")
    return importlib.import_module("transformer_engine.pytorch")


if __name__ == "__main__":
    load()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
