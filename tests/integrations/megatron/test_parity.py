"""Loss and gradient norm against Megatron's own DistributedOptimizer, on the same model and data."""

from unittest.mock import patch

import pytest
import torch

from tests.integrations.megatron.layouts import BEYOND_TWO_RANKS, EXPERTS, LAYOUTS, SEQUENCE, largest_gaps
from tests.tiers import slow, slow_among

pytestmark = pytest.mark.integration

LOSS_TOLERANCE, NORM_TOLERANCE = 2e-3, 1e-2
FUSED = {"gradient_accumulation_fusion": True}
ALIGNED = {"align_param_gather": True}


def both_sides(parallel, steps=10, only_ours=(), count_every_copy=False, **shared):
    from fp8_distopt.integrations.megatron.attributes import AttributeReader
    from tests.integrations.megatron import jobs

    with jobs.parallel(**parallel):
        expected = jobs.Job("megatron", **shared).train(steps)
        counts = (lambda *_: True) if count_every_copy else AttributeReader._counts_in_norm
        with patch.object(AttributeReader, "_counts_in_norm", counts):
            return jobs.Job("ours", **shared | dict(only_ours)).train(steps), expected


def assert_follows(results):
    actual, expected = results[0]
    loss_gap, norm_gap = largest_gaps(actual, expected)
    print(f"gaps: loss {loss_gap:.1e}, norm {norm_gap:.1e}")
    assert loss_gap < LOSS_TOLERANCE and norm_gap < NORM_TOLERANCE
    assert all(other == actual for other, _ in results), "the ranks report different steps"
    return actual, expected


@pytest.mark.parametrize("name", slow_among(LAYOUTS, "tp2", "pp2", *BEYOND_TWO_RANKS))
def test_bf16_follows_megatron(ranks, name):
    size, parallel, model = LAYOUTS[name]
    if "ep" in parallel:  # one BF16 rounding can reroute a token, so sparse routing is compared in FP32
        model = model | {"moe_router_topk": model["num_moe_experts"]}
    actual, _ = assert_follows(ranks.run(size, both_sides, parallel=parallel, model=model))
    assert min(norm for _, _, norm, _ in actual) > 0.5, "clipping was idle"


@pytest.mark.parametrize("name", [*slow("tp2", "tp2-sequence"), "pp2"])
def test_a_norm_that_counts_copies_twice_breaks_the_tolerance(ranks, name):
    size, parallel, model = LAYOUTS[name]
    actual, expected = ranks.run(size, both_sides, parallel=parallel, model=model, count_every_copy=True)[0]
    loss_gap, norm_gap = largest_gaps(actual, expected)
    print(f"gaps: loss {loss_gap:.1e}, norm {norm_gap:.1e}")
    assert norm_gap > 3 * NORM_TOLERANCE


SETTINGS = {
    "context-parallel-per-token": (4, {"cp": 2}, {"model": {"calculate_per_token_loss": True}}),
    "two-instances": (4, {"instances": 2}, {"ddp": {"num_distributed_optimizer_instances": 2}}),
    "aligned-interleaved-fused": (4, {"pp": 2, "vp": 2}, {"model": FUSED, "only_ours": {"ddp": ALIGNED}}),
    "gather-with-step": (
        4,
        {"pp": 2, "vp": 2},
        {"only_ours": {"ddp": ALIGNED, "adam": {"overlap_param_gather_with_optimizer_step": True}}},
    ),
    "deferred-embedding": (
        4,
        {"pp": 2},
        {"model": FUSED | {"defer_embedding_wgrad_compute": True}, "only_ours": {"ddp": ALIGNED}},
    ),
    "sharded-sequence": (4, {"tp": 2}, {"model": SEQUENCE, "only_ours": {"shard_grads": True}}),
    "sharded-fused-pipeline": (4, {"pp": 2}, {"model": FUSED, "only_ours": {"shard_grads": True}}),
    "fused-tied": (2, {}, {"model": FUSED}),
    "fused-without-overlap": (
        2,
        {},
        {"model": FUSED, "ddp": {"overlap_grad_reduce": False, "overlap_param_gather": False}},
    ),
    "recomputed": (
        2,
        {},
        {
            "model": {
                "recompute_granularity": "full",
                "recompute_method": "uniform",
                "recompute_num_layers": 1,
            }
        },
    ),
    "untied-decoupled-lr": (2, {"pp": 2}, {"tied": False, "adam": {"decoupled_lr": 3e-2}}),
    "averaged-unclipped": (2, {}, {"ddp": {"average_in_collective": False}, "adam": {"clip_grad": 0.0}}),
}


@pytest.mark.parametrize(
    "name",
    slow_among(
        SETTINGS,
        "aligned-interleaved-fused",
        "sharded-fused-pipeline",
        "gather-with-step",
        "sharded-sequence",
    ),
)
@pytest.mark.slow
def test_each_setting_follows_megatron(ranks, name):
    size, parallel, settings = SETTINGS[name]
    assert_follows(ranks.run(size, both_sides, parallel=parallel, steps=5, **settings))


@pytest.mark.parametrize(
    ("parallel", "model"), [*slow(({"tp": 2}, {})), ({"ep": 2}, EXPERTS)], ids=["tp2-dp2", "experts-ep2-dp4"]
)
@pytest.mark.slow
def test_fp32_follows_megatron_closely_and_counts_the_same_zeros(ranks, parallel, model):
    settings = {"model": model | {"params_dtype": torch.float32}, "adam": {"log_num_zeros_in_grad": True}}
    actual, expected = ranks.run(4, both_sides, parallel=parallel, steps=5, **settings)[0]
    print(f"gaps: {largest_gaps(actual, expected)}")
    assert max(largest_gaps(actual, expected)) < 1e-5
    assert actual[0][3] == expected[0][3] > 0


@pytest.mark.slow
def test_fp16_skips_the_same_steps_while_the_loss_scale_falls(ranks):
    adam = {"initial_loss_scale": 2.0**21, "hysteresis": 1}
    results = ranks.run(2, both_sides, parallel={"pp": 2}, model={"params_dtype": torch.float16}, adam=adam)
    actual, _ = assert_follows(results)
    assert not actual[0][1] and actual[-1][1]
