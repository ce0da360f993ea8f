import os

import pytest
import torch

from tests.ranks import RankPool

# Triton reads this when it is first imported. With a GPU its kernels run there, in the tests marked gpu.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_sessionstart():
    required = int(os.environ.get("FP8_DISTOPT_REQUIRE_GPUS", 0))
    if torch.cuda.device_count() < required:
        pytest.exit(f"FP8_DISTOPT_REQUIRE_GPUS={required}, but torch sees {torch.cuda.device_count()}", 1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA or ROCm GPU, and torch sees none")


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
