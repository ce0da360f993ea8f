import importlib.util

import pytest

from tests.integrations.te import stand_in, support


@pytest.fixture(scope="package", autouse=True)
def _own_ranks():
    yield
    support.POOL.stop()


@pytest.fixture(autouse=True)
def _python_half(request):
    if not stand_in.WHEEL.exists() and not request.node.get_closest_marker("gpu"):
        if importlib.util.find_spec("transformer_engine"):
            pytest.skip("the tests marked gpu run on this environment's own Transformer Engine")
        pytest.fail("Run python .ci/install_transformer_engine.py first.", pytrace=False)
