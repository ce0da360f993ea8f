"""Real processes that start in milliseconds, forked from a server that has imported torch."""

import gc
import multiprocessing
import os
import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch

from tests import speedups

REPOSITORY = Path(__file__).parents[1]
_PRELOADED = ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "pydoc_data.topics"]
_PRELOADED += ["matplotlib.backends.backend_agg", "fp8_distopt.kernels.cpu", "tests.ranks", "tests.models"]
_PRELOADED += [f"fp8_distopt.checkpoint.{module}" for module in ("load", "save")]
_PRELOADED += [f"fp8_distopt.pretrain.{module}" for module in ("launch", "loop", "plot")]
# The server outlives the test that starts it, so it must not see what that test has patched.
_SERVERS_ENVIRONMENT = dict(os.environ)
_SERVERS_ENVIRONMENT["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPOSITORY), os.getenv("PYTHONPATH")]))


def start(target, *arguments, daemon=False):
    """Calls `target` in a new process, which has the caller's environment and folder."""
    # A GPU's driver does not survive a fork, nor do macOS's libraries.
    can_fork = sys.platform == "linux" and not torch.cuda.is_available()
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    if can_fork:
        context.set_forkserver_preload(_PRELOADED)
        with mock.patch.dict(os.environ, _SERVERS_ENVIRONMENT, clear=True):
            forkserver.ensure_running()
    process = context.Process(target=_enter, args=(dict(os.environ), target, arguments), daemon=daemon)
    process.start()
    return process


def _enter(environment, target, arguments):
    gc.freeze()  # a full collection would walk, and so copy, all that the server has imported
    os.environ.clear()
    os.environ.update(environment)
    speedups.install()
    target(*arguments)
