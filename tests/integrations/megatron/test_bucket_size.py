"""Which bucket size a job gets: the user's, or one that follows all the chunks of the process."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fp8_distopt.optim.buffers.attributes import ParamAttributes
from fp8_distopt.optim.chunk import ModelChunkParam
from fp8_distopt.precision import PRESETS

pytestmark = pytest.mark.integration


def megatron_lm(ddp_bucket_size):
    return SimpleNamespace(get_args=lambda: SimpleNamespace(ddp_bucket_size=ddp_bucket_size))


def chosen_elements(bucket_size, ranks, training, num_buckets=None):
    from fp8_distopt.integrations.megatron.bucket_size import chosen_bucket_cap_mb

    config = SimpleNamespace(bucket_size=bucket_size, num_buckets=num_buckets)
    chunk = SimpleNamespace(ddp_config=config, dp_cp_group=SimpleNamespace(size=lambda: ranks))
    with mock.patch.dict(sys.modules, {"megatron.training": training}):
        cap_mb = chosen_bucket_cap_mb(
            chunk, [ModelChunkParam(torch.ones(1), 0, PRESETS["full"], ParamAttributes())]
        )
    return cap_mb and cap_mb * 2**20 / 4


def tell_defaults_from_choices():
    bridge = SimpleNamespace(get_args=mock.Mock(side_effect=AssertionError("args is not initialized.")))
    for training in (megatron_lm(None), bridge):
        assert chosen_elements(1024 * 10**6, 1024, training) is None
        assert chosen_elements(40 * 10**6, 8, training) == 40e6
        assert chosen_elements(1024 * 10**6, 1024, training, num_buckets=8) == 1024e6
    assert chosen_elements(1024 * 10**6, 1024, megatron_lm(1024 * 10**6)) == 1024e6
    assert chosen_elements(500 * 10**6, 1024, bridge) == 500e6
    assert chosen_elements(1024 * 10**6, 1024, None) == 1024e6  # a program's own loop, or `train --config`


def test_only_the_default_that_grows_with_the_ranks_gives_way(ranks):
    ranks.run(4, tell_defaults_from_choices)


def size_buckets_by_all_chunks():
    from tests.integrations.megatron import jobs

    no_floor = mock.patch("fp8_distopt.runtime.devices.smallest_default_bucket_mb", return_value=0)
    with jobs.parallel(pp=2, vp=2), no_floor:
        job = jobs.Job("ours", ddp={"bucket_size": None})
        engines = [chunk.engine for wrapped in job.chunks for chunk in wrapped._optimizers]
        gradients = sum(4 * param.numel() for chunk in job.chunks for param in chunk.parameters())
        assert [engine.state.buffer.cap_bytes for engine in engines] == [gradients // 192] * 2


def test_the_default_follows_all_chunks_of_the_process(ranks):
    ranks.run(4, size_buckets_by_all_chunks)
