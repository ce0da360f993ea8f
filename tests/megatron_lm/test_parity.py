"""Megatron-LM's own loop with Transformer Engine's layers, under this optimizer and under Megatron's."""

import pytest

from tests.stack.loop import OVERLAP, assert_agree, pretrain

LLAMA = "--swiglu --normalization RMSNorm --disable-bias-linear"
MODELS = {
    "tp2-pp2": (4, "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2"),
    "interleaved": (
        4,
        "--pipeline-model-parallel-size 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1 "
        "--global-batch-size 16",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_losses_follow_megatrons_optimizer(forks, name):
    size, flags = MODELS[name]
    expected = pretrain(forks, size, "megatron", flags)
    assert expected.losses[6] < 0.6 * expected.losses[1]
    assert_agree(pretrain(forks, size, "ours", f"{flags} {OVERLAP}"), expected)
