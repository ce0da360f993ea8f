"""The private gloo groups that carry control messages."""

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


def test_opening_a_group_returns_only_after_every_rank_has_connected(ranks, tmp_path):
    assert ranks.run(2, finds_the_slow_rank_connected, marker=tmp_path / "connected") == [True, True]
