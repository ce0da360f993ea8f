"""Pipeline schedules over NCCL, where autograd runs the hooks in a thread of its own."""

import pytest

from tests.optim.parallel.pipelines import Pipeline, Reference, whole_model

pytestmark = pytest.mark.gpu


def _follows_one_process(name, shard_grads):
    pipeline, reference = Pipeline(name, whole_model().cuda()), Reference(whole_model().cuda())
    optimizer = pipeline.optimizer(shard_grads=shard_grads)
    for step in range(2):
        pipeline.run(step)
        optimizer.step()
        optimizer.zero_grad()
        reference.step(step)
    reference.check(pipeline, optimizer)


@pytest.mark.parametrize("shard_grads", [False, True])
@pytest.mark.parametrize("name", ["1F1B", "InterleavedZeroBubble"])
def test_a_schedule_follows_adamw_in_one_process(ranks, name, shard_grads):
    ranks.run(4, _follows_one_process, backend="nccl", name=name, shard_grads=shard_grads)
