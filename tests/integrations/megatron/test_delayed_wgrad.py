"""Weight gradients that come in `backward_dw`, and the expert overlap that splits a backward into pieces."""

from unittest.mock import patch

import pytest
import torch

import fp8_distopt as fd
from fp8_distopt.optim.grads.hooks import GradHooks
from fp8_distopt.optim.grads.store import GradStore
from tests.integrations.megatron.layouts import DELAYED_WGRAD, GROUPED_EXPERTS, te_layers
from tests.tiers import slow

pytestmark = pytest.mark.integration

UNFUSED = {"gradient_accumulation_fusion": False}
DISPATCH = {"overlap_dispatch_backward_with_experts_wgrad": True}


def train(changes, recipe, model, **options):
    """Return the results, and the last step's reduce-scatters and delayed gradients, in their order."""
    from tests.integrations.megatron import graphed_jobs, jobs

    if not graphed_jobs.FIELDS.issuperset(changes):
        return None
    events, launch, collect = [], GradStore._launch, GradHooks.collect_grad

    def noting_launch(store, *args, **kwargs):
        events.append(("reduce", {id(info.param) for info, _ in store.bucket.members.values()}))
        launch(store, *args, **kwargs)

    def noting_collect(hooks, info):
        events.append(("computed", id(info.param)))
        collect(hooks, info)

    graphed_jobs.prepare()
    with (
        jobs.parallel(ep=2),
        patch.object(GradStore, "_launch", noting_launch),
        patch.object(GradHooks, "collect_grad", noting_collect),
    ):
        settings = te_layers(recipe, **GROUPED_EXPERTS | model | changes)
        job = graphed_jobs.GraphedJob("none", **settings, **options)
        steps = job.train(2)
        events.clear()
        return steps + job.train(1), job.state(), events


@pytest.mark.parametrize(
    ("changes", "recipe", "model", "shard_grads"),
    [
        (DELAYED_WGRAD, "tensorwise", {}, False),
        (DISPATCH, None, {}, False),  # not slow, since only `test-megatron` has a release with this option
        (DISPATCH, None, UNFUSED, True),
        *slow(
            (DELAYED_WGRAD, None, UNFUSED | {"add_qkv_bias": True}, False),
            (DELAYED_WGRAD, "tensorwise", UNFUSED | {"add_qkv_bias": True}, True),
            (DELAYED_WGRAD, None, {"moe_shared_expert_intermediate_size": 64}, False),
        ),
    ],
)
def test_delaying_changes_no_bit_and_buckets_wait_for_it(forks, changes, recipe, model, shard_grads):
    options = {"recipe": recipe, "model": model, "shard_grads": shard_grads}
    delayed = forks.run(4, train, changes=changes, **options)
    if delayed[0] is None:
        pytest.skip("this release of megatron-core lacks the option")
    # The overlapped schedule sums a layer's input gradients in an order of its own.
    plain = {name: True for name in changes if name == "overlap_moe_expert_parallel_comm"}
    expected = forks.run(4, train, changes=plain, **options)
    assert [each[:2] for each in delayed] == [each[:2] for each in expected]

    events, microbatches = delayed[0][2], 2
    computed = [n for n, (kind, _) in enumerate(events) if kind == "computed"]
    reductions = [(n, members) for n, (kind, members) in enumerate(events) if kind == "reduce"]
    last_reduction = {key: n for n, members in reductions for key in members}
    assert all(n < last_reduction[events[n][1]] for n in computed)
    assert any(computed[len(computed) // microbatches] < n < computed[-1] for n, _ in reductions)  # overlap
    for key in last_reduction:
        assert sum(key in members for _, members in reductions) <= (microbatches if shard_grads else 1)


def forget_backward_dw():
    from tests.integrations.megatron import jobs

    with jobs.parallel(ep=2):
        job = jobs.Job("ours", **te_layers(None, **GROUPED_EXPERTS, **DELAYED_WGRAD))
        layer = job.chunks[0].module.module.decoder.layers[0].self_attention.linear_proj
        job.clear()
        layer(torch.ones(4, 2, 64, dtype=torch.bfloat16, requires_grad=True))[0].sum().backward()
        for call in (job.chunks[0].finish_grad_sync, job.optimizer.step):
            with pytest.raises(fd.UsageError, match=r"linear_proj' has delay_wgrad_compute.*backward_dw"):
                call()
        layer.backward_dw()
        job.chunks[0].finish_grad_sync()
        # Each of its 64 x 64 elements has the gradient 8 on each rank.
        assert job.optimizer.step()[1] == pytest.approx(8 * 64)


def test_a_gradient_that_was_never_computed_is_an_error(forks):
    forks.run(2, forget_backward_dw)
