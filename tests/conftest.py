import pytest
import torch

from tests.ranks import RankPool


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
