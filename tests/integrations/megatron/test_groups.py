"""The adapter communicates on Megatron's own groups."""

from unittest import mock

import pytest

from fp8_distopt.comm.mesh import Mesh
from tests.comm.test_user_buffers import use_native_collectives
from tests.integrations.megatron.layouts import EXPERTS

pytestmark = pytest.mark.integration


def train_two_instances():
    from megatron.core import parallel_state

    from tests.integrations.megatron import jobs

    options = {"model": EXPERTS, "ddp": {"num_distributed_optimizer_instances": 2}}
    seen, split = [], Mesh.split

    def record(mesh, *arguments):
        split(mesh, *arguments)
        seen.append([getattr(transport, "group", None) for transport in (mesh.shards, mesh.replicas)])

    with jobs.parallel(ep=2, instances=2):
        expected = jobs.Job("ours", **options).train(2)
        with use_native_collectives(), mock.patch.object(Mesh, "split", record):
            assert jobs.Job("ours", **options).train(2) == expected
        across = parallel_state.get_inter_distributed_optimizer_instance_group()
        within = parallel_state.get_data_parallel_group(
            with_context_parallel=True, partial_data_parallel=True
        )
    assert seen == [[within, across], [None, across]], "each instance has an expert on one rank only"


def test_dense_and_expert_gradients_travel_on_megatrons_groups(ranks):
    ranks.run(4, train_two_instances)
