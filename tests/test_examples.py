import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import torchrun
from tests.tiers import slow

pytestmark = pytest.mark.integration

QUICKSTART = Path(__file__).parents[1] / "examples" / "quickstart.py"


@pytest.mark.parametrize("launcher", [[sys.executable], *slow(torchrun(2))], ids=["alone", "torchrun"])
def test_the_quickstart_learns(launcher):
    output = subprocess.check_output([*launcher, QUICKSTART], text=True)
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert losses[-1] < losses[0] / 4
