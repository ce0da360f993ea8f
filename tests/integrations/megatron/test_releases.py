"""What differs between releases of megatron-core. CI runs these on the oldest and on the newest."""

import dataclasses
import re
from unittest.mock import patch

import pytest
import torch.distributed as dist

import fp8_distopt as fd
from tests.integrations.megatron.layouts import largest_gaps

pytestmark = pytest.mark.integration


def check_versions():
    from megatron.core import package_info

    from fp8_distopt.integrations.common.versions import require_megatron

    check = require_megatron.__wrapped__
    for later in ("0.22.0rc0", "1.0.0"):
        with (
            patch.object(package_info, "__version__", later),
            pytest.warns(UserWarning, match=r"newer than 0\.21"),
        ):
            check()
    with (
        patch.object(package_info, "__version__", "0.15.3"),
        pytest.raises(fd.ConfigError, match="megatron-core>=0"),
    ):
        check()


def test_a_later_release_gets_a_warning_and_an_earlier_one_an_error(ranks):
    ranks.run(2, check_versions)


def train_with_later_fields():
    from fp8_distopt.integrations.megatron import options
    from tests.integrations.megatron import jobs

    fields = [("is_new", bool, False), ("is_left_alone", bool, False), ("_is_resolved", bool, False)]
    later = dataclasses.make_dataclass("Later", fields, bases=(jobs.DistributedDataParallelConfig,))
    with jobs.parallel():
        expected = jobs.Job("ours").train(2)
        with (
            patch.object(jobs, "DistributedDataParallelConfig", later),
            patch.object(options, "DistributedDataParallelConfig", later),
            pytest.warns(UserWarning, match="does not know") as caught,
        ):
            assert jobs.Job("ours", ddp={"is_new": True, "_is_resolved": True}).train(2) == expected
    return re.findall(r"Later\.(\w+)", " ".join(str(warning.message) for warning in caught))


def test_an_unknown_field_gets_a_warning_if_it_is_set(ranks):
    assert ranks.run(2, train_with_later_fields)[0] == ["is_new"]


def train_with_rope():
    from tests.integrations.megatron import jobs

    with jobs.parallel():
        return [jobs.Job(side, positions="rope").train(3) for side in ("ours", "megatron")]


def test_rope_runs_on_the_cpu(ranks):
    loss_gap, norm_gap = largest_gaps(*ranks.run(2, train_with_rope)[0])
    assert loss_gap < 2e-3 and norm_gap < 1e-2


def step_on_some_ranks(members):
    """The other ranks go straight to a barrier, so a collective over the whole job would fail or hang."""
    import torch
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.process_groups_config import ProcessGroupCollection

    from tests.integrations.megatron import jobs

    with jobs.parallel():
        group, (alone, _) = dist.new_group(members), dist.new_subgroups(1)
        if dist.get_rank() not in members:
            return dist.barrier()
        groups = ProcessGroupCollection(dp=group, dp_cp=group, expt_dp=group, tp=alone, pp=alone, ep=alone)
        layer = torch.nn.Linear(4, 4)
        ddp_config = jobs.DistributedDataParallelConfig()
        chunk = jobs.ours.DistributedDataParallel(
            jobs.model_config(), ddp_config, layer, pg_collection=groups
        )
        optimizer = jobs.ours.get_megatron_optimizer(
            OptimizerConfig(lr=0.1), [chunk], None, False, groups, None, group, kernels="torch"
        )
        chunk(torch.ones(4)).sum().backward()
        chunk.finish_grad_sync()
        result = optimizer.step()[:2]
        dist.barrier()
        return result


def test_param_group_process_group_keeps_other_ranks_out(ranks):
    assert ranks.run(2, step_on_some_ranks, members=[1]) == [None, (True, pytest.approx(20**0.5))]


def train_with_transformer_engine():
    from tests.integrations.megatron import jobs

    with jobs.parallel(pp=2, vp=2):
        model = {"gradient_accumulation_fusion": True}
        return [jobs.Job(side, model, te=True, positions="rope").train(4) for side in ("ours", "megatron")]


def test_transformer_engines_layers_follow_megatrons_optimizer(forks):
    loss_gap, norm_gap = largest_gaps(*forks.run(2, train_with_transformer_engine)[0])
    assert loss_gap < 2e-3 and norm_gap < 1e-2
