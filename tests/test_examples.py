import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import torchrun
from tests.tiers import slow

pytestmark = pytest.mark.integration

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("launcher", [[sys.executable], *slow(torchrun(2))], ids=["alone", "torchrun"])
@pytest.mark.parametrize("name", ["quickstart.py", "muon.py"])
def test_the_example_learns(launcher, name):
    output = subprocess.check_output([*launcher, EXAMPLES / name], text=True)
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert losses[-1] < losses[0] / 4
