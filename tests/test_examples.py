import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import torchrun

pytestmark = pytest.mark.integration

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[sys.executable], torchrun(2)], ids=["alone", "torchrun"])
@pytest.mark.parametrize("name", ["quickstart.py", "muon.py"])
def test_the_example_learns(launcher, name):
    output = subprocess.check_output([*launcher, EXAMPLES / name], text=True)
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert losses[-1] < losses[0] / 4


@pytest.mark.slow
def test_the_parallel_example_learns_and_resumes_at_other_sizes(tmp_path):
    rows = []
    for size, flags in ((4, "--tp 1 --shard-params --steps 10"), (2, "--pp 1 --steps 20")):
        command = [
            *torchrun(size),
            EXAMPLES / "parallel.py",
            *flags.split(),
            "--checkpoint",
            tmp_path / "run",
        ]
        rows += [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    steps, losses = [int(row[1]) for row in rows], [float(row[-1]) for row in rows]
    assert steps == list(range(20))
    assert losses[10] < losses[0] / 2 and losses[-1] < losses[10]
