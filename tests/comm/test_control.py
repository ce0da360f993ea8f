"""The private channels between the ranks' programs."""

import time
from unittest import mock

import torch.distributed as dist

from fp8_distopt.comm.control import open_private_gloo


def finds_the_slow_rank_connected(marker):
    construct = dist.ProcessGroupGloo

    def construct_slowly(*arguments):
        gloo = construct(*arguments)
        time.sleep(0.3)
        marker.touch()
        return gloo

    with mock.patch.object(dist, "ProcessGroupGloo", construct_slowly if dist.get_rank() else construct):
        open_private_gloo(dist.group.WORLD, range(2))
    return marker.exists()


def test_no_rank_can_close_a_channel_that_another_still_opens(ranks, tmp_path):
    assert ranks.run(2, finds_the_slow_rank_connected, marker=tmp_path / "connected") == [True, True]
