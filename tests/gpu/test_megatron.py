"""Megatron with Transformer Engine's own layers and kernels, beside Megatron's DistributedOptimizer."""

import os

import pytest

from tests.integrations.megatron import real_te
from tests.integrations.megatron.layouts import GROUPED_EXPERTS, largest_gaps, te_layers
from tests.ranks import RankPool

pytestmark = pytest.mark.gpu

# Each token goes to all experts, so that a rounding difference cannot reroute one.
EXPERTS = GROUPED_EXPERTS | {"moe_router_topk": 4}
LAYOUTS = {
    "dp2": ({}, {}),
    "dp2-unfused": ({}, {"gradient_accumulation_fusion": False}),
    "tp2": ({"tp": 2}, {"sequence_parallel": True}),
    "pp2": ({"pp": 2}, {}),
    "experts": ({"ep": 2}, EXPERTS),
}
# Of the loss and the norm. Megatron rounds a master to BF16 first, which power-of-two scales turn into ties.
TOLERANCES = {
    None: (2e-3, 1e-2),
    "delayed": (2e-3, 2e-2),
    "tensorwise": (2e-3, 2e-2),
    "blockwise": (5e-3, 2e-2),
}


@pytest.fixture(scope="module")
def pool():
    """Ranks of its own, since the jobs change them for good."""
    own = RankPool()
    yield own
    own.close()


@pytest.fixture
def run(pool, recipe):
    real_te.skip_unless_it_runs(recipe)
    return lambda function, **arguments: pool.run(2, function, "nccl", recipe=recipe, **arguments)


def build(side, recipe, layout, seed=0):
    from tests.integrations.megatron import jobs

    real_te.prepare()
    # FP8 rounding makes a narrower or faster model's losses too noisy to compare.
    shape = {"hidden_size": 128, "ffn_hidden_size": 256, "init_method_std": 0.02}
    options = te_layers(recipe, **shape | LAYOUTS[layout][1])
    options |= {"adam": {"lr": 6e-4, "min_lr": 6e-5}, "ddp": {"fp8_param_gather": bool(recipe)}}
    job = jobs.Job(side, seed=seed, kernels="auto", **options)
    assert any(hasattr(param, "_quantizer") for _, param in job.named_parameters()) == bool(recipe)
    return job


def train(recipe, layout):
    from tests.integrations.megatron import jobs

    with jobs.parallel(**LAYOUTS[layout][0]):
        return [build(side, recipe, layout).train(6) for side in ("megatron", "ours")]


def assert_follows(actual, expected, recipe):
    gaps = largest_gaps(actual, expected)
    print("gaps: loss {:.1e}, norm {:.1e}".format(*gaps))
    assert all(gap < limit for gap, limit in zip(gaps, TOLERANCES[recipe], strict=True)), (actual, expected)


@pytest.mark.parametrize(
    ("layout", "recipe"),
    [
        *(("dp2", recipe) for recipe in TOLERANCES),
        ("dp2-unfused", "tensorwise"),
        ("tp2", None),
        ("tp2", "delayed"),
        ("pp2", None),
        ("pp2", "blockwise"),
        ("experts", None),
        ("experts", "tensorwise"),
    ],
)
def test_losses_and_norms_follow_megatrons_optimizer(run, layout, recipe):
    (expected, actual), (_, on_the_other_rank) = run(train, layout=layout)
    assert expected[-1][0] < 0.9 * expected[0][0], "it hardly learned"
    assert_follows(actual, expected, recipe)
    assert on_the_other_rank == actual


def save_and_resume(recipe, folder, saver, loader, layout):
    """Return the steps after the save, in the job that resumed and in the one that saved."""
    from tests.integrations.megatron import jobs

    # Transformer Engine unpickles the state of delayed scaling only if told to trust the checkpoint.
    os.environ["NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"] = "1"
    with jobs.parallel():
        job = build(saver, recipe, "dp2")
        job.train(3)
        job.save(folder)
        expected = job.train(3)
        del job
    with jobs.parallel(**LAYOUTS[layout][0]):
        job = build(loader, recipe, layout, seed=77)
        job.load(folder)
        return job.train(3), expected


@pytest.mark.parametrize("recipe", TOLERANCES)
def test_a_distributed_checkpoint_resumes_exactly(run, tmp_path):
    for actual, expected in run(save_and_resume, folder=tmp_path, saver="ours", loader="ours", layout="dp2"):
        assert actual == expected


@pytest.mark.parametrize("recipe", [None])
@pytest.mark.parametrize(
    ("saver", "loader", "layout"), [("megatron", "ours", "tp2"), ("ours", "megatron", "pp2")]
)
def test_a_checkpoint_moves_to_the_other_optimizer_in_another_layout(
    run, tmp_path, recipe, saver, loader, layout
):
    assert_follows(
        *run(save_and_resume, folder=tmp_path, saver=saver, loader=loader, layout=layout)[0], recipe
    )
