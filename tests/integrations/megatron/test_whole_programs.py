"""Whole programs on fresh ranks: the example, and Megatron-LM's own training loop."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

from tests.ranks import torchrun
from tests.scripts import output_on_ranks

pytestmark = pytest.mark.integration

HERE = Path(__file__).parent
MEGATRON_LM_FLAGS = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --tokenizer-type NullTokenizer --vocab-size 64 --make-vocab-size-divisible-by 64 --init-method-std 0.1
    --micro-batch-size 2 --global-batch-size 8 --train-iters 6 --lr 1e-2 --weight-decay 0.1 --clip-grad 0.5
    --bf16 --use-distributed-optimizer --hidden-dropout 0 --attention-dropout 0 --log-interval 1
    --eval-interval 2 --eval-iters 1 --num-workers 0 --distributed-backend gloo --use-cpu-initialization
    --transformer-impl local --no-persist-layer-norm --no-masked-softmax-fusion --no-rope-fusion
    --no-save-rng --no-load-rng
"""


@pytest.fixture(autouse=True)
def _alone_and_without_compiling(ranks, monkeypatch):
    ranks.stop()  # idle Megatron ranks hold memory, and their groups poll
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")


def output_of(size, *arguments):
    result = subprocess.run([*torchrun(size), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


def test_the_example_learns_and_resumes_in_another_layout(tmp_path):
    def losses(size, *flags):
        output = output_on_ranks(size, HERE.parents[2] / "examples" / "megatron_gpt.py", *flags)
        return [float(loss) for loss in re.findall(r"^step .* loss (\S+)$", output, re.MULTILINE)]

    first = losses(2, "--pp=2", "--precision=full", f"--save={tmp_path}")
    assert first[-1] < first[0] / 2
    assert losses(1, "--steps=1", "--precision=full", f"--load={tmp_path}")[0] < first[0] / 2


def has_megatron_lm():
    package = importlib.util.find_spec("megatron")
    folders = package.submodule_search_locations if package else ()
    return any(Path(folder, "training", "argument_utils.py").exists() for folder in folders)


@pytest.mark.skipif(not has_megatron_lm(), reason="needs megatron.training, which megatron-core 0.19 ships")
def test_megatron_lm_switches_over_with_one_call_and_resumes(tmp_path):
    def run(size, side, *flags):
        output = output_of(size, HERE / "pretrain_gpt.py", side, *MEGATRON_LM_FLAGS.split(), *flags)
        found = re.findall(r"iteration +(\d+)/.*lm loss: (\S+) .*grad norm: (\S+)", output)
        return {int(step): (float(loss), float(norm)) for step, loss, norm in found}

    expected = run(1, "megatron")
    overlapped = ("--overlap-grad-reduce", "--overlap-param-gather")
    actual = run(2, "ours", *overlapped, f"--save={tmp_path}", "--save-interval=3", "--exit-interval=3")
    actual |= run(2, "ours", "--pipeline-model-parallel-size=2", f"--load={tmp_path}")
    assert list(actual) == list(expected) == [1, 2, 3, 4, 5, 6]
    # Megatron-LM logs a run's second loss as the mean of its first two.
    expected[5] = ((expected[4][0] + expected[5][0]) / 2, expected[5][1])
    print(actual, expected)
    for step, (loss, norm) in expected.items():
        assert actual[step] == (pytest.approx(loss, rel=2e-3), pytest.approx(norm, rel=1e-2))
