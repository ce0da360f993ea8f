import pytest


@pytest.fixture(scope="package", autouse=True)
def _fresh_ranks_afterwards(ranks):
    """Megatron keeps some of its groups, whose polling threads would slow every later test."""
    yield
    ranks.stop()
