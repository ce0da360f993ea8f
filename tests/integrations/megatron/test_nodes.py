"""Collectives in two levels under Megatron, which adds to gradient shards across pipeline stages."""

from unittest.mock import patch

import pytest

from tests.integrations.megatron.layouts import largest_gaps

pytestmark = [pytest.mark.integration, pytest.mark.slow]


def train_on_nodes():
    from fp8_distopt.integrations.megatron import build
    from tests.integrations.megatron import jobs

    def run(**options):
        job = jobs.Job("ours", **options)
        engine = job.optimizer.optimizer.chunks[0].engine
        return job.train(3), engine.state.mesh.shards.rank

    with jobs.parallel(pp=2):
        results = [jobs.Job("megatron").train(3), run(node_size=2, same_program=True), run(node_size=6)]
        with patch.object(build, "node_size_of_job", lambda asked, *_: asked):
            return [*results, run(node_size=6)]


def test_tied_embeddings_have_the_same_owners_on_both_stages(forks):
    """Nodes of 6 hold all of the first stage's ranks, but cut the second stage's in two."""
    expected, even, uneven, planted = zip(*forks.run(8, train_on_nodes), strict=True)
    assert [shard for _, shard in even] == [0, 2, 1, 3] * 2
    assert [shard for _, shard in uneven] == [0, 1, 2, 3] * 2
    for results in (even, uneven):
        loss_gap, norm_gap = largest_gaps(results[0][0], expected[0])
        assert loss_gap < 2e-3 and norm_gap < 1e-2
    assert largest_gaps(planted[0][0], expected[0])[1] > 1e-2
