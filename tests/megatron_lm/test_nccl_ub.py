"""`--use-nccl-ub` in Megatron-LM's own loop, on a stand-in for NCCL's memory pools."""

import contextlib

from tests.comm.test_user_buffers import use_native_collectives
from tests.comm.user_buffers import registered_memory
from tests.stack.loop import OVERLAP, assert_agree, pretrain

EXPERTS = "--num-experts 2 --moe-router-topk 2 --moe-grouped-gemm --disable-bias-linear --num-layers 1"


def watch_collectives():
    patches = contextlib.ExitStack()
    patches.enter_context(use_native_collectives())
    seen = patches.enter_context(registered_memory())

    def report(chunks, optimizer):
        with patches:
            return seen.collectives

    return report


def test_losses_follow_megatrons_optimizer_and_the_buckets_are_symmetric(forks):
    run = pretrain(forks, 2, "ours", f"{EXPERTS} {OVERLAP} --use-nccl-ub", setup=watch_collectives)
    first, second = run.extras
    assert first == second and first and all(place for _, place in first)
    assert_agree(run, pretrain(forks, 2, "megatron", EXPERTS))
