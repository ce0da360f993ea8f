import contextlib
import io
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from tests import oracle
from tests.integrations.te.support import on_ranks

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "with_transformer_engine.py")


def assert_the_example_learns(name):
    with patch.object(sys, "argv", [EXAMPLE, name]), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(EXAMPLE)
    if oracle.rank() == 0:
        losses = [float(line.split()[-1]) for line in output.getvalue().splitlines()]
        assert losses[-1] < losses[0] / 4


@pytest.mark.integration
@pytest.mark.parametrize("name", ["delayed", "current"])
@on_ranks(2)
def test_the_example_learns(name):
    assert_the_example_learns(name)
