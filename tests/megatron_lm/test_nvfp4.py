"""`--fp4-param-gather` in Megatron-LM's own loop.

The oracle is Megatron's optimizer with BF16 parameters, which the layers cast to NVFP4 in each forward.
"""

import pytest

from tests.stack.loop import OVERLAP, assert_agree, pretrain

NVFP4 = "--fp4-format e2m1 --fp4-recipe nvfp4 --train-iters 4 --eval-interval 2"
GATHER = f"--fp4-param-gather {OVERLAP}"
MODELS = {
    "dense": "",
    "experts": "--num-experts 2 --moe-router-topk 2 --moe-grouped-gemm --disable-bias-linear --num-layers 1",
}


def report_fp4_bytes():
    def report(chunks, optimizer):
        weights = [p for p in chunks[0].parameters() if type(p).__name__ == "NVFP4Tensor"]
        return sum(p.numel() for p in weights) // 2, optimizer.memory_report()["held"]["transposes"]

    return report


@pytest.mark.parametrize("name", MODELS)
def test_losses_follow_megatrons_optimizer(forks, name):
    flags = f"{NVFP4} {MODELS[name]}"
    run = pretrain(forks, 2, "ours", f"{flags} {GATHER}", setup=report_fp4_bytes)
    assert all(0 < expected == reported for expected, reported in run.extras)
    assert_agree(run, pretrain(forks, 2, "megatron", flags))


def test_a_resumed_run_has_the_same_losses(forks, tmp_path):
    flags = f"{NVFP4} {GATHER} --num-layers 1"
    whole = pretrain(forks, 2, "ours", f"{flags} --save {tmp_path} --save-interval 2")
    resumed = pretrain(forks, 2, "ours", f"{flags} --load {tmp_path} --ckpt-step 2")
    assert resumed.losses == {step: whole.losses[step] for step in (3, 4)}
    assert resumed.norms == {step: whole.norms[step] for step in (3, 4)}
