"""The schedules of `torch.distributed.pipelining`, on two stages of two replicas."""

import warnings

import pytest

import fp8_distopt as fd
from tests.internals import buckets
from tests.optim.parallel.pipelines import (
    MICROBATCHES,
    SCHEDULES,
    Pipeline,
    Reference,
    counted_elements,
    whole_model,
)


def _follows_one_process(schedules, recipe=None, kind=None, tolerance=1e-4, steps=2, **options):
    reference = None
    for name in schedules:
        pipeline = Pipeline(name, whole_model(recipe))
        optimizer = pipeline.optimizer(kind or fd.DistributedAdam, max_grad_norm=None, **options)
        reference = Reference(whole_model(recipe), kind, 1e9)
        for step in range(steps):
            with counted_elements() as counts, warnings.catch_warnings():
                warnings.filterwarnings("error", module="fp8_distopt")
                pipeline.run(step)
                optimizer.step()
                optimizer.zero_grad()
            once = sum(bucket.plan.numel for bucket in buckets(optimizer))
            assert counts["reduce_scatter"] <= once * (1.5 * MICROBATCHES if options["shard_grads"] else 1)
            reference.step(step)
        reference.check(pipeline, optimizer, tolerance=tolerance, norm=False)


@pytest.mark.parametrize("shard_grads", [False, True])
@pytest.mark.parametrize("recipe", [None, "delayed"])
def test_each_schedule_follows_one_process(ranks, shard_grads, recipe):
    ranks.run(
        4,
        _follows_one_process,
        schedules=SCHEDULES,
        recipe=recipe,
        kind=fd.DistributedAdam if recipe else None,
        shard_grads=shard_grads,
    )
