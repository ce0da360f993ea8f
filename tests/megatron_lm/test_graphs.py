"""Megatron-LM's own loop under each kind of CUDA graph, on the recorder, against that loop without them."""

import functools
import math

import pytest
import torch

from tests.stack import graphs
from tests.stack.forks import RankError
from tests.stack.loop import LOCAL_LAYERS, OVERLAP, assert_agree, pretrain

NAN_STEP, BATCH = 5, 8
COMMON = f"{OVERLAP} --train-iters 8 --cuda-graph-warmup-steps 2 --no-check-for-nan-in-loss-and-grad"
TE, FULL = "--cuda-graph-impl transformer_engine", "--cuda-graph-impl full_iteration"
LLAMA = "--swiglu --normalization RMSNorm --disable-bias-linear"
MXFP8 = "--fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather --reuse-grad-buf-for-mxfp8-param-ag"
CURRENT = "--fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather"
EXPERTS = f"""{LLAMA} --num-experts 4 --moe-grouped-gemm --expert-model-parallel-size 2
    --moe-token-dispatcher-type alltoall --moe-expert-capacity-factor 1 --moe-pad-expert-input-to-capacity"""
DELAYED = "--overlap-moe-expert-parallel-comm --delay-wgrad-compute"
HYBRID = "--num-layers 4 --spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec"
MAMBA = f"{HYBRID} --hybrid-layer-pattern M*M- --mamba-head-dim 8 --mamba-num-groups 2 --mamba-state-dim 16"
PIPELINE = "--pipeline-model-parallel-size 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
ROUTER = "--cuda-graph-modules attn moe_router moe_preprocess"
# The number of ranks, the model's flags, and the flags of each kind of graph to compare with none.
CASES = {
    "current scaling": (
        2,
        CURRENT,
        [
            "--cuda-graph-impl local",
            "--enable-cuda-graph",
            "--external-cuda-graph",
            f"{TE} --cuda-graph-modules mlp --optimizer-cuda-graph",
            f"{TE} --cuda-graph-warmup-steps 0",
            "--cuda-graph-impl local --cuda-graph-scope full_iteration",
            f"{FULL} --optimizer-cuda-graph",
            "--optimizer-cuda-graph",
        ],
    ),
    "converted local layers": (2, f"{LOCAL_LAYERS} --fp8-format hybrid --fp8-recipe delayed", [FULL]),
    "op fuser": (2, f"{LLAMA} {MXFP8} --use-transformer-engine-op-fuser --grad-reduce-in-bf16", [TE, FULL]),
    "NVFP4": (2, f"{LLAMA} --fp4-format e2m1 --fp4-recipe nvfp4 --fp4-param-gather", [TE, FULL]),
    "Mamba": (2, f"{MAMBA} {CURRENT}", [f"{TE} --cuda-graph-modules mamba attn"]),
    "experts": (2, f"{EXPERTS} {MXFP8}", [f"{TE} {ROUTER}", f"{TE} --cuda-graph-modules moe"]),
    "delayed weight gradients": (2, f"{EXPERTS} {DELAYED} {CURRENT}", [f"{TE} {ROUTER}", FULL]),
    "a recomputed router": (
        2,
        f"{EXPERTS} {HYBRID} --hybrid-layer-pattern E*E* "
        "--recompute-granularity selective --recompute-modules moe",
        ["--cuda-graph-impl local --cuda-graph-modules moe_router moe_preprocess"],
    ),
    "MTP on a second stage": (2, "--mtp-num-layers 1 --pipeline-model-parallel-size 2", [TE]),
    "interleaved": (4, f"{PIPELINE} {CURRENT} --global-batch-size {2 * BATCH}", [TE, FULL]),
}


def with_graphs_and_a_nan(nan_step=NAN_STEP):
    """A full-iteration graph takes batches that are dicts."""
    from megatron.training import get_args

    from tests.stack import pretrain

    graphs.install()
    sample_of, forward_step = pretrain.Counting.__getitem__, pretrain.forward_step

    def sample(dataset, index):
        is_spoiled = index + 1 == nan_step * get_args().global_batch_size
        return {"text": sample_of(dataset, index), "factor": torch.tensor(math.nan if is_spoiled else 1.0)}

    def forward(batches, model, return_schedule_plan=False):
        batch = next(batches)
        output, loss_of = forward_step(iter([batch["text"]]), model, return_schedule_plan)

        def scaled(losses):
            total, *rest = loss_of(losses)
            return total * batch["factor"].prod(), *rest

        return output, scaled

    pretrain.Counting.__getitem__, pretrain.forward_step = sample, forward
    return lambda chunks, optimizer: len(graphs.REPLAYS)


@pytest.mark.parametrize("name", CASES)
def test_replays_are_bit_equal_to_eager_steps(forks, name):
    size, model, kinds = CASES[name]
    eager = pretrain(forks, size, "ours", f"{COMMON} {model}", setup=with_graphs_and_a_nan)
    assert eager.skipped == [NAN_STEP]
    assert eager.extras == [0] * size
    for kind in kinds:
        replayed = pretrain(forks, size, "ours", f"{COMMON} {model} {kind}", setup=with_graphs_and_a_nan)
        assert min(replayed.extras) >= 5, kind
        assert repr(replayed[:3]) == repr(eager[:3]), kind


def test_a_capture_before_the_first_good_step_still_waits_for_the_weights(forks):
    """Megatron turns its forward pre-hooks on only after that step, and the op fuser needs them."""
    flags = f"{COMMON} {LLAMA} --use-transformer-engine-op-fuser --cuda-graph-warmup-steps 1"
    setup = functools.partial(with_graphs_and_a_nan, 1)
    eager, replayed = (pretrain(forks, 2, "ours", f"{flags} {kind}", setup=setup) for kind in ("", FULL))
    assert eager.skipped == [1]
    assert repr(replayed[:3]) == repr(eager[:3])


def test_delayed_scaling_in_local_graphs_follows_megatrons_optimizer(forks):
    """These graphs update TE's amax histories at other times than eager layers do, under any optimizer."""
    flags = f"{COMMON} --fp8-format hybrid --fp8-recipe delayed --cuda-graph-impl local"
    setup = functools.partial(with_graphs_and_a_nan, 0)
    ours, expected = (pretrain(forks, 2, side, flags, setup=setup) for side in ("ours", "megatron"))
    assert min(ours.extras) >= 5
    assert_agree(ours, expected)


def test_a_replayed_step_still_raises_for_a_nan(forks):
    flags = f"{OVERLAP} --cuda-graph-warmup-steps 2 --optimizer-cuda-graph"
    with pytest.raises(RankError, match="check_for_nan_in_grad is set"):
        pretrain(forks, 2, "ours", flags, setup=with_graphs_and_a_nan)
