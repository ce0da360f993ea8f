"""The example, as a whole program on fresh ranks."""

import re
from pathlib import Path

import pytest

from tests.scripts import output_on_ranks

pytestmark = pytest.mark.integration

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _alone_and_without_compiling(ranks, monkeypatch):
    ranks.stop()  # idle Megatron ranks hold memory, and their groups poll
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")


@pytest.mark.slow
def test_the_example_learns_and_resumes_in_another_layout(tmp_path):
    def losses(size, *flags):
        output = output_on_ranks(size, HERE.parents[2] / "examples" / "megatron_gpt.py", *flags)
        return [float(loss) for loss in re.findall(r"^step .* loss (\S+)$", output, re.MULTILINE)]

    first = losses(2, "--pp=2", "--precision=full", f"--save={tmp_path}")
    assert first[-1] < first[0] / 2
    assert losses(1, "--steps=1", "--precision=full", f"--load={tmp_path}")[0] < first[0] / 2
